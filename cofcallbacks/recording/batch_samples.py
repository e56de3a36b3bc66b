"""Which of a batch's lengths is its number of samples. The loader's batch size shows where to look."""

import contextlib
from typing import Any

from cofcallbacks.recording.batch_parts import Parts
from cofcallbacks.recording.batch_texts import Uncounted

# Where the samples lie: along the tensors' first or second dimension, or as the items of the lists at some depth.
Layout = str | int
FIRST, SECOND = "first", "second"


def _batch_size(loader: Any) -> int | None:
    sampler = getattr(loader, "batch_sampler", None)
    if isinstance(sampler, list | tuple):
        return max(map(len, sampler), default=None)
    sizes = (getattr(owner, "batch_size", None) for owner in (loader, sampler))
    size = next((size for size in sizes if isinstance(size, int) and size > 0), None)
    if size is not None:
        with contextlib.suppress(AttributeError, TypeError, NotImplementedError):  # No sampler, or one of no length.
            return min(size, len(loader.batch_sampler.sampler))
    return size


def _readings(parts: Parts, rows_per_sample: int) -> dict[Layout, int]:
    """The number of samples under each layout that the batch could have, the likeliest first."""
    shapes = parts.shapes
    readings: dict[Layout, int] = {}
    if shapes and all(shape[0] == shapes[0][0] for shape in shapes):
        readings[FIRST] = shapes[0][0] // rows_per_sample
    second = next((shape[1] for shape in shapes if len(shape) > 1), None)
    # torch's sequence-first layers take their padding masks batch-first.
    if second is not None and all(second in shape[:2] for shape in shapes):
        readings[SECOND] = second
    return readings | dict[Layout, int](parts.lengths.items())


class SampleCounter:
    """For one loader. A full batch shows the layout, by which the short ones are then read."""

    def __init__(self, loader: Any = None) -> None:
        self.layout: Layout | None = None
        self._full = _batch_size(loader)
        self._has_misfit = False
        # TRL stacks each pair's chosen and rejected text.
        collator = type(getattr(loader, "collate_fn", None)).__name__
        self._rows_per_sample = 2 if collator in ("DataCollatorForPreference", "DataCollatorForVisionPreference") else 1

    def count(self, parts: Parts, sequence_first: bool) -> int | Uncounted:
        """`sequence_first`: the model has layers that take the sequence first."""
        if self.layout is FIRST and len(lengths := {shape[0] for shape in parts.shapes}) == 1:  # Nearly every batch.
            samples = lengths.pop() // self._rows_per_sample
            if samples <= (self._full or 0):
                return samples
        readings, full = _readings(parts, self._rows_per_sample), self._full
        if full is None:
            return self._without_a_size(parts, readings, sequence_first)
        if isinstance(self.layout, int) and readings.get(FIRST) == full:
            self.layout = FIRST  # The list's items were a batch's fields, which happened to number as many.
        if self.layout is not None and readings.get(self.layout, full + 1) <= full:
            return readings[self.layout]
        fitting = next((layout for layout, samples in readings.items() if samples == full), None)
        rows = readings.get(FIRST, full + 1)
        if fitting == SECOND and rows < full and not sequence_first:
            return Uncounted(f"a batch of {rows} by {full} could have its samples along either dimension")
        if fitting is not None:
            self.layout = fitting
            return full
        # Before any full batch. A single row may hold all the samples, end to end.
        is_short = 1 < rows < full and not self._has_misfit and not self._is_a_list(parts, rows)
        if is_short and not (sequence_first and readings.get(SECOND, full) < full):
            return rows
        self._has_misfit |= rows > full or rows == 1
        return Uncounted(f"a batch's tensors shared no length that fits the loader's batch size of {full}")

    def _is_a_list(self, parts: Parts, rows: int) -> bool:
        """Whether the batch could as well be a short list of samples. One of names beside the tensors agrees."""
        full = self._full or 0
        return any(2 < length < full and length != rows for length in parts.lengths.values())

    def _without_a_size(self, parts: Parts, readings: dict[Layout, int], sequence_first: bool) -> int | Uncounted:
        rows = readings.get(FIRST)
        if rows is None:
            return Uncounted("a batch's tensors shared no first dimension, and the loader has no batch size")
        if parts.lengths and rows in (1, 3) and all(len(shape) == 3 for shape in parts.shapes):
            return Uncounted("a batch could be a list of images, and the loader has no batch size to check against")
        if sequence_first and readings.get(SECOND, rows) != rows:
            return Uncounted("the model takes the sequence first, and the loader has no batch size to check against")
        return rows
