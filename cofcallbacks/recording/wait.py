"""A time in which a rank is overdue: what it saves, and the one line that it prints."""

import os

from msgspec.structs import replace

from cofcallbacks.devices.process import state_of
from cofcallbacks.recording.flight_recorder import last_collectives
from cofcallbacks.recording.job import Job
from cofcallbacks.recording.rank_record import RankRecord
from cofcallbacks.recording.timeline import Timeline
from cofcallbacks.sampling import standstill
from cofcallbacks.sampling.frame import Stack
from cofcallbacks.sampling.places import Reader
from cofcallbacks.sampling.stuck_line import say_stuck
from cofcallbacks.schema.code import LIBRARY, MAIN, WAIT
from cofcallbacks.schema.live import COLLECTIVE, DEVICE, LOADER, OWN_WORK, HangRow, Heartbeat, WaitRow
from cofcallbacks.store import silence
from cofcallbacks.store.reader import read_segment
from cofcallbacks.store.waits import Standing, is_stuck, standings

# Asking reads every rank's status, and a line from each of a thousand ranks would bury the one that matters.
_RANKS_THAT_ASK = 16
_SILENT_RANKS_MOST = 8
_TRACKED = ("/torch/distributed/distributed_c10d.py", "/torch/distributed/_functional_collectives.py")
_UNTRACKED = ("/torch/autograd/", "/torch/nn/parallel/", "/torch/distributed/")
_WAITS_FOR = {
    COLLECTIVE: "It waits for other ranks.",
    LOADER: "It waits for its loader.",
    DEVICE: "It waits for its device.",
}


def _doing(stack: Stack, reader: Reader, job: Job, is_pending: bool | None) -> str:
    """`is_pending`: a collective is under way. None where the Flight Recorder knows of none at all."""
    reading, innermost = reader.read(stack), stack[-1].file if stack else ""
    if innermost.endswith(_TRACKED):
        return COLLECTIVE
    if any("/torch/utils/data/" in frame.file for frame in stack):
        return LOADER
    if job.ranks > 1 and is_pending is not False and any(part in innermost for part in _UNTRACKED):
        return COLLECTIVE
    # Behind a collective on a device, the host stops at whichever call first needs the device.
    if is_pending and (reader.waits_for_work(stack) or (job.device.kind != "cpu" and reading.work != LIBRARY)):
        return COLLECTIVE
    return DEVICE if reading.work == WAIT and job.device.kind != "cpu" else OWN_WORK


class Wait:
    def __init__(self, number: int, job: Job, line: Timeline, record: RankRecord, thread: int, stack: Stack) -> None:
        self.number, self.step, self.idle_s = number, line.step_number, line.now_s() - line.last_s
        self.is_stuck = False
        self._job, self._record = job, record
        self._reader = Reader(job.own_modules, on_device=job.device.kind != "cpu")
        self._seen_silent: set[int] = set()
        collectives = last_collectives(number) if job.ranks > 1 else []
        is_pending = any(not each.is_done for each in collectives) if collectives else None
        self.doing = _doing(stack, self._reader, job, is_pending)
        start_s = round(line.last_s + line.epoch_offset_s, 6)
        self._base = HangRow(number, self.step, line.phase, start_s, MAIN, os.getpid(), "", True, doing=self.doing)
        rows = list(standstill.of_this_process(self._base, thread, stack, self._reader))
        workers = list(standstill.of_workers(self._base, self._reader))
        busy = [row for row in workers if row.doing == OWN_WORK and self.doing == LOADER]
        self._place = next((row for row in (*busy, *rows[:1]) if row.file), None)
        for row in (*collectives, *rows, *workers):
            record.add_row(row)
        if job.rank < _RANKS_THAT_ASK:  # So that a stopped rank's line is there as soon as the job reads as stuck.
            self._others()

    def judge(self, beat: Heartbeat) -> None:
        """Prints once it is known that no other rank is merely slow."""
        job, place = self._job, self._record.writer.place
        if job.rank >= _RANKS_THAT_ASK:
            if self.is_stuck or self.doing == COLLECTIVE:
                return
        elif not is_stuck(Standing(self.step, beat), self._others()) or self.is_stuck:
            return
        self.is_stuck = True
        say_stuck(
            job.rank if job.ranks > 1 else None,
            beat.idle_s,
            self._place,
            (place.record, place.segment) if place else None,
            when=f"in step {self.step} ({self._base.phase})",
            why=_WAITS_FOR.get(self.doing, ""),
        )

    def end(self) -> None:
        """The rank has gone on."""
        base = self._base
        self._record.add_row(
            WaitRow(self.number, self.step, base.phase, base.start_s, round(self.idle_s, 3), self.is_stuck)
        )

    def _others(self) -> list[Standing]:
        """Those on this machine that have fallen silent cannot save their own stacks, so that is done here."""
        if self._job.ranks == 1 or (place := self._record.writer.place) is None:
            return []
        segment = read_segment(place.record, place.segment)
        others, _ = standings(segment, silence.behind_s(segment), state_of, is_a_copy=False)
        others.pop(place.rank, None)
        for rank, other in others.items():
            is_new = rank not in self._seen_silent and len(self._seen_silent) < _SILENT_RANKS_MOST
            if other.is_here and is_new and (other.is_silent or other.is_stopped):
                self._seen_silent.add(rank)
                base = replace(self._base, step=other.step, phase=segment.statuses[rank].phase)
                for row in standstill.of_a_silent_rank(base, rank, other.beat.process.pid, self._reader):
                    self._record.add_row(row)
        return list(others.values())
