"""One segment on one rank: joins the time line, the probes, the record and the loggers."""

import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from cofcallbacks.devices.environment import quick_environment
from cofcallbacks.errors import Unavailable, give_up, log
from cofcallbacks.masking import known_secrets, mask
from cofcallbacks.recording import current
from cofcallbacks.recording.entry import Entry
from cofcallbacks.recording.failure import failure_text, status_of
from cofcallbacks.recording.job import Job
from cofcallbacks.recording.probe import Probe
from cofcallbacks.recording.rendezvous import agree_on_segment
from cofcallbacks.recording.scalars import WINDOW_STEPS_MOST, Scalars, Sink, Window, axis_for
from cofcallbacks.recording.timeline import Timeline
from cofcallbacks.schema import FORMAT, STARTUP
from cofcallbacks.store import paths
from cofcallbacks.store.events import EventFile
from cofcallbacks.store.writer import RecordWriter, Row


class Recorder:
    def __init__(self, job: Job, probes: Sequence[Probe], first: str = STARTUP, earlier_s: float = 0.0) -> None:
        self.job = job
        self.thread = threading.get_ident()
        self.record: Path | None = None
        self.segment = 0
        self.finished = False
        # Both go into the rank's status file. Replace their values whole: the writer's thread reads them.
        self.facts: dict[str, Any] = {}
        self.unmeasured: dict[str, str] = {}
        self.window = Window()
        # Called at the end, for timers placed by hand whose events were not yet done.
        self.drains: set[Callable[[], None]] = set()
        self.counter = job.counter(job.device)
        self.counter.on_error = lambda error: self._note_failure("counting samples and tokens", error)
        self._outcome: dict[str, Any] = {"status": "unfinished"}
        self._secrets: set[str] = set()
        self._probes: list[Probe] = []
        self._writer: RecordWriter | None = None
        self._events: EventFile | None = None
        self._sinks = list(job.sinks) if job.rank == 0 else []
        self._window_steps = min(job.logging_steps or WINDOW_STEPS_MOST, WINDOW_STEPS_MOST)
        self._axis: int | None = None
        self._has_device = job.device.clock != "host"

        for probe in probes:
            probe.recorder = self
            self._probes.append(probe)
            self.guarded(probe, probe.prepare)
        self.timeline = Timeline(job.device, self._take, first, earlier_s)
        self.timeline.wake = self._wake
        self.epoch_offset_s = time.time() - self.timeline.now_s()
        try:
            self._open_record()
        except Exception as error:
            self._note_failure("the run record", error)
        self._each(lambda probe: probe.start())
        current.recorders.append(self)

    def probe(self, name: str) -> Probe | None:
        return next((probe for probe in self._probes if probe.name == name), None)

    def add_row(self, table: str, row: Row) -> None:
        if self._writer:
            self._writer.add(table, row)

    def epoch_s(self) -> float:
        return round(self.timeline.now_s() + self.epoch_offset_s, 6)

    def add_settings(self, settings: dict[str, Any]) -> None:
        self.facts["settings"] = {**self.facts.get("settings", {}), **mask(settings)}
        self._secrets |= known_secrets([], settings)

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
        try:
            if error is not None and outcome["status"] != "completed":
                outcome["failure"] = {
                    "step": step,
                    "phase": phase,
                    "time_s": time.time(),
                    **failure_text(error, self._secrets),
                }
            try:
                timeline.finish(healthy=outcome["status"] == "completed", until_now=not abandoned)
            except Exception as device_error:
                if error is None:  # Otherwise it is the training's own error again, from a broken device.
                    self._note_failure("the device's clock", device_error)
            for drain in self.drains:
                drain()
            self._each(lambda probe: probe.finish(outcome["status"]))
            self._write_window()
        finally:
            self._outcome = outcome
            if self in current.recorders:
                current.recorders.remove(self)
            for probe in self._probes:
                self._release(probe)
            if self._events:
                self._events.close()
            if self._writer:
                self._writer.close()

    @property
    def record_is_whole(self) -> bool:
        return self._writer is not None and self._writer.failure is None

    def _open_record(self) -> None:
        job = self.job
        agreed = agree_on_segment(job)
        if agreed is None:
            return
        self.record, self.segment = agreed
        folder = paths.segment_dir(*agreed)
        self.add_settings(job.settings)
        if job.rank == 0:
            manifest = {
                "format": FORMAT,
                "start_s": self.timeline.started_s + self.epoch_offset_s,
                **{key: getattr(job, key) for key in ("framework", "stage", "ranks", "data_ranks")},
                "clock": job.device.clock,
                "device_kind": job.device.kind,
                "environment": {**quick_environment(), "accelerator_model_name": job.device.name},
            }
            paths.write_json(folder / paths.MANIFEST, manifest)
            if os.environ.get("COF_PROVIDERS") or not any(sink.is_tensorboard for sink in self._sinks):
                self._events = EventFile(self.record / paths.TENSORBOARD)
                self._sinks.append(Sink("the record's TensorBoard file", self._write_own_events, True))
        self._writer = RecordWriter(paths.rank_dir(folder, job.rank), self._status)

    def _write_own_events(self, scalars: Scalars, axis: int) -> None:
        if self._events and self._writer and self._writer.failure is None:
            try:
                self._events.add_scalars(scalars, axis)
            except OSError as error:
                self._writer.fail(error)  # The same disk, so the same one warning.

    def _status(self) -> dict[str, Any]:
        timeline, outcome = self.timeline, self._outcome
        until_s = timeline.now_s() if outcome["status"] == "unfinished" else timeline.last_s
        return {
            **outcome,
            "step": timeline.step_number,
            "phase": timeline.phase,
            "elapsed_s": until_s - timeline.started_s,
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
        if entry.step % self._window_steps == 0:
            self._write_window()

    def _write_window(self) -> None:
        window, self.window = self.window, Window()
        if not self._sinks:
            return
        if window.steps:
            self._axis = max(self._axis or 0, window.steps[-1].axis)
        scalars = window.manual_scalars()
        self._each(lambda probe: scalars.update(probe.scalars(window)))
        if not scalars:
            return
        trainer_axis = self.job.axis()
        axis = trainer_axis if self._axis is None else self._axis
        for sink in list(self._sinks):
            try:
                sink.write(*axis_for(sink, dict(scalars), axis, trainer_axis))
            except Exception as error:
                self._sinks.remove(sink)
                self._note_failure(f"logging to {sink.name}", error)

    def _wake(self, step: int) -> None:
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
                self.guarded(probe, lambda: probe.boundary(ended, entering))

        return watch

    def _release(self, probe: Probe) -> None:
        try:
            probe.release()
        except Exception as error:
            self._note_failure(probe.name, error)

    def _note_failure(self, what: str, error: Exception) -> None:
        self.unmeasured[what] = mask(give_up(what, error))
