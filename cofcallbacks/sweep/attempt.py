"""The segments that one start of a run's command wrote. The run's folder also keeps those of earlier starts."""

from collections.abc import Sequence
from pathlib import Path

from cofcallbacks.errors import CofError
from cofcallbacks.schema.sweep import Result
from cofcallbacks.store import paths
from cofcallbacks.store.reader import Segment, read_segment


class NotWhole(CofError):
    """A part of the run's record is missing, so no figure of it stands for the run."""


def _numbers(run: Path, result: Result) -> Sequence[int]:
    if "segments" in result:
        return list(result["segments"])
    # Format 1 names only the last training. The start before this one ended with a launcher's part.
    numbers, last = paths.segment_numbers(run), result["segment"]
    earlier = max((number for number in numbers if number < last and read_segment(run, number).launcher), default=0)
    return range(earlier + 1, max([last, *numbers]) + 1)


def read_segments(run: Path, result: Result) -> list[Segment]:
    """Without the tries of a script that lowers its batch size until the training fits."""
    segments = [read_segment(run, number) for number in _numbers(run, result)]
    last = max((segment.number for segment in segments if segment.trained), default=0)
    return [
        segment
        for segment in segments
        if segment.number >= last or all(status.status != "oom" for status in segment.statuses.values())
    ]


def measured(segments: Sequence[Segment]) -> list[Segment]:
    """The trainings, or else the evaluations."""
    return [segment for segment in segments if segment.trained] or [segment for segment in segments if segment.statuses]
