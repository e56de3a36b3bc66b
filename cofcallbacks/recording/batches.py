"""Counts the samples and tokens in a batch without waiting for the device."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from cofcallbacks.devices.base import Device
from cofcallbacks.recording.entry import Counts

CountFunction = Callable[[Any], Any]

_NO_COUNTS: Counts = (None, None, None)
_DEPTH_MOST = 3


def _text_counts(batch: Mapping[str, Any], pad_token_id: int | None) -> Counts | None:
    ids, mask = batch.get("input_ids"), batch.get("attention_mask")
    if not isinstance(ids, Tensor) or ids.dim() < 2:
        return None
    if isinstance(mask, Tensor) and mask.shape == ids.shape:
        return ids.size(0), mask.count_nonzero(), ids.numel()
    samples: Any = ids.size(0)
    positions = batch.get("position_ids")
    if samples == 1 and isinstance(positions, Tensor) and positions.shape == ids.shape:
        samples = (positions == 0).count_nonzero()  # Padding-free: one row holds all the sequences.
    if pad_token_id is not None:
        return samples, (ids != pad_token_id).count_nonzero(), ids.numel()
    return samples, (ids.numel() if mask is None else None), ids.numel()


def _total(counts: Sequence[Any]) -> Any:
    return None if not counts or any(count is None for count in counts) else sum(counts[1:], counts[0])


class _Source:
    """A loader, as a check on a length: a list of images shares its channels, and a padded sequence may lead."""

    def __init__(self, loader: Any = None) -> None:
        size = getattr(loader, "batch_size", None)
        self._full = size if isinstance(size, int) else None
        self._last, self._was_full = None, False
        with contextlib.suppress(AttributeError, TypeError, NotImplementedError):  # No sampler, or one of no length.
            self._last = len(loader.sampler) % size if isinstance(size, int) and size else None

    def could_give(self, samples: int) -> bool:
        if self._full is None or samples == self._full:
            self._was_full = True
            return True
        return samples < self._full and (self._was_full or samples == self._last)


def _counts(batch: Any, source: _Source, pad_token_id: int | None) -> Counts:
    """The samples are the length that all parts share. Where they disagree, any choice would be a guess."""
    sizes: set[int | None] = set()
    texts, level, depth = [], [batch], 0
    while level and depth <= _DEPTH_MOST:
        items, level, depth = level, [], depth + 1
        for item in items:
            if isinstance(item, (list, tuple)):
                level += item
            elif isinstance(item, Tensor):
                if shape := item.shape:
                    sizes.add(shape[0])
            elif isinstance(item, (dict, Mapping)):
                if "input_ids" in item and (text := _text_counts(item, pad_token_id)):
                    texts.append(text)
                else:
                    level += item.values()
    if not texts:
        samples = sizes.pop() if len(sizes) == 1 else getattr(batch, "num_graphs", None)
        return (samples if isinstance(samples, int) and source.could_give(samples) else None), None, None
    if len(texts) == 1 and not sizes:
        return texts[0]
    lengths, tokens, padded = zip(*texts, strict=True)
    sizes.update(length if isinstance(length, int) else None for length in lengths)
    return (sizes.pop() if len(sizes) == 1 else None), _total(tokens), _total(padded)


class BatchCounter:
    def __init__(self, device: Device, pad_token_id: int | None) -> None:
        self.count_samples: CountFunction | None = None
        self.count_tokens: CountFunction | None = None
        self.on_error: Callable[[Exception], None] | None = None
        self._device = device
        self._pad_token_id = pad_token_id
        self._sources = [_Source()]
        self._enabled = True

    def expect(self, loaders: Sequence[Any]) -> None:
        """With several loaders, a batch holds one batch of each."""
        self._sources = [_Source(loader) for loader in loaders]

    def count(self, batch: Any) -> tuple[Counts, bool]:
        """The counts, and whether any of them is still on its way from the device."""
        if not self._enabled:
            return _NO_COUNTS, False
        try:
            sources = self._sources
            counts = _counts(batch, sources[0], self._pad_token_id) if len(sources) == 1 else self._combined(batch)
            if counts[2] is None and not self.count_samples and not self.count_tokens:
                return counts, False
            return self._completed(batch, *counts)
        except Exception as error:
            self._enabled = False
            if self.on_error:
                self.on_error(error)
            return _NO_COUNTS, False

    def _combined(self, batch: Any) -> Counts:
        parts = list(batch.values()) if isinstance(batch, Mapping) else batch
        if not isinstance(parts, list | tuple) or len(parts) != len(self._sources):
            return _NO_COUNTS
        given = (pair for pair in zip(parts, self._sources, strict=True) if pair[0] is not None)
        each = [_counts(part, source, self._pad_token_id) for part, source in given]
        texts = [counts for counts in each if counts[2] is not None]
        return _total([c[0] for c in each]), _total([c[1] for c in texts]), _total([c[2] for c in texts])

    def _completed(self, batch: Any, samples: Any, tokens: Any, padded: Any) -> tuple[Counts, bool]:
        if self.count_samples:
            samples = self.count_samples(batch)
        if self.count_tokens:
            tokens, padded = self.count_tokens(batch), None
        samples, tokens = self._fetch(samples), self._fetch(tokens)
        return (samples, tokens, padded), isinstance(samples, Tensor) or isinstance(tokens, Tensor)

    def _fetch(self, count: Any) -> Any:
        if isinstance(count, Tensor) and not count.is_cpu:
            return self._device.read_later(count)
        return None if count is None else int(count)
