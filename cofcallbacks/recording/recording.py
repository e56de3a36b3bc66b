"""One segment on one rank: joins the time line, the probes, the record and the loggers."""

import gc
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from cofcallbacks.devices.environment import quick_environment
from cofcallbacks.errors import Unavailable, describe, give_up, is_strict, log
from cofcallbacks.masking import known_secrets, mask
from cofcallbacks.recording import current
from cofcallbacks.recording.budget import LOGGING, Budget
from cofcallbacks.recording.curves import Curves
from cofcallbacks.recording.entry import Counts, Entry
from cofcallbacks.recording.failure import failure_text, status_of
from cofcallbacks.recording.job import Job
from cofcallbacks.recording.probe import Probe
from cofcallbacks.recording.rendezvous import Rendezvous
from cofcallbacks.recording.scalars import WINDOW_STEPS_MOST, Window
from cofcallbacks.recording.timeline import Timeline
from cofcallbacks.schema import FORMAT, STARTUP
from cofcallbacks.store.writer import Place, RecordWriter, Row

# While the loggers cost too much, a window stays open. Past this many steps it begins anew.
_HELD_STEPS_MOST = 5000
# A repeated call as short as this neither waits for the disk, nor shows as unfinished meanwhile.
_QUICK_CALL_S = 0.1


