"""Gathers steps into windows, and sends each window's point to the loggers and to the record's own TensorBoard file."""

import contextlib
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from cofcallbacks.errors import describe, is_strict, log
from cofcallbacks.masking import mask
from cofcallbacks.recording.budget import Account, OwnCost
from cofcallbacks.recording.entry import Entry
from cofcallbacks.recording.job import Job
from cofcallbacks.recording.own_curves import OwnCurves
from cofcallbacks.recording.probe_set import ProbeSet
from cofcallbacks.recording.rank_record import RankRecord
from cofcallbacks.recording.resume import Resume
from cofcallbacks.recording.scalars import Scalars, Sink, Window, axis_for, text_to_summary_writer
from cofcallbacks.schema.status import LOGGER, RECORD
from cofcallbacks.store import curve_folder

_LOGGING = Account("logging", 0.003, 0.5)
_WINDOW_STEPS_MOST = 50
# While the loggers cost too much, a window stays open. Past this many steps it begins anew.
_HELD_STEPS_MOST = 5000


class Curves:
    """A logger that raises is noted once, and still gets the next points."""

    def __init__(self, job: Job, record: RankRecord, probes: ProbeSet, cost: OwnCost) -> None:
        self.window = Window()
        self._job, self._record, self._probes, self._cost = job, record, probes, cost
        self._window_steps = min(job.logging_steps or _WINDOW_STEPS_MOST, _WINDOW_STEPS_MOST)
        self._axis: int | None = None
        self._failed: set[str] = set()
        self._own: list[Sink] = []
        self._own_file: OwnCurves | None = None
        # Noted while the loggers are open: transformers forgets its writer before the findings are known.
        self._writers: dict[int, Any] = {}

    def add_own_file(self, resume: Resume) -> None:
        job = self._job
        if job.rank or (any(sink.is_tensorboard for sink in job.sinks) and not os.environ.get("COF_PROVIDERS")):
            return
        try:
            own = self._own_file = OwnCurves(self._record.writer, resume)
        except Exception as error:
            self._record.note_failure(f"{LOGGER}.{RECORD}", "the record's TensorBoard file", error)
        else:
            self._own = [Sink(RECORD, own.write, is_tensorboard=True, takes_any_thread=True)]

    def add_step(self, step: Entry) -> Window | None:
        """The window, where it is full and its point can be afforded."""
        window = self.window
        window.steps.append(step)
        if step.step % self._window_steps:
            return None
        is_due = self._cost.allows(_LOGGING)
        if is_due or len(window.steps) > _HELD_STEPS_MOST:
            self.window = Window()
        return window if is_due else None

    def send(self, window: Window) -> None:
        job = self._job
        if job.rank or not (job.sinks or self._own):
            return
        with self._cost.timed(_LOGGING):
            self._note_writers()
            if window.steps:
                if self._own_file and self._axis is None:
                    self._own_file.first_axis = window.steps[0].axis
                self._axis = max(self._axis or 0, window.steps[-1].axis)
            if not (scalars := self._probes.scalars(window)):
                return
            trainer_axis = job.axis()
            for sink in (*job.sinks, *self._own):
                point = axis_for(sink, dict(scalars), trainer_axis if self._axis is None else self._axis, trainer_axis)
                # An evaluation has no step to protect, and the trainer closes its loggers as soon as it returns.
                if sink.takes_any_thread and (job.stage == "fit" or sink in self._own):
                    self._record.writer.call(partial(self._write, sink, *point))
                else:
                    self._write(sink, *point)

    def take_boards(self) -> list[Callable[[str, str, int], None]]:
        """Once the recording has closed: for each TensorBoard that got the curves, what takes a tag, text and step."""
        writers, self._writers = self._writers.values(), {}
        boards = [partial(text_to_summary_writer, writer) for writer in writers if hasattr(writer, "add_text")]
        if (place := self._record.place) and (self._own or not boards):
            boards.append(partial(curve_folder.write_text, place.record, place.segment))
        return list(boards)

    def _note_writers(self) -> None:
        for index, sink in enumerate(self._job.sinks if self._job.stage == "fit" else ()):
            with contextlib.suppress(Exception):  # A logger that cannot make its writer is reported by `_write`.
                if sink.writer and (writer := sink.writer()):
                    self._writers[index] = writer

    def _write(self, sink: Sink, scalars: Scalars, axis: int) -> None:
        try:
            sink.write(scalars, axis)
        except Exception as error:
            if sink.name in self._failed:
                return
            self._failed.add(sink.name)
            if is_strict():
                raise
            self._record.lack(f"{LOGGER}.{sink.name}", mask(f"points are missing after {describe(error)}"))
            log.warning(
                "cofcallbacks: logging to %s failed (%s). We keep trying. Training goes on.", sink.name, describe(error)
            )
