"""The launcher's look at whether its job is stuck. It speaks for ranks that cannot, and says when to end the job."""

import contextlib
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import psutil

from cofcallbacks.analysis import live
from cofcallbacks.analysis.summary_types import RankNow
from cofcallbacks.capture import silent_ranks
from cofcallbacks.devices.process import state_of
from cofcallbacks.errors import give_up
from cofcallbacks.schema.live import SILENT, STOPPED, Process
from cofcallbacks.store import paths, silence
from cofcallbacks.store.reader import Segment, read_segment
from cofcallbacks.store.writer import RANKS_AT_FULL_RATE

# Holds the launcher's pid, so that it knows its ranks also where srun has started them.
LAUNCHER_VARIABLE = "COF_LAUNCHER"

_LOOK_INTERVAL_S = 1.5
_CPU_SHARE_MOST = 0.005
# A loop of evaluations goes on in a segment that had ended.
_NEWEST_SEGMENTS = 2
# Ranks that are not yet overdue get this long to become so, and to save their stacks.
_STACKS_WAIT_S = 10.0


def _is_ours(process: Process) -> bool:
    with contextlib.suppress(psutil.Error):
        rank = psutil.Process(process.pid)
        is_below = any(parent.pid == os.getpid() for parent in rank.parents())
        return is_below or rank.environ().get(LAUNCHER_VARIABLE) == str(os.getpid())
    return False


def _own_ranks(segment: Segment) -> list[int] | None:
    """Those that we started on this machine. None where another command writes the segment, into the same record."""
    beats = {rank: status.beat for rank, status in segment.statuses.items() if status.beat}
    here = {rank: beat.process for rank, beat in beats.items() if state_of(beat.process) in ("there", "stopped")}
    ours = [rank for rank, process in here.items() if _is_ours(process)]
    return None if here and not ours else ours


def _takes_writes(segment: Segment) -> bool:
    try:
        with tempfile.TemporaryFile(dir=segment.path, buffering=0) as file:
            file.write(bytes(4096))
            os.fsync(file.fileno())
    except OSError:
        return False
    return True


def _evidence(segment: Segment, first: RankNow) -> str:
    try:
        from cofcallbacks.analysis.findings import hang_finding  # pandas and DuckDB load only now.

        if finding := hang_finding(segment):
            return finding["evidence"]
    except Exception as error:
        give_up("the explanation of the hang", error)
    return f"The job is stuck. Rank {first['rank']} was last seen in step {first['step']} ({first['phase']})."


class Lookout:
    def __init__(self, record: Path, earlier_segment: int, ends_stuck: bool) -> None:
        # Once it is set, the job is to be ended.
        self.why_end: str | None = None
        self.stuck_segment: int | None = None
        self._record, self._earlier_segment, self._ends_stuck = record, earlier_segment, ends_stuck
        self._due_s = time.monotonic() + _LOOK_INTERVAL_S
        self._over: set[int] = set()
        self._stuck_from_s: dict[int, float] = {}
        # A segment, a rank, and the heartbeat after which it fell silent.
        self._spoken_for: set[tuple[int, int, float | None]] = set()

    def poll(self) -> None:
        if self.why_end or time.monotonic() < self._due_s:
            return
        before_s, ranks = time.thread_time(), 1
        try:
            numbers = [number for number in paths.segment_numbers(self._record) if number > self._earlier_segment]
            for number in sorted({*numbers[-_NEWEST_SEGMENTS:], *set(numbers) - self._over}):
                # Another node's launcher may have ended, while the ranks here still hang.
                segment = replace(read_segment(self._record, number), launchers=())
                ranks = max(ranks, segment.ranks)
                self._look(segment)
        finally:
            by_cost_s = 0.0 if self._stuck_from_s else (time.thread_time() - before_s) / _CPU_SHARE_MOST
            by_ranks_s = _LOOK_INTERVAL_S * max(1, ranks / RANKS_AT_FULL_RATE)
            self._due_s = time.monotonic() + max(by_ranks_s, min(by_cost_s, 10 * by_ranks_s))

    def _look(self, segment: Segment) -> None:
        state, now = live.liveness(segment)
        if state in (None, live.DEAD) and segment.statuses:
            self._over.add(segment.number)
        else:
            self._over.discard(segment.number)
        own_ranks = _own_ranks(segment) if state == live.STUCK else None
        # On a full disk, ranks that train on fall silent too.
        has_said_so = any(status.beat and status.beat.wait is not None for status in segment.statuses.values())
        if own_ranks is None or not (has_said_so or _takes_writes(segment)):
            self._stuck_from_s.pop(segment.number, None)
            return
        # It takes two looks: a job that was suspended along with us needs a moment to show that it goes on.
        if segment.number not in self._stuck_from_s:
            self._stuck_from_s[segment.number] = time.monotonic()
            return
        silent = [each for each in now if each["state"] in (SILENT, STOPPED) and each["rank"] in own_ranks]
        self._speak_for(segment, silent)
        waited_s = time.monotonic() - self._stuck_from_s[segment.number]
        are_saved = all(each["state"] != live.RUNNING for each in now)
        if self._ends_stuck and (are_saved or waited_s > _STACKS_WAIT_S + silence.flush_interval_s(segment)):
            self.why_end, self.stuck_segment = _evidence(segment, now[0]), segment.number

    def _speak_for(self, segment: Segment, silent: list[RankNow]) -> None:
        keys = {each["rank"]: (segment.number, each["rank"], segment.statuses[each["rank"]].time_s) for each in silent}
        new = [each for each in silent if keys[each["rank"]] not in self._spoken_for]
        self._spoken_for.update(keys.values())
        if new:
            silent_ranks.speak_for(segment, new)
