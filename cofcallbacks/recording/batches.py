"""Counts the samples and tokens in a batch without waiting for the device."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from cofcallbacks.devices.base import Device
from cofcallbacks.recording.entry import Counts

CountFunction = Callable[[Any], Any]

_NO_COUNTS: Counts = (None, None, None)
_DEPTH_MOST = 3
# Asking an abstract class is slow, and most mappings are dicts.
_MAPPINGS = (dict, Mapping)
_CONTAINERS = (list, tuple, *_MAPPINGS)


def _samples(batch: Any) -> int | None:
    """The length that all the batch's tensors share. Where they disagree, any choice would be a guess."""
    sizes = set()
    waiting = [(batch, 0)]
    for item, depth in waiting:
        if isinstance(item, Tensor):
            if shape := item.shape:
                sizes.add(shape[0])
        elif depth < _DEPTH_MOST and isinstance(item, _CONTAINERS):
            for inner in item if isinstance(item, (list, tuple)) else item.values():
                waiting.append((inner, depth + 1))
    if len(sizes) == 1:
        return sizes.pop()
    graphs = getattr(batch, "num_graphs", None)
    return graphs if isinstance(graphs, int) else None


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


class BatchCounter:
    def __init__(self, device: Device, pad_token_id: int | None) -> None:
        self.count_samples: CountFunction | None = None
        self.count_tokens: CountFunction | None = None
        self.on_error: Callable[[Exception], None] | None = None
        self._device = device
        self._pad_token_id = pad_token_id
        self._enabled = True

    def count(self, batch: Any) -> tuple[Counts, bool]:
        """The counts, and whether any of them is still on its way from the device."""
        if not self._enabled:
            return _NO_COUNTS, False
        try:
            return self._count(batch)
        except Exception as error:
            self._enabled = False
            if self.on_error:
                self.on_error(error)
            return _NO_COUNTS, False

    def _count(self, batch: Any) -> tuple[Counts, bool]:
        text = batch[0] if isinstance(batch, (list, tuple)) and batch else batch
        is_text = type(text) is not Tensor and isinstance(text, _MAPPINGS) and "input_ids" in text
        counts = _text_counts(text, self._pad_token_id) if is_text else None
        if counts is None:
            counts = (_samples(batch), None, None)
            if not self.count_samples and not self.count_tokens:
                return counts, False
        samples, tokens, padded = counts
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
