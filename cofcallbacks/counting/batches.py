"""Counts the samples and tokens in a batch without waiting for the device."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, SupportsInt

from torch import Tensor

from cofcallbacks.counting.inputs import other_inputs, summed
from cofcallbacks.counting.parts import Parts, parts_of
from cofcallbacks.counting.samples import FIRST, SECOND, SampleCounter
from cofcallbacks.counting.texts import Conventions, Count, Text, Uncounted
from cofcallbacks.devices.base import Device

# Samples, tokens, and tokens with their padding. Each is None if unknown, and a tensor while the device computes it.
Counts = tuple[SupportsInt | None, SupportsInt | None, int | None]
# With whether any of them is still on its way from the device.
Counted = tuple[Counts, bool]
CountFunction = Callable[[Any], int | Tensor | None]
# The conventions, and the loaders where nobody calls `expect`. Asked at the first batch, when a trainer has them all.
Setup = Callable[[], tuple[Conventions, Sequence[Any]]]

_Found = tuple[Count | None, Count | None, int | None]

_NO_COUNTS: Counts = (None, None, None)
_ARRIVED = (int, type(None))
_NO_TEXT = Uncounted("a batch had no tensor of input_ids")
_TOO_MANY = Uncounted("a batch had more parts than are looked at")
_NOT_ONE_EACH = Uncounted("a batch did not hold one batch of each loader")
_EITHER_WAY = Uncounted("a batch's packed sequences could run along either dimension")
_ELSEWHERE = Uncounted("a batch lay on a device that cannot be read without a wait")


@dataclass
class Sizes:
    """Running totals of what FLOPs grow with."""

    batches: int = 0
    samples: int = 0
    padded_tokens: int = 0
    # Of a query and a key, where each token attends to its whole row.
    pairs: int = 0
    packed_batches: int = 0
    # Where each attends only to its own sequence. From a device these two arrive late, and together.
    packed_tokens: int = 0
    packed_pairs: int = 0
    # The elements of each text and of each other input, by their places in a batch.
    texts: tuple[int, ...] = ()
    others: tuple[int, ...] = ()

    def add(self, other: "Sizes") -> None:
        for name, more in vars(other).items():
            if more:
                setattr(
                    self, name, summed(getattr(self, name), more) if type(more) is tuple else getattr(self, name) + more
                )

    def since(self, earlier: "Sizes") -> "Sizes":
        pairs = zip(vars(self).values(), vars(earlier).values(), strict=True)
        changes: list[Any] = [summed(now, then, -1) if isinstance(now, tuple) else now - then for now, then in pairs]
        return Sizes(*changes)


# How the batches of one loader are read.
Source = tuple[SampleCounter, Conventions]


class Aside(NamedTuple):
    """A batch that was counted before anybody knew whether it would be trained on."""

    counted: Counted | Exception
    sizes: Sizes


class _WithPairs:
    """A count with a packed batch's pairs in tow. The time line calls `int` once, when both copies have arrived."""

    def __init__(self, count: SupportsInt, pairs: SupportsInt, tokens: int, sizes: Sizes) -> None:
        self._count, self._pairs, self._tokens, self._sizes = count, pairs, tokens, sizes

    def __int__(self) -> int:
        self._sizes.packed_pairs += int(self._pairs)
        self._sizes.packed_tokens += self._tokens
        return int(self._count)


def _total(counts: Sequence[Any]) -> Any:
    if len(counts) == 1:
        return counts[0]
    return next((count for count in counts if isinstance(count, Uncounted)), None) or sum(counts[1:], counts[0])


def _lie_in_rows(text: Text, source: SampleCounter, known: Conventions) -> bool:
    """Whether a packed text's sequences surely run along its rows. Columns would not outnumber the batch size."""
    rows, columns = text.shape
    if source.rows_per_sample > 1:
        return bool(rows == 1)
    return bool(rows == 1 or (columns > source.full if source.full else not known.sequence_first))


