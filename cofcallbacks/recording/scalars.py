"""A window of steps, and a logger that takes one point for each."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from cofcallbacks.recording.entry import Entry
from cofcallbacks.schema import STEP_PHASES
from cofcallbacks.store.events import scalar_event, text_event, write_text

Scalars = dict[str, float]


class Sink(NamedTuple):
    name: str
    write: Callable[[Scalars, int], None]
    is_tensorboard: bool = False
    # Most loggers are not safe under threads, so they are called where the trainer calls them.
    takes_any_thread: bool = False
    # Gives the SummaryWriter behind it, which also takes text.
    writer: Callable[[], Any] | None = None


class Window:
    """What the steps since the last point add up to."""

    def __init__(self) -> None:
        self.steps: list[Entry] = []
        # By name and step: one save may be several calls.
        self.spans_s: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        # From the tools placed by hand: sums to spread over the steps, and latest values.
        self.sums: dict[str, float] = defaultdict(float)
        self.latest: Scalars = {}

    def add_span(self, entry: Entry) -> None:
        if not entry.lost:
            for name, time_s in entry.span_times_s(entry.device_s or entry.host_s).items():
                # A step phase's curve is per step, and a stray span of that name would take its place.
                if name not in STEP_PHASES:
                    self.spans_s[name][entry.step] += time_s

    def duration_s(self) -> float:
        return sum(step.duration_s for step in self.steps)

    def total(self, count: str) -> int | None:
        counts = [getattr(step, count) for step in self.steps]
        return None if None in counts or not counts else sum(counts)

    def manual_scalars(self) -> Scalars:
        return {**{tag: total / max(1, len(self.steps)) for tag, total in self.sums.items()}, **self.latest}


def _is_torchs(writer: object) -> bool:
    return type(writer).__module__ == "torch.utils.tensorboard.writer"


def to_summary_writer(writer: Any, scalars: Scalars, axis: int) -> None:
    """As one event through torch's own writer, which earns 5 µs a step.

    tensorboardX has other event classes, and a subclass other plans.
    """
    if _is_torchs(writer) and writer.file_writer:
        writer.file_writer.add_event(scalar_event(scalars, axis), axis)
        return
    for tag, value in scalars.items():
        writer.add_scalar(tag, value, axis)


def text_to_summary_writer(writer: Any, tag: str, markdown: str, step: int) -> None:
    """One that has been closed is left so: opening it again would start a thread that nobody ends."""
    was_closed = getattr(writer, "file_writer", True) is None
    if was_closed and (folder := Path(getattr(writer, "logdir", None) or writer.log_dir)).is_dir():
        write_text(folder, tag, markdown, step)
        return
    if _is_torchs(writer) and not was_closed:
        writer.file_writer.add_event(text_event(tag, markdown, step), step)
    else:
        writer.add_text(tag, markdown, step)
    (writer.close if was_closed else writer.flush)()


def axis_for(sink: Sink, scalars: Scalars, axis: int, trainer_axis: int) -> tuple[Scalars, int]:
    """A GPU's times arrive a step or two late, and some loggers drop a point whose step has passed."""
    if sink.is_tensorboard or trainer_axis <= axis:
        return scalars, axis
    return {**scalars, "cof_step": axis}, trainer_axis
