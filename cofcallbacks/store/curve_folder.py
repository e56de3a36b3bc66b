"""Which TensorBoard run in a record gets a segment's curves. A job has one, however often it restarts."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from cofcallbacks.errors import InputError
from cofcallbacks.store import events, paths
from cofcallbacks.store.leg import Leg


def _first_training(record: Path, numbers: Sequence[int]) -> Leg | None:
    for number in numbers:
        with suppress(InputError):
            # One without a manifest may be starting beside this one.
            if (leg := Leg(record, number)).stage in ("fit", None):
                return leg
    return None


def _folder_of(leg: Leg) -> str:
    """A record may have come from anybody, so the name is not taken as a path."""
    name = Path(leg.origin.curves).name if leg.origin else ""
    return f"{paths.TENSORBOARD}/{name}" if name.startswith("segment-") else paths.TENSORBOARD


def for_training(leg: Leg, continued: Sequence[Leg]) -> str:
    """The record's first job has the folder itself, and each later one a folder within it."""
    if own := [other for other in continued if other.record == leg.record and other.stage == "fit"]:
        return _folder_of(own[-1])
    earlier = [number for number in paths.segment_numbers(leg.record) if number < leg.number]
    is_first = _first_training(leg.record, earlier) is None
    return paths.TENSORBOARD if is_first else f"{paths.TENSORBOARD}/{leg.segment.path.name}"


def of_segment(record: Path, number: int) -> str:
    """An evaluation goes with the training before it."""
    training = _first_training(record, [each for each in reversed(paths.segment_numbers(record)) if each <= number])
    return _folder_of(training) if training else paths.TENSORBOARD


def write_text(record: Path, number: int, tag: str, markdown: str, step: int) -> None:
    (record / paths.TENSORBOARD).mkdir(exist_ok=True)
    events.write_text(record / of_segment(record, number), tag, markdown, step)
