"""One rank's heartbeat, and the watch on its progress. Nothing here runs on the training thread during a step."""

import threading

from cofcallbacks.devices.process import this_process
from cofcallbacks.recording.job import Job
from cofcallbacks.recording.limits import Limits, Stretch, stuck_after_s
from cofcallbacks.recording.pace import Pacer
from cofcallbacks.recording.rank_record import RankRecord
from cofcallbacks.recording.timeline import Timeline
from cofcallbacks.recording.wait import Wait
from cofcallbacks.sampling.frame import Stack, glance
from cofcallbacks.schema.live import Heartbeat

# An error takes a moment to unwind, and the time line moves meanwhile.
_UNWINDING_S = 10.0
# The other ranks are asked about ever less often.
_ASKING_SHARE = 0.1


class Vigil:
    def __init__(self, job: Job, line: Timeline, record: RankRecord, pacer: Pacer) -> None:
        self.limits = Limits(stuck_after_s(job))
        self.have_loops_ended = False
        self._job, self._line, self._record, self._pacer = job, line, record, pacer
        self._thread = threading.get_ident()
        self._stretch = self._new_stretch(line.last_s, line.phase)
        self._wait: Wait | None = None
        self._ended_in: Wait | None = None
        self._went_on_s = self._ask_at_s = 0.0
        self._last_wait: Wait | None = None

    def beat(self) -> Heartbeat:
        line, stretch, wait = self._line, self._stretch, self._wait
        last_s, phase, entry, now_s = line.last_s, line.phase, line.entry, line.now_s()
        if (stretch.start_s, stretch.phase) != (last_s, phase):
            stretch, wait = self._new_stretch(last_s, phase), None
        wait = wait or self._ended_in
        idle_s, is_open = max(0.0, now_s - last_s), self._record.status.status == "unfinished"
        return Heartbeat(
            process=this_process(),
            since_s=round(now_s - entry.start_s if entry.span == phase else idle_s, 3),
            idle_s=round(idle_s, 3),
            limit_s=self._limit_s(stretch),
            least_s=self.limits.least_s,
            is_stuck=bool(wait and wait.is_stuck),
            wait=wait.number if wait else None,
            doing=wait.doing if wait else None,
            waited_s=round(wait.idle_s, 3) if wait and not is_open else None,
            open_s=line.open_s() if is_open else {},
            inode=self._record.writer.inode,
        )

    def look(self, paused_s: float, is_innermost: bool) -> bool:
        """On the watchdog's thread. Says whether the rank is overdue.

        `paused_s`: for how long the whole process has just stood still. Not `is_innermost`: it waits for a trainer
        that one of its hooks has started.
        """
        line, stretch = self._line, self._stretch
        last_s, phase = line.last_s, line.phase
        if (stretch.start_s, stretch.phase) != (last_s, phase):
            self._go_on(stretch)
            self._stretch = stretch = self._new_stretch(last_s, phase)
            stretch.paused_s = min(paused_s, line.now_s() - last_s)
            return False
        stretch.idle_s = line.now_s() - last_s
        stretch.paused_s += 0.0 if self._wait else paused_s if is_innermost else stretch.idle_s - stretch.paused_s
        if self._wait is None and is_innermost and stretch.idle_s > self.limits.telling_from_s:
            stack = glance(self._thread)
            stretch.see(stack, bool(stack) and self._job.is_training(stack))
            limit_s = self._limit_s(stretch)
            if limit_s is not None and stretch.idle_s > limit_s and last_s == line.last_s:
                self._begin_wait(stack)
                return True
        if self._wait:
            self._wait.idle_s = stretch.idle_s
        if self._wait and stretch.idle_s >= self._ask_at_s:
            self._ask_at_s = stretch.idle_s * (1 + _ASKING_SHARE)
            self._wait.judge(self.beat())
        return self._wait is not None

    def end(self, is_well: bool) -> None:
        """A wait that an error or a signal has ended stays in the last heartbeat."""
        line, (wait, self._wait) = self._line, (self._wait, None)
        if wait and is_well:
            wait.end()
        elif not is_well:
            wait = wait or (self._last_wait if line.now_s() - self._went_on_s < _UNWINDING_S else None)
            self._ended_in = wait if wait and line.steps_done <= wait.step else None

    def _new_stretch(self, start_s: float, phase: str) -> Stretch:
        line = self._line
        return Stretch(start_s, phase, line.entry.span is not None or line.span_step == line.step_number)

    def _limit_s(self, stretch: Stretch) -> float | None:
        done = self._line.steps_done
        is_stepping = done > self._pacer.start_step and not self.have_loops_ended
        # The export of a large trace is our own work, and gets as long as anything that comes for the first time.
        return self.limits.of(stretch, done if is_stepping and "profiled" not in self._line.entry.notes else None)

    def _begin_wait(self, stack: Stack) -> None:
        self._record.waits += 1
        self._pacer.stuck_step, self._ask_at_s = self._line.step_number, 0.0
        self._wait = Wait(self._record.waits, self._job, self._line, self._record, self._thread, stack)

    def _go_on(self, ended: Stretch) -> None:
        self.limits.add(ended)
        wait, self._wait = self._wait, None
        if wait:
            self._last_wait, self._went_on_s = wait, self._line.now_s()
            wait.end()
