"""The thread that decides when stacks are sampled: much at first, seldom later, and whenever a step is overdue."""

import math
import statistics
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable
from pathlib import Path

from cofcallbacks.devices.workers import loader_workers, started_processes
from cofcallbacks.errors import Unavailable, log
from cofcallbacks.probes.stacks.rows import Sample, StackRows, in_a_worker
from cofcallbacks.probes.stacks.window import Placed, StackWindow
from cofcallbacks.recording.entry import Entry
from cofcallbacks.recording.probe import Context
from cofcallbacks.sampling.frame import Stack, glance
from cofcallbacks.sampling.marker import Marker
from cofcallbacks.sampling.spy import NewSpy, Spy
from cofcallbacks.schema import DATA, OTHER, STARTUP
from cofcallbacks.schema.code import MAIN, WORKER

NAME, WORKERS = "stacks", "stacks.workers"
_TICK_S = 0.05
_WINDOW_S = 3.0
# So much of the steps is sampled without a pause, and so much of each phase outside them.
_FIRST_STEPS_S, _FIRST_SPAN_S = 9.0, 3.0
# The pauses are as long as the run is old, up to this. Later they are a share of its age, so the record stays small.
_PAUSE_S, _PAUSE_SHARE = 120.0, 0.1
_FIRST_RATE_HZ, _LATER_RATE_HZ, _OVERDUE_RATE_HZ = 200, 100, 20
_THREADS_AT_FULL_RATE = 10
_OVERDUE_FACTOR, _OVERDUE_LEAST_S = 2.5, 0.05
# Any of them may hold the batch that is late.
_OVERDUE_WORKERS_MOST = 8


class _Ration:
    """Where overdue steps are the rule, not each can be sampled."""

    def __init__(self, first: int, one_more_each_s: float) -> None:
        self._first, self._each_s, self._taken, self._started_s = first, one_more_each_s, 0, time.perf_counter()

    def take(self) -> bool:
        is_left = self._taken < self._first + (time.perf_counter() - self._started_s) // self._each_s
        self._taken += is_left
        return is_left


def _duration_s(entry: Entry) -> float:
    return sum(list(entry.host_s.values()))  # The training thread may be adding to it.