class BatchCounter:
    def __init__(self, device: Device, setup: Setup | None = None) -> None:
        self.count_samples: CountFunction | None = None
        self.count_tokens: CountFunction | None = None
        self.on_error: Callable[[Exception], None] | None = None
        self.why_uncounted: dict[str, str] = {}
        self.sizes = Sizes()
        # Off unless somebody needs them, since they cost kernels and time.
        self.counts_packed_pairs = False
        self.measures_inputs = False
        self._inputs: tuple[list[int], list[int]] = [], []
        self._device = device
        self._setup = setup
        self._conventions = Conventions()
        self._sources = [(SampleCounter(), self._conventions)]
        self._loaders: Sequence[Any] | None = None
        self._packed: list[Text] = []
        self._enabled = True

    def expect(self, loaders: Sequence[Any]) -> None:
        """With several loaders, a batch holds one batch of each."""
        self._loaders = loaders

    def count(self, batch: object) -> Counted:
        if not self._enabled:
            return _NO_COUNTS, False
        try:
            if self._setup or self._loaders:
                self._prepare()
            return self._count(batch, self._sources)
        except Exception as error:
            return self._give_up(error)

    def count_aside(self, batch: object, source: Source) -> Aside:
        """Leaves the totals as they are. The user's functions need not understand a validation's batch."""
        totals, self.sizes = self.sizes, Sizes()
        try:
            return Aside(self._count(batch, [source]) if self._enabled else (_NO_COUNTS, False), self.sizes)
        except Exception as error:
            return Aside(error.with_traceback(None), self.sizes)
        finally:
            self.sizes = totals

    def take(self, aside: Aside) -> Counted:
        if isinstance(aside.counted, Exception):
            return self._give_up(aside.counted)
        self.sizes.add(aside.sizes)
        return aside.counted

    def _give_up(self, error: Exception) -> Counted:
        was_enabled, self._enabled = self._enabled, False
        if was_enabled and self.on_error:
            self.on_error(error)
        return _NO_COUNTS, False

    def _count(self, batch: object, sources: Sequence[Source]) -> Counted:
        found = self._one(batch, *sources[0]) if len(sources) == 1 else self._combined(batch)
        samples = self.read("samples", self.count_samples(batch) if self.count_samples else found[0])
        tokens = self.read("tokens", self.count_tokens(batch) if self.count_tokens else found[1])
        padded = None if self.count_tokens else found[2]  # What the user leaves out need not be padding.
        self.sizes.batches += 1
        if isinstance(samples, int):
            self.sizes.samples += samples
        if self.measures_inputs:
            self._add_inputs()
        if self._packed:
            samples = self._with_pairs(samples)
        return (samples, tokens, padded), not (type(samples) in _ARRIVED and type(tokens) in _ARRIVED)

    def _prepare(self) -> None:
        loaders, self._loaders = self._loaders, None
        if self._setup:
            self._conventions, own_loaders = self._setup()
            loaders, self._setup = loaders or own_loaders or [None], None
        self._sources = [
            (SampleCounter(loader), self._conventions.with_collator(getattr(loader, "collate_fn", None)))
            for loader in loaders or ()
        ]

    def _combined(self, batch: object) -> _Found:
        batches = list(batch.values()) if isinstance(batch, Mapping) else batch
        if not isinstance(batches, list | tuple) or len(batches) != len(self._sources):
            return _NOT_ONE_EACH, _NOT_ONE_EACH, None
        each = [self._one(one, *source) for one, source in zip(batches, self._sources, strict=True) if one is not None]
        samples, texts = _total([counts[0] for counts in each]), [counts for counts in each if counts[2] is not None]
        if not texts:
            return samples, _NO_TEXT, None
        return samples, _total([counts[1] for counts in texts]), sum(counts[2] or 0 for counts in texts)

    def _one(self, batch: object, source: SampleCounter, known: Conventions) -> _Found:
        parts = parts_of(batch)
        if self.measures_inputs:
            self._inputs[0].extend(text.ids.numel() for text in parts.texts)
            self._inputs[1].extend(other_inputs(parts, known))
        if parts.texts and parts.whole:
            return self._of_texts(parts, source, known)
        graphs = None if parts.shapes else getattr(batch, "num_graphs", None)  # PyTorch Geometric's batches.
        samples = graphs if isinstance(graphs, int) else source.count(parts, known.sequence_first)
        return samples, _TOO_MANY if parts.texts else _NO_TEXT, None

    def _of_texts(self, parts: Parts, source: SampleCounter, known: Conventions) -> _Found:
        packed = [text for text in parts.texts if text.is_packed()]
        samples: Any = None
        if not packed or not _lie_in_rows(packed[0], source, known):
            samples = source.count(parts, known.sequence_first)
            if packed and source.rows_per_sample == 1 and isinstance(samples, int):
                # Each of those rows or columns may hold several samples.
                samples = _EITHER_WAY if FIRST in source.layouts and SECOND in source.layouts else None
        along = 0 if SECOND in source.layouts and FIRST not in source.layouts else -1
        reads_packing = samples is None
        tokens, padded = [], 0
        for text in parts.texts:
            if reads_packing and text in packed:
                rows = text.transposed() if along == 0 else text
                sequences, real = rows.packed_counts(known, rows.shape[0] == 1 < (source.full or 0))
                samples = sequences if samples is None else samples  # A query and its answer are one sample.
            else:
                real = 0 if self.count_tokens else text.tokens(known)
            tokens += [real] * text.passes
            shapes = [text.shape] * text.passes
            if (targets := text.targets(known)) is not None:
                tokens.append(0 if self.count_tokens else text.target_tokens(targets, known))
                shapes.append(targets.shape)
            for shape in shapes:
                padded += shape.numel()
                self.sizes.pairs += shape.numel() * shape[along]
        self.sizes.padded_tokens += padded
        # A kernel goes by the mask where rows have one.
        if packed and along and (apart := [text for text in packed if text.mask is None or text.shape[0] == 1]):
            self.sizes.packed_batches += 1
            self._packed += apart if self.counts_packed_pairs else ()
        return samples, _total(tokens), padded

    def _add_inputs(self) -> None:
        (texts, others), self._inputs, sizes = self._inputs, ([], []), self.sizes
        sizes.texts, sizes.others = summed(sizes.texts, texts), summed(sizes.others, others)

    def _with_pairs(self, samples: SupportsInt | None) -> SupportsInt | None:
        texts, self._packed = self._packed, []
        each = [text.packed_pairs() for text in texts]
        if samples is None or any(pairs is None for pairs in each):
            return samples
        pairs = self._read(_total(each))
        if pairs is None:
            return samples
        carrier = _WithPairs(samples, pairs, sum(text.ids.numel() for text in texts), self.sizes)
        return int(carrier) if isinstance(pairs, int) and isinstance(samples, int) else carrier

    def _read(self, count: SupportsInt) -> SupportsInt | None:
        return self._device.read_later(count) if isinstance(count, Tensor) and not count.is_cpu else int(count)

    def read(self, name: str, count: SupportsInt | Uncounted | None) -> SupportsInt | None:
        """An int, a tensor that will hold it once the next event is done, or None with the reason noted."""
        if type(count) is int:
            return count
        if count is None:
            self.why_uncounted.setdefault(name, f"count_{name} gave None for a batch")
            return None
        if not isinstance(count, Uncounted):
            if (read := self._read(count)) is not None:
                return read
            count = _ELSEWHERE
        if name not in self.why_uncounted:
            self.why_uncounted[name] = f"{count}; pass CofTimer(count_{name}=...)"
        return None
