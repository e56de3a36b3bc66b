"""A rank under SIGSTOP, or hung with the GIL, can neither save its stacks nor print. Its launcher does both."""

import contextlib
from collections.abc import Sequence

from cofcallbacks.analysis.summary_types import RankNow
from cofcallbacks.sampling.places import Reader
from cofcallbacks.sampling.standstill import of_a_silent_rank
from cofcallbacks.sampling.stuck_line import say_stuck
from cofcallbacks.schema.live import SILENT, STOPPED, HangRow
from cofcallbacks.store import paths
from cofcallbacks.store.reader import Segment
from cofcallbacks.store.writer import append_rows


def _save_stacks(segment: Segment, rank: int) -> HangRow | None:
    """Gives its training thread."""
    status = segment.statuses[rank]
    assert status.beat
    start_s, pid = round((status.time_s or 0.0) - status.beat.idle_s, 6), status.beat.process.pid
    base = HangRow(status.beat.wait or 0, status.step, status.phase, start_s, SILENT, pid, "", True)
    rows = list(of_a_silent_rank(base, rank, pid, Reader()))
    # A folder a rank, since each has one launcher. It gets no status, which would be the launcher's ending.
    part = segment.path / f"{paths.LAUNCHER}-on-rank-{rank}"
    with contextlib.suppress(OSError):
        part.mkdir(exist_ok=True)
        append_rows(part, HangRow.table, rows)
    return next((row for row in rows if row.is_main), None)


def speak_for(segment: Segment, ranks: Sequence[RankNow]) -> None:
    for each in ranks:
        how = f"Pid {each['pid']} was stopped by a signal" if each["state"] == STOPPED else "None of its threads runs"
        say_stuck(
            each["rank"] if segment.ranks > 1 else None,
            each["silent_s"] or 0.0,
            _save_stacks(segment, each["rank"]),
            (segment.path.parent, segment.number),
            why=f"{how}. It was last seen in step {each['step']} ({each['phase']}).",
        )
