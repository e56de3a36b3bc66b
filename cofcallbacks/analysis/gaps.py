"""What a segment is known to lack: its rows, checked against what each rank's status says it produced."""

from dataclasses import dataclass, field
from typing import Any

from cofcallbacks.analysis.rows import Rows
from cofcallbacks.analysis.wording import duration, some
from cofcallbacks.schema.status import RECORDING, RankStatus
from cofcallbacks.schema.tables import TABLES

INCOMPLETE = "the record is incomplete"
_TIME_TABLES = ("steps", "spans")
_ROUNDING_S = 0.001


@dataclass
class Gaps:
    # Each thing that is missing, in words. Empty where the record is whole.
    reasons: list[str] = field(default_factory=list)
    # The tables that lack rows.
    tables: set[str] = field(default_factory=set)
    # How many steps the run is known to have done, whether or not their rows are there.
    steps: int = 0

    @property
    def reason(self) -> str:
        return some(self.reasons, "; ")

    @property
    def in_time(self) -> bool:
        """The rows of some rank do not cover its time."""
        return not self.tables.isdisjoint(_TIME_TABLES)

    def add(self, reason: str, *tables: str) -> None:
        self.reasons.append(reason)
        self.tables.update(tables)


def _produced(rows: Rows, status: RankStatus, first_step: int | None, last_step: int | None) -> dict[str, int]:
    """How many rows of each table a rank must have. A resumed run's steps do not start at 1."""
    said = status.rows or {}
    produced = {"steps": 0} | {
        name: count for name, count in said.items() if name in (*rows.columns, "collective_times")
    }
    if first_step is None:
        return produced
    # Format 1 has only the step under way. On a device, a running rank's rows wait for their events.
    if status.rows is None and not (rows.on_device and status.status == "unfinished"):
        produced["steps"] = status.step - first_step
    # A hole in the numbers shows even where the status is older than the rows.
    return produced | {"steps": max(produced["steps"], 0 if last_step is None else last_step - first_step + 1)}


def _check_rank(rows: Rows, rank: int, produced: dict[str, int], gaps: Gaps) -> None:
    status = rows.segment.statuses[rank]
    gaps.steps = max(gaps.steps, produced["steps"])
    short = {table: read for table, count in produced.items() if (read := rows.counts(table).get(rank, 0)) < count}
    of_all = "of its" if status.rows is not None else "of at least"
    for table, read in short.items():
        gaps.add(f"rank {rank} has {read:,} {of_all} {produced[table]:,} rows of {table}", table)
    # As when a second job was started in the deleted folder of one that still ran.
    said, found = (status.rows or {}).get("steps"), rows.counts("steps").get(rank, 0)
    if said is not None and status.status != "unfinished" and found > said:
        gaps.add(f"rank {rank} made {said:,} rows of steps and has {found:,}, so some are not its own", *TABLES)
    if RECORDING in status.unmeasured:
        gaps.add(f"the recording of rank {rank} was {status.unmeasured[RECORDING]}", *TABLES)
    if status.rows is not None or short:
        return
    # Format 1 counted no rows. But it never wrote again after a fault, and a finished rank's rows cover all its time.
    uncovered_s = status.elapsed_s - rows.covered_s.get(rank, 0.0)
    if status.record_failure:
        gaps.add(f"the record of rank {rank} was {status.record_failure}", *TABLES)
    elif status.status != "unfinished" and uncovered_s > _ROUNDING_S * max(1, status.elapsed_s):
        gaps.add(f"rank {rank} has no rows for {duration(uncovered_s)} of its time", *_TIME_TABLES)


def find_gaps(rows: Rows) -> Gaps:
    segment = rows.segment
    last_steps: dict[Any, int] = rows.sums.groupby("rank")["step"].max().to_dict()
    first_step = int(rows.steps["step"].min()) if last_steps else None
    gaps = Gaps(steps=0 if first_step is None else max(last_steps.values()) - first_step + 1)
    for name in segment.damaged:
        gaps.add(f"{name} is damaged")
    if not segment.manifest and not any(name.startswith("manifest") for name in segment.damaged):
        gaps.add("the manifest is missing")
    if missing := segment.missing_ranks:
        named = some(list(map(str, missing)), ", ", 8)
        if rows.covered_s.index.isin(missing).any():  # Rows without a status may be any part of what the rank did.
            gaps.add(f"there is no status from rank {named}", *TABLES)
        else:
            gaps.add(f"there is nothing from rank {named}")
    for rank, status in segment.statuses.items():
        _check_rank(rows, rank, _produced(rows, status, first_step, last_steps.get(rank)), gaps)
    return gaps