class Sampler:
    """Made on the training thread."""

    def __init__(self, context: Context, rows: StackRows, marker: Marker, spare_cpus: int) -> None:
        """`spare_cpus`: those that the training itself leaves, for the workers and for py-spy."""
        self._at, self._out, self._rank = context.at, context.out, context.job.rank
        self._now_s, self._rows, self._spare_cpus = context.job.device.now_s, rows, spare_cpus
        # Where the training keeps every CPU busy, py-spy's time is taken from it.
        self._first_rate_hz = _FIRST_RATE_HZ if spare_cpus > 0 else _LATER_RATE_HZ
        self._thread, self._native_thread = threading.get_ident(), threading.get_native_id()
        self._marker = marker
        self._new_spy: NewSpy | None = None
        self._window: StackWindow | None = None
        self._started_s = self._opened_s = self._due_s = time.perf_counter()
        # By span, and under None of the steps.
        self._sampled_s: dict[str | None, float] = defaultdict(float)
        self._first_step: int | None = None
        self._steps: deque[Entry] = deque(maxlen=31)
        self._last_entry: Entry | None = None
        self._glances: list[Placed] = []
        self._workers: list[Spy] = []
        # The phase that the workers' samples are for, the step at which they began, and the entry if it is overdue.
        self._workers_for: tuple[str, Entry | None] = DATA, None
        self._workers_step, self._reads_workers = 0, True
        self._late_steps, self._late_batches = _Ration(200, 10.0), _Ration(10, 60.0)
        # The last entry that waited long for its batch, and whether the workers are sampled for it.
        self._late: tuple[Entry | None, bool] = None, False

    def run(self, stop: threading.Event, keeps: threading.Event, new_spy: NewSpy | None) -> None:
        """Without `keeps`, the last samples are dropped."""
        self._new_spy = new_spy
        try:
            last_s = time.perf_counter()
            while not stop.is_set():
                now_s = time.perf_counter()
                try:
                    self._tick(now_s, now_s - last_s)
                except Unavailable as reason:
                    self._window, self._workers, self._at.on_boundary = None, [], None
                    self.go_without(reason)
                last_s = now_s
                stop.wait(_TICK_S)
        finally:
            try:
                self._close_window(drop=not keeps.is_set())
            finally:
                self._close_workers()
        self._write_glances()

    def _tick(self, now_s: float, passed_s: float) -> None:
        entry = self._at.entry
        goes_on, self._last_entry = entry is self._last_entry, entry
        if entry.span is None and not goes_on:
            self._first_step = entry.step if self._first_step is None else self._first_step
            self._steps.append(entry)
        if self._glances and (not goes_on or len(self._glances) * _TICK_S > _WINDOW_S):
            self._write_glances()
        part = STARTUP if entry.span is None and entry.step == self._first_step else entry.span
        if self._window:
            self._sampled_s[part] += passed_s
            if now_s > self._opened_s + _WINDOW_S or self._window.has_ended():
                self._close_window()
        elif goes_on and entry.span in (None, STARTUP):
            # Whether this step is overdue shows only later, so each long one is glanced at from its start.
            self._glances.append((glance(self._thread), passed_s, entry, self._at.phase))
        is_new = self._sampled_s[part] < (_FIRST_SPAN_S if part else _FIRST_STEPS_S) and (goes_on or not part)
        if self._new_spy and not self._window and (is_new or now_s >= self._due_s):
            rate_hz = self._first_rate_hz if is_new and part != STARTUP else _LATER_RATE_HZ
            # py-spy reads every thread for each sample.
            rate_hz = max(1, min(rate_hz, rate_hz * _THREADS_AT_FULL_RATE // threading.active_count()))
            self._window = StackWindow(
                self._new_spy, rate_hz, self._at, self._marker, self._native_thread, self._rows.place_of
            )
            self._opened_s, self._due_s = now_s, math.inf
        self._follow_workers(entry, goes_on)
        if self._window and len(started_processes()) >= self._spare_cpus:
            self._window.hurry()
            for spy in self._workers:
                spy.hurry()

    def _stands_out(self, entry: Entry) -> bool:
        if entry.span is not None:
            return False
        done_s = [_duration_s(step) for step in self._steps if step.closed and step.step != self._first_step]
        if entry.step == self._first_step or not done_s:
            return True
        usual_s = statistics.median(done_s)
        running_s = self._now_s() - self._at.last_s if entry is self._at.entry else 0.0
        return _duration_s(entry) + running_s > max(_OVERDUE_FACTOR * usual_s, usual_s + _OVERDUE_LEAST_S)

    def _samples(self, placed: list[Placed]) -> Iterable[Sample]:
        apart = {entry: self._stands_out(entry) for entry in {each[2] for each in placed}}
        return (Sample(stack, s, entry.owner(phase), entry.step, apart[entry]) for stack, s, entry, phase in placed)

    def _write_glances(self) -> None:
        glances, self._glances = self._glances, []
        kept = [each for each in self._samples(glances) if each.stands_out or each.phase == STARTUP]
        if kept and self._late_steps.take():
            self._rows.write(MAIN, kept)

    def _close_window(self, drop: bool = False) -> None:
        window, self._window = self._window, None
        if window is None:
            return
        now_s = time.perf_counter()
        self._due_s = now_s + self._pause_s(now_s)
        self._close_workers()
        try:
            placed, with_gil_s = window.close(drop)
        except Unavailable as reason:
            self.go_without(reason)
        else:
            self._rows.write(MAIN, self._samples(placed), with_gil_s)

    def _pause_s(self, now_s: float) -> float:
        age_s = now_s - self._started_s
        return max(min(age_s, _PAUSE_S), _PAUSE_SHARE * age_s)

    def go_without(self, reason: Unavailable) -> None:
        self._new_spy = None
        self._out.lack(NAME, f"{reason}. Only start-up and overdue steps have their lines")
        if self._rank == 0:
            log.warning("cofcallbacks: few stacks: %s. Training goes on.", reason)

    def _follow_workers(self, entry: Entry, goes_on: bool) -> None:
        is_late = goes_on and self._at.phase == DATA and self._stands_out(entry)
        if is_late and entry is not self._late[0]:
            self._late = entry, self._late_batches.take()
        is_late = is_late and self._late[1]
        # Those that work during an evaluation are its own.
        phase = entry.span if entry.span and entry.span not in (STARTUP, OTHER) else DATA
        wanted = phase, entry if is_late else None
        if wanted != self._workers_for or not (self._window or is_late) or all(s.has_ended() for s in self._workers):
            self._close_workers()
        if self._workers or not (self._new_spy and self._reads_workers and (self._window or is_late)):
            return
        self._workers_for, self._workers_step = wanted, entry.step
        pids, rate_hz = loader_workers(), self._first_rate_hz
        if is_late:
            pids, rate_hz = pids[:_OVERDUE_WORKERS_MOST], _OVERDUE_RATE_HZ
        else:
            pids = pids[:1] if phase == DATA else pids[-1:]
        self._workers = [self._new_spy(pid, rate_hz, False) for pid in pids]

    def _close_workers(self) -> None:
        spies, self._workers = self._workers, []
        phase, late = self._workers_for
        for spy in spies:
            spy.stop()
        for spy in spies:
            stacks, duration_s = self._sampled_in(spy)
            steps = (self._workers_step, late.step if late else self._at.step_number)
            each_s = duration_s / max(1, len(stacks))
            samples = (Sample(in_a_worker(stack), each_s, phase, steps[0], late is not None) for stack in stacks)
            self._rows.write(WORKER, samples, last_step=steps[1])

    def _sampled_in(self, spy: Spy) -> tuple[list[Stack], float]:
        try:
            threads, duration_s = spy.result()
        except Unavailable as reason:
            if Path(f"/proc/{spy.target}/exe").exists():  # Otherwise it had just ended.
                self._reads_workers = False
                self._out.lack(WORKERS, str(reason))
            return [], 0.0
        return threads.get(spy.target, []), duration_s
