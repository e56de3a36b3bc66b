"""Finds the tensors in a batch, without reading any."""

from collections.abc import Mapping
from itertools import islice

from torch import Tensor

_ITEMS_MOST = 6


def tensors_in(value: object, depth: int = 3) -> list[Tensor]:
    """The first few."""
    if isinstance(value, Tensor):
        return [value]
    if not depth or not isinstance(value, list | tuple | Mapping):
        return []
    items = islice(value.values() if isinstance(value, Mapping) else value, _ITEMS_MOST)
    return [tensor for item in items for tensor in tensors_in(item, depth - 1)][:_ITEMS_MOST]


def elements(tensors: list[Tensor]) -> int:
    """Of the largest. A copy to the device and a view leave that as it is."""
    return max([tensor.numel() for tensor in tensors], default=0)
