"""Which of a batch's lengths is its number of samples. The loader's batch size shows where to look."""

import contextlib
from typing import Any

from torch.nn.utils.rnn import pad_sequence

from cofcallbacks.counting.parts import Parts
from cofcallbacks.counting.texts import Uncounted

# Where the samples lie: along the tensors' first or second dimension, or as the items of the lists at some depth.
Layout = str | int
FIRST, SECOND = "first", "second"
_BY_ROWS = (FIRST,)
# Their collators stack the samples along the first dimension.
_STACKING = ("torch.utils.data.", "transformers.", "trl.")


def _batch_size(loader: Any) -> int | None:
    sampler = getattr(loader, "batch_sampler", None)
    if isinstance(sampler, list | tuple):
        return max(map(len, sampler), default=None)
    sizes = (getattr(owner, "batch_size", None) for owner in (loader, sampler))
    size = next((size for size in sizes if isinstance(size, int) and size > 0), None)
    if size is not None:
        with contextlib.suppress(Exception):  # No sampler, or one of no length.
            return min(size, len(loader.batch_sampler.sampler))
    return size


def _last_batch(loader: Any, full: int | None) -> tuple[int, int] | None:
    """The number of batches in an epoch and the samples in its last one, where that is short."""
    with contextlib.suppress(Exception):
        whole, rest = divmod(len(loader.batch_sampler.sampler), full or 1)
        if rest and len(loader) == whole + 1:
            return whole + 1, rest
    return None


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
    """For one loader. Full batches show the layout, by which the short ones are then read."""

    def __init__(self, loader: Any = None) -> None:
        # Those that fit the batches so far. A square batch leaves two, and so does a pair of lists of two.
        self.layouts: tuple[Layout, ...] = ()
        self.full = _batch_size(loader)
        self._last = _last_batch(loader, self.full)
        self._batches = 0
        self._has_misfit = False
        collator = getattr(loader, "collate_fn", None)
        collator = getattr(collator, "data_collator", collator)  # A Trainer may wrap the user's.
        self._stacks = str(getattr(collator, "__module__", "")).startswith(_STACKING)
        self._ruled_out = FIRST if collator is pad_sequence else SECOND if self._stacks else None
        # TRL stacks each pair's chosen and rejected text.
        is_paired = type(collator).__name__ in ("DataCollatorForPreference", "DataCollatorForVisionPreference")
        self.rows_per_sample = 2 if is_paired else 1

    def count(self, parts: Parts, sequence_first: bool) -> int | Uncounted:
        """`sequence_first`: the model has layers that take the sequence first."""
        self._batches += 1
        layouts = self.layouts
        # Nearly every batch. This short cut, with that for a plain dict in `parts_of`, earns 11 µs a step.
        if FIRST in layouts and len(lengths := {shape[0] for shape in parts.shapes}) == 1:
            samples = lengths.pop() // self.rows_per_sample
            # A list of names beside the tensors agrees with them.
            agree = len(layouts) == 1 or (len(layouts) == 2 and (layouts[1], samples) in parts.lengths.items())
            if agree and samples <= (self.full or 0):
                return samples
        readings, full = _readings(parts, self.rows_per_sample), self.full
        if full is None:
            return self._without_a_size(parts, readings, sequence_first)
        if self._ruled_out and SECOND in readings:
            readings.pop(self._ruled_out, None)
        known = {layout: readings[layout] for layout in self.layouts if readings.get(layout, full + 1) <= full}
        if not known:
            return self._afresh(parts, readings, full, sequence_first)
        counts = set(known.values())
        if self._last and self._batches % self._last[0] == 0 and self._last[1] in counts:
            return self._last[1]
        if readings.get(FIRST) == full and FIRST not in known and SECOND not in known:
            self.layouts = _BY_ROWS  # The list's items were a batch's fields, which happened to number as many.
            return full
        if len(counts) == 1:
            self.layouts = tuple(known)
            return counts.pop()
        if FIRST in known and SECOND in known and known[FIRST] != known[SECOND]:
            # The batches were square so far. Without the loader's length this may be the last one, whatever the model.
            return self._afresh(parts, known, full, sequence_first and self._last is not None)
        return Uncounted(f"a batch could have {min(counts)} samples or {max(counts)}")

    def _afresh(self, parts: Parts, readings: dict[Layout, int], full: int, sequence_first: bool) -> int | Uncounted:
        fitting = tuple(layout for layout, samples in readings.items() if samples == full)
        rows = readings.get(FIRST, full + 1)
        if fitting[:1] == (SECOND,) and rows < full and not sequence_first:
            return Uncounted(f"a batch of {rows} by {full} could have its samples along either dimension")
        if fitting:
            self.layouts = _BY_ROWS if self._stacks and FIRST in fitting else fitting
            return full
        # Before any full batch. A single row may hold all the samples, end to end.
        is_short = 1 < rows < full and not self._has_misfit and not self._is_a_list(parts, rows)
        if is_short and not (sequence_first and readings.get(SECOND, full) < full):
            return rows
        self._has_misfit |= rows > full or rows == 1
        return Uncounted(f"a batch's tensors shared no length that fits the loader's batch size of {full}")

    def _is_a_list(self, parts: Parts, rows: int) -> bool:
        """Whether the batch could as well be a short list of samples. One of names beside the tensors agrees."""
        full = self.full or 0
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
