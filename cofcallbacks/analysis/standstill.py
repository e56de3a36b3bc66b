"""Where each rank of a stuck job stands, put together from its heartbeat and the stacks that were saved."""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import msgspec

from cofcallbacks.analysis.live import DEAD, ENDED, RUNNING, STUCK, Liveness
from cofcallbacks.analysis.rows import Rows
from cofcallbacks.schema.code import MAIN, WORKER
from cofcallbacks.schema.live import SILENT, STOPPED, HangRow, LastCollectiveRow, WaitRow
from cofcallbacks.schema.tables import Row
from cofcallbacks.store import silence
from cofcallbacks.store.reader import Segment
from cofcallbacks.store.waits import Standing, is_stuck

SomeRow = TypeVar("SomeRow", bound=Row)
# Ranks that are ended together have written within one flush of each other.
_EARLY_FLUSHES = 2


class Stand(NamedTuple):
    rank: int
    # As in the summary's `now`.
    state: str
    step: int
    phase: str
    idle_s: float
    doing: str | None = None
    # Its training thread, its loader's workers, and the collective that it waits in.
    thread: HangRow | None = None
    workers: tuple[HangRow, ...] = ()
    collective: LastCollectiveRow | None = None


def _by_rank(rows: Rows, kind: type[SomeRow]) -> dict[int | None, list[SomeRow]]:
    table, found = rows.table(kind.table), {}  # type: ignore[var-annotated]
    for row in table.astype(object).where(table.notna(), None).to_dict("records"):
        try:
            found.setdefault(row["rank"], []).append(msgspec.convert(row, kind, strict=False))
        except msgspec.ValidationError:
            continue  # A damaged row. The summary says that one is missing.
    return found


class Saved:
    def __init__(self, rows: Rows) -> None:
        self._threads, self._collectives = _by_rank(rows, HangRow), _by_rank(rows, LastCollectiveRow)
        self.waits = {rank: waits for rank, waits in _by_rank(rows, WaitRow).items() if rank is not None}
        seen = (row for each in self._threads.values() for row in each if row.process == SILENT and row.is_main)
        self._silent = sorted(seen, key=lambda row: (row.stack is not None, row.start_s))

    def with_stacks(self, stand: Stand, wait: int) -> Stand:
        own = [row for row in self._threads.get(stand.rank, ()) if row.wait == wait and row.is_main]
        thread = next((row for row in own if row.process == MAIN), None)
        pending = [row for row in self._collectives.get(stand.rank, ()) if row.wait == wait and not row.is_done]
        return stand._replace(
            doing=thread.doing if thread else stand.doing,
            phase=thread.phase if thread else stand.phase,
            thread=thread,
            workers=tuple(row for row in own if row.process == WORKER),
            collective=min(pending, key=lambda row: row.like_it_here, default=None),
        )

    def silent(self, rank: int, step: int) -> HangRow | None:
        """As others saw it while its last heartbeat was of that step."""
        return next((row for row in reversed(self._silent) if (row.silent_rank, row.step) == (rank, step)), None)

    def seen_by(self, rank: int, wait: int) -> list[HangRow]:
        rows = self._threads.get(rank, ())
        return [row for row in rows if row.wait == wait and row.process == SILENT and row.is_main]


def _last_states(segment: Segment) -> dict[int, str]:
    """Of a job that has ended or died: how each rank stood just before. Empty unless it was stuck then."""
    written_s = silence.last_written_s(segment)
    early_s = max(written_s.values()) - _EARLY_FLUSHES * silence.flush_interval_s(segment)
    states, standings = {}, {}
    for rank, status in segment.statuses.items():
        is_early = written_s[rank] < early_s
        if status.beat and status.beat.wait is not None:
            states[rank], standings[rank] = STUCK, Standing(status.step, status.beat)
        elif status.status == "completed" or is_early:
            states[rank] = DEAD if status.status == "unfinished" else ENDED
        elif status.beat:
            states[rank], standings[rank] = RUNNING, Standing(status.step, status.beat)
    was_stuck = any(each.beat.is_stuck or is_stuck(each, standings.values()) for each in standings.values())
    return states if was_stuck else {}


def _ended_while_silent(segment: Segment, saved: Saved) -> dict[int, str]:
    """Nobody was left to be overdue, and only the launcher saw it."""
    silent = [rank for rank, status in segment.statuses.items() if saved.silent(rank, status.step)]
    is_its_end = silent and all(segment.statuses[rank].status == "unfinished" for rank in silent)
    return dict.fromkeys(silent, DEAD) if is_its_end else {}


def may_have_hung(segment: Segment, now: Liveness) -> bool:
    return now.live == STUCK or (now.live != RUNNING and bool(segment.statuses) and bool(segment.files(HangRow.table)))


def stands(segment: Segment, now: Liveness, saved: Saved) -> list[Stand]:
    """Empty unless the job is stuck, or was when it ended."""
    states: Mapping[int, str] = {each["rank"]: each["state"] for each in now.now}
    silent_s = {each["rank"]: each["silent_s"] or 0.0 for each in now.now}
    if now.live != STUCK:
        states, silent_s = _last_states(segment) or _ended_while_silent(segment, saved), {}
    found = []
    for rank, state in sorted(states.items()):
        status = segment.statuses[rank]
        beat = status.beat
        idle_s = max(beat.idle_s, beat.waited_s or 0.0) if beat else 0.0
        stand = Stand(rank, state, status.step, status.phase, idle_s + silent_s.get(rank, 0.0))
        if beat and beat.wait is not None:
            stand = saved.with_stacks(stand._replace(doing=beat.doing), beat.wait)
        seen = saved.silent(rank, status.step)
        if state in (SILENT, STOPPED):
            stand = stand._replace(thread=seen or stand.thread)
        elif seen and state == DEAD and now.live != STUCK:  # It was ended along with the others.
            stand = stand._replace(state=seen.state or SILENT, thread=seen)
        found.append(stand)
    return found


def past_stands(segment: Segment, saved: Saved) -> list[list[Stand]]:
    """For each time that the job was stuck and went on, the ranks that were overdue or silent then."""
    times: list[tuple[int, dict[int, Stand]]] = []
    waits = [(wait, rank) for rank, each in saved.waits.items() for wait in each if wait.was_stuck]
    for wait, rank in sorted(waits, key=lambda pair: pair[0].step):
        beat = segment.statuses[rank].beat if rank in segment.statuses else None
        if beat and beat.wait == wait.wait:
            continue  # Only an error got it going.
        if not times or wait.step > times[-1][0] + 1 or rank in times[-1][1]:
            times.append((wait.step, {}))
        times[-1][1][rank] = saved.with_stacks(Stand(rank, STUCK, wait.step, wait.phase, wait.duration_s), wait.wait)
        for row in saved.seen_by(rank, wait.wait):
            silent = Stand(row.silent_rank or 0, row.state or SILENT, row.step, row.phase, 0.0, thread=row)
            times[-1][1].setdefault(silent.rank, silent)
    return [[ranks[rank] for rank in sorted(ranks)] for _, ranks in times]
