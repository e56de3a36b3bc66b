"""Sends each window's point to the trainer's loggers, and to the record's own TensorBoard file."""

from collections.abc import Callable
from functools import partial

from cofcallbacks.recording.job import Job
from cofcallbacks.recording.scalars import Scalars, Sink, axis_for
from cofcallbacks.store import events, paths
from cofcallbacks.store.writer import RecordWriter


class Curves:
    """`on_failure` hears once of each logger that raises. The logger still gets the next points."""

    def __init__(self, writer: RecordWriter | None, on_failure: Callable[[str, Exception], None]) -> None:
        self._writer = writer
        self._on_failure = on_failure
        self._failed: set[str] = set()
        self._own: list[Sink] = []

    def add_own_file(self) -> None:
        if (writer := self._writer) is None:
            return
        name = f"{paths.TENSORBOARD}/{events.file_name()}"
        # The header is made here, so that TensorBoard loads before any loader forks, and not beside that fork.
        writer.call(partial(writer.append, name, events.file_header()))

        def write(scalars: Scalars, axis: int) -> None:
            writer.append(name, events.framed(events.scalar_event(scalars, axis)))

        self._own = [Sink("the record's TensorBoard file", write, is_tensorboard=True, takes_any_thread=True)]

    def has_sinks(self, job: Job) -> bool:
        return job.rank == 0 and bool(job.sinks or self._own)

    def send(self, job: Job, scalars: Scalars, axis: int | None) -> None:
        """`axis`: that of the window's last step, if there was one."""
        trainer_axis = job.axis()
        for sink in (*job.sinks, *self._own):
            point = axis_for(sink, dict(scalars), trainer_axis if axis is None else axis, trainer_axis)
            # An evaluation has no step to protect, and the trainer closes its loggers as soon as it returns.
            if self._writer and sink.takes_any_thread and (job.stage == "fit" or sink in self._own):
                self._writer.call(partial(self._write, sink, *point))
            else:
                self._write(sink, *point)

    def _write(self, sink: Sink, scalars: Scalars, axis: int) -> None:
        try:
            sink.write(scalars, axis)
        except Exception as error:
            if sink.name not in self._failed:
                self._failed.add(sink.name)
                self._on_failure(f"logging to {sink.name}", error)
