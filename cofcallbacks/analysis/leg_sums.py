"""Where the time and the energy of one of a job's segments went."""

from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from cofcallbacks.analysis import database
from cofcallbacks.analysis.figures import Figures
from cofcallbacks.analysis.rows import Rows
from cofcallbacks.schema import CHECKPOINT, OTHER, STARTUP, VALIDATION
from cofcallbacks.schema.facts import EnergyFacts
from cofcallbacks.schema.status import RECORDING
from cofcallbacks.store.leg import Leg
from cofcallbacks.store.reader import Segment, read_segment

NAMED_PHASES = (STARTUP, CHECKPOINT, VALIDATION)
# As for a segment's own total: a killed rank's last window is lost.
_ENERGY_COVERS, _ENERGY_SLACK_S = 0.98, 2.0


class Sums(NamedTuple):
    wall_s: float
    # Those below are None where rows are missing.
    steps_s: float | None
    # Of `steps_s`, that of the steps after the ones that were kept.
    redone_s: float | None
    phases_s: dict[str, float] | None
    # The steps that have a row, and so are in `steps_s`.
    timed_steps: int


class _Unchanged(NamedTuple):
    """A key for results that hold until a file grows. A page that follows a job asks again every few seconds."""

    record: Path
    number: int
    sizes: tuple[tuple[int, float], ...]

    @classmethod
    def of(cls, segment: Segment, *tables: str) -> "_Unchanged":
        stats = (file.stat() for table in tables for _, file in segment.files(table))
        return cls(segment.path.parent, segment.number, tuple((stat.st_size, stat.st_mtime) for stat in stats))


class _RankZero(Segment):
    """Its time line is the one that the segment's start and end are of."""

    def files(self, table: str) -> list[tuple[int | None, Path]]:
        return [(rank, file) for rank, file in super().files(table) if rank == 0]


def _ask(*queries: str) -> list[list[Any]]:
    with database.connect() as connection:
        return [connection.execute(query).fetchall() for query in queries]


@lru_cache(maxsize=256)
def _of_rank_zero(key: _Unchanged, last_kept: int) -> list[list[Any]]:
    sources = [(_RankZero(**vars(read_segment(key.record, key.number, only_rank=0))), None)]
    steps = database.table_query("steps", sources)
    return _ask(
        f"""SELECT count(*), coalesce(sum(time_s), 0), coalesce(sum(time_s) FILTER (step > {last_kept}), 0)
            FROM (SELECT step, coalesce(step_s, host_step_s) AS time_s FROM ({steps}))""",
        f"""SELECT name, count(*), coalesce(sum(coalesce(duration_s, host_duration_s)) FILTER (kind = 'phase'), 0)
            FROM ({database.table_query("spans", sources)}) GROUP BY name""",
    )


def sums_of(leg: Leg, kept_steps: int) -> Sums:
    status = leg.status
    if status is None:
        is_whole = not leg.written_steps
        phases_s = {STARTUP: leg.elapsed_s} if is_whole else None
        return Sums(leg.elapsed_s, 0.0 if is_whole else None, 0.0 if is_whole else None, phases_s, 0)
    key = _Unchanged.of(leg.segment, "steps", "spans")
    ((steps, steps_s, redone_s),), spans = _of_rank_zero(key, leg.counted_before + kept_steps)
    said = status.rows or {}
    lacks_steps = steps < max(said.get("steps", 0), len(leg.written_steps))
    if lacks_steps or sum(count for _, count, _ in spans) < said.get("spans", 0) or RECORDING in status.unmeasured:
        return Sums(leg.elapsed_s, None, None, None, steps)
    phases_s = {name: time_s for name, _, time_s in spans if name in NAMED_PHASES}
    written_s = steps_s + sum(time_s for _, _, time_s in spans)
    if leg.has_no_ending and (phase := status.phase if leg.has_begun else STARTUP) in NAMED_PHASES:
        phases_s[phase] = phases_s.get(phase, 0.0) + max(0.0, leg.elapsed_s - written_s)
    # Rows may be newer than their status.
    return Sums(max(leg.elapsed_s, written_s), steps_s, redone_s, phases_s, steps)


def sums_of_the_summary(leg: Leg, rows: Rows, figures: Figures) -> Sums:
    """For the segment that has been read already, where all its steps were kept. These are means over its ranks."""
    time_s, wall_s = figures["time_s"], figures["wall_s"] or leg.elapsed_s
    if time_s[OTHER] is None and leg.status:
        return Sums(wall_s, None, None, None, leg.steps)
    spans, covered_s = rows.phase_spans, rows.covered_s
    outside_s = spans["duration_s"].astype(float).fillna(spans["host_duration_s"].astype(float)).sum()
    phases_s = {phase: time_s[phase] or 0.0 for phase in NAMED_PHASES}
    steps_s = float(covered_s.sum() - outside_s) / max(1, len(covered_s), len(rows.segment.statuses))
    return Sums(wall_s, min(max(0.0, steps_s), wall_s - sum(phases_s.values())), 0.0, phases_s, leg.steps)


@lru_cache(maxsize=256)
def _by_device(key: _Unchanged) -> list[Any]:
    energy = database.table_query("energy", [(read_segment(key.record, key.number), None)])
    return _ask(f"SELECT device, min(kind), sum(energy_j), sum(duration_s) FROM ({energy}) GROUP BY device")[0]


def energy_j_of(leg: Leg, segment: Segment) -> float | None:
    """None unless each device was read throughout. `segment` has all its ranks."""
    facts = (status.facts_of(EnergyFacts) for status in segment.statuses.values())
    wanted = {device for each in facts if each for device in each.devices}
    lacks = any("energy" in status.unmeasured for status in segment.statuses.values())
    if not segment.ranks and len(segment.launchers) == 1:
        wanted = set(segment.launchers[0].energy_devices)
    if not wanted or lacks or segment.missing_ranks:
        return None
    devices = _by_device(_Unchanged.of(segment, "energy"))
    covered_s = {device: time_s for device, _, _, time_s in devices}
    if any(covered_s.get(device, 0.0) < _ENERGY_COVERS * leg.elapsed_s - _ENERGY_SLACK_S for device in wanted):
        return None
    return float(sum(energy_j for _, kind, energy_j, _ in devices if kind != "dram"))