class Recorder:
    timeline: Timeline

    def __init__(self, job: Job, probes: Sequence[Probe], first: str = STARTUP, earlier_s: float = 0.0) -> None:
        self.calls = 0
        self.own_cost_s = 0.0
        # Both go into the rank's status file. Replace their values whole: the writer's thread reads them.
        self.facts: dict[str, Any] = {}
        self.unmeasured: dict[str, str] = {}
        self.window = Window()
        # Called at the end, for timers placed by hand whose events were not yet done.
        self.drains: set[Callable[[], None]] = set()
        self.counter = job.counter(job.device)
        self.counter.on_error = lambda error: self._note_failure("counting samples and tokens", error)
        self._outcome: dict[str, Any] = {"status": "unfinished"}
        self._probes = list(probes)
        for probe in probes:
            probe.recorder = self
        self._budget = Budget()
        self._is_timing = False
        self._writer: RecordWriter | None = None
        self._curves = Curves(None, self._note_logger_failure)
        self._window_steps = min(job.logging_steps or WINDOW_STEPS_MOST, WINDOW_STEPS_MOST)
        self._axis: int | None = None
        self._has_device = job.device.clock != "host"
        self.begin(job, first, earlier_s)

    def begin(self, job: Job, first: str = STARTUP, earlier_s: float = 0.0) -> None:
        """Also after `finish`: the next call of a loop of evaluations goes on in the same segment."""
        self.job, self.thread = job, threading.get_ident()
        before_s = self.timeline.elapsed_s if self.calls else 0.0
        self.calls += 1
        for probe in self._probes:
            self.guarded(probe, probe.prepare)
        timeline = Timeline(job.device, self._take, first, earlier_s, before_s)
        timeline.wake = self._wake
        self.epoch_offset_s = time.time() - timeline.now_s()
        self.timeline, self.finished, self._loops_ended = timeline, False, False
        self._outcome = {"status": "unfinished"}
        with self.own_time():
            try:
                self._open_record()
            except Exception as error:
                self._note_failure("the run record", error)
            self._each(lambda probe: probe.start())
        current.recorders.append(self)

    @property
    def place(self) -> Place | None:
        """Where the record is, if all of it has been written."""
        return self._writer.place if self._writer and self._writer.failure is None else None

    @property
    def has_completed(self) -> bool:
        return bool(self._outcome["status"] == "completed")

    def probe(self, name: str) -> Probe | None:
        return next((probe for probe in self._probes if probe.name == name), None)

    def add_row(self, table: str, row: Row) -> None:
        if self._writer:
            self._writer.add(table, row)

    def save(self, write_file: Callable[[Place], None]) -> None:
        """Have the writer's thread put a whole file into the record."""
        if self._writer:
            self._writer.save(write_file)

    def epoch_s(self) -> float:
        return round(self.timeline.now_s() + self.epoch_offset_s, 6)

    def add_settings(self, settings: dict[str, Any]) -> None:
        self.facts["settings"] = {**self.facts.get("settings", {}), **mask(settings)}

    def count(self, batch: Any) -> tuple[Counts, bool]:
        timeline = self.timeline
        start_s = timeline.now_s()
        counted = self.counter.count(batch)
        cost_s = timeline.now_s() - start_s
        self.own_cost_s += cost_s
        timeline.entry.own_s += cost_s
        return counted

    @contextmanager
    def own_time(self, account: str | None = None) -> Iterator[None]:
        """Times work of ours, so that no finding blames the user for it, and charges it to an account of the budget."""
        timeline, is_outermost, self._is_timing = self.timeline, not self._is_timing, True
        entry, collections, start_s = timeline.entry, gc.get_stats()[-1]["collections"], timeline.now_s()
        try:
            yield
        finally:
            cost_s = timeline.now_s() - start_s
            # A full garbage collection walks the whole process, and would have come a moment later without us.
            if account and collections == gc.get_stats()[-1]["collections"]:
                self._budget.charge(account, cost_s)
            if is_outermost:
                self._is_timing = False
                self.own_cost_s += cost_s
                entry.own_s += 0.0 if entry.closed else cost_s

    def can_afford(self, account: str, times: int = 1) -> bool:
        return self._budget.allows(account, self.timeline.elapsed_s, times)

    def guarded(self, probe: Probe, call: Callable[[], None]) -> None:
        """Run one of a probe's methods. If it raises, the probe is switched off."""
        try:
            call()
        except Exception as error:
            if probe not in self._probes:
                return
            self._probes = [other for other in self._probes if other is not probe]
            self._release(probe)
            if not isinstance(error, Unavailable):
                self._note_failure(probe.name, error)
                return
            self.unmeasured[probe.name] = str(error)
            if self.job.rank == 0:
                log.warning("cofcallbacks: no %s: %s", probe.name, error)

    def loops_ended(self) -> None:
        if not self._loops_ended:
            self._loops_ended = True
            with self.own_time():
                self._each(lambda probe: probe.loops_ended())

    def finish(
        self,
        error: BaseException | None = None,
        place: tuple[int, str] | None = None,
        abandoned: bool = False,
        status: str | None = None,
    ) -> None:
        """`place`: the step and phase in which `error` was raised. `abandoned`: the trainer stopped some time ago."""
        if self.finished:
            return
        self.finished = True
        timeline = self.timeline
        step, phase = place or (timeline.step_number, timeline.phase)
        outcome: dict[str, Any] = {"status": status or (status_of(error) if error else "completed")}
        completed = outcome["status"] == "completed"
        try:
            if error is not None and not completed:
                outcome["failure"] = {"step": step, "phase": phase, "time_s": time.time(), **self._text_of(error)}
            if completed:
                self.loops_ended()
            try:
                timeline.finish(healthy=completed, until_now=not abandoned)
            except Exception as device_error:
                if error is None:  # Otherwise it is the training's own error again, from a broken device.
                    self._note_failure("the device's clock", device_error)
            for drain in self.drains:
                drain()
            self._each(lambda probe: probe.finish(outcome["status"]))
            # A repeated call's point would fall on the same step, and make a closed logger begin a new file.
            if self.calls == 1:
                self._write_window()
        finally:
            self._outcome = outcome
            if self in current.recorders:
                current.recorders.remove(self)
            for probe in self._probes:
                self._release(probe)
            self.job, self.window = self.job.without_the_trainer(), Window()
            if self._writer:
                self._writer.close(wait=not (completed and self._is_quick_repeat(timeline.last_s)))

    def _text_of(self, error: BaseException) -> dict[str, Any]:
        try:
            return failure_text(error, known_secrets([], self.job.named_values()))
        except Exception:
            # Not ours: Lightning's handler of SIGTERM broadcasts, and so raises here once another rank is dead.
            return failure_text(error, known_secrets([], self.job.named_values()))

    def _is_quick_repeat(self, now_s: float) -> bool:
        return self.calls > 1 and now_s - self.timeline.started_s < _QUICK_CALL_S

    def _open_record(self) -> None:
        job = self.job
        if self.calls > 1:
            if self._writer:
                self._writer.open()
            return
        locate, manifest = Rendezvous(job).locate, None
        self.add_settings(job.settings)
        if job.rank == 0:
            manifest = {
                "format": FORMAT,
                "start_s": self.timeline.started_s + self.epoch_offset_s,
                **{key: getattr(job, key) for key in ("framework", "stage", "ranks", "data_ranks")},
                "clock": job.device.clock,
                "device_kind": job.device.kind,
                # Not on the writer's thread: a loader that forks while git runs would keep git's pipes open.
                "environment": {**quick_environment(), "accelerator_model_name": job.device.name},
            }
        self._writer = RecordWriter(locate, self._status, job.ranks, manifest)
        self._curves = Curves(self._writer, self._note_logger_failure)
        self._writer.open()
        if job.rank == 0 and (os.environ.get("COF_PROVIDERS") or not any(sink.is_tensorboard for sink in job.sinks)):
            try:
                self._curves.add_own_file()
            except Exception as error:
                self._note_failure("the record's TensorBoard file", error)

    def _status(self) -> dict[str, Any]:
        timeline, outcome = self.timeline, self._outcome
        running_s = timeline.now_s() - timeline.last_s if outcome["status"] == "unfinished" else 0.0
        if not self.finished and self._is_quick_repeat(timeline.now_s()):
            outcome = {"status": "completed"}
        return {
            **outcome,
            "step": timeline.step_number,
            "phase": timeline.phase,
            "elapsed_s": timeline.elapsed_s + running_s,
            "ranks": self.job.ranks,
            "calls": self.calls,
            "own_cost_s": self.own_cost_s,
            "why_uncounted": dict(self.counter.why_uncounted),
            "unmeasured": dict(self.unmeasured),
            **self.facts,
        }

    def _take(self, entry: Entry) -> None:
        if entry.merged or self._has_device or entry.counts_on_device:
            entry.settle()
        if entry.span is not None:
            self.add_row("spans", entry.span_row(self.epoch_offset_s, self._has_device))
            self.window.add_span(entry)
            return
        if self._writer:
            # Formatted by the writer, many at a time: between two steps the CPU's caches are cold, and it costs 4x.
            self._writer.add("steps", partial(entry.step_line, self.epoch_offset_s, self._has_device))
        self.window.steps.append(entry)
        if entry.step % self._window_steps:
            return
        if self.can_afford(LOGGING):
            # Not now: this may be the middle of any phase, which would be charged for it.
            self.timeline.errands.append(partial(self._write_window, self.window))
            self.window = Window()
        elif len(self.window.steps) > _HELD_STEPS_MOST:
            self.window = Window()

    def _write_window(self, window: Window | None = None) -> None:
        window = window or self.window
        if not self._curves.has_sinks(self.job):
            return
        with self.own_time(LOGGING):
            if window.steps:
                self._axis = max(self._axis or 0, window.steps[-1].axis)
            scalars = window.manual_scalars()
            self._each(lambda probe: scalars.update(probe.scalars(window)))
            if scalars:
                self._curves.send(self.job, scalars, self._axis)

    def _wake(self, step: int) -> None:
        with self.own_time():
            self._each(lambda probe: probe.wake(step) if step >= probe.wake_step else None)

    def _each(self, call: Callable[[Probe], None]) -> None:
        for probe in self._probes:
            self.guarded(probe, lambda: call(probe))  # noqa: B023
        timeline, probes = self.timeline, self._probes
        timeline.wake_step = min([probe.wake_step for probe in probes], default=math.inf)
        timeline.watchers = tuple(self._watcher(probe) for probe in probes if probe.watching)
        timeline.span_watchers = tuple(self._watcher(probe) for probe in probes if probe.watches_spans)

    def _watcher(self, probe: Probe) -> Callable[[str, str], None]:
        def watch(ended: str, entering: str) -> None:
            if probe in self._probes:
                with self.own_time():
                    self.guarded(probe, lambda: probe.boundary(ended, entering))

        return watch

    def _release(self, probe: Probe) -> None:
        try:
            probe.release()
        except Exception as error:
            self._note_failure(probe.name, error)

    def _note_failure(self, what: str, error: Exception) -> None:
        self.unmeasured[what] = mask(give_up(what, error))

    def _note_logger_failure(self, what: str, error: Exception) -> None:
        if is_strict():
            raise error
        self.unmeasured[what] = mask(f"points are missing after {describe(error)}")
        log.warning("cofcallbacks: %s failed (%s). We keep trying. Training goes on.", what, describe(error))
