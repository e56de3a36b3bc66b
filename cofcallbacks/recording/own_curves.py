"""The record's own TensorBoard file. All but its making runs on the writer's thread."""

from collections import deque

from cofcallbacks.recording.resume import Resume
from cofcallbacks.recording.scalars import Scalars
from cofcallbacks.store import curve_folder, events, paths
from cofcallbacks.store.writer import Place, RecordWriter

_WAITING_POINTS_MOST = 1000


class OwnCurves:
    """The file is begun at the first point. By then it is known which job the segment belongs to."""

    def __init__(self, writer: RecordWriter, resume: Resume) -> None:
        self._writer, self._resume = writer, resume
        # Made here, so that TensorBoard loads before any loader forks, and not beside that fork.
        self._header = events.file_header()
        # Where the loggers put its first step. From there on, its points replace those of the job's earlier segments.
        self.first_axis: int | None = None
        self._name: str | None = None
        self._added_steps = 0
        self._waiting: deque[tuple[Scalars, int]] = deque(maxlen=_WAITING_POINTS_MOST)

    def write(self, scalars: Scalars, axis: int) -> None:
        if self._name:
            self._writer.append(self._name, events.framed(events.scalar_event(scalars, axis + self._added_steps)))
            return
        if not self._waiting:
            self._writer.save(self._begin)
        self._waiting.append((scalars, axis))

    def _begin(self, place: Place) -> None:
        origin, start = self._resume.origin, self._header
        folder = origin.curves if origin else curve_folder.of_segment(place.record, place.segment)
        for each in (paths.TENSORBOARD, folder):
            (place.record / each).mkdir(exist_ok=True)
        if origin and origin.steps_before is not None:
            self._added_steps = origin.steps_before - origin.counted_before
            if origin.continues and self.first_axis is not None:
                start += events.restart(self.first_axis + self._added_steps)
        self._name = f"{folder}/{events.file_name()}"
        self._writer.append(self._name, start)
        while self._waiting:
            self.write(*self._waiting.popleft())
