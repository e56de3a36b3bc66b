"""Tells which batch a model was called with, by its tensors. None of them is kept alive, and none is read."""

import weakref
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


class Marks:
    """Of a batch."""

    __slots__ = ("_refs", "elements")

    def __init__(self, batch: object) -> None:
        tensors = tensors_in(batch)
        self._refs = [weakref.ref(tensor) for tensor in tensors]
        # Of its largest tensor. A copy to the device and a view leave that as it is.
        self.elements = max((tensor.numel() for tensor in tensors), default=0)

    def is_among(self, inputs: list[Tensor]) -> bool:
        return any(ref() is tensor for ref in self._refs for tensor in inputs)

    def is_like(self, inputs: list[Tensor]) -> bool:
        return any(tensor.numel() == self.elements for tensor in inputs)
