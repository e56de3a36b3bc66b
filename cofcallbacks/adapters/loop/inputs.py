"""Tells which batch a model was called with, by its tensors. None of them is kept alive, and none is read."""

import weakref

from torch import Tensor

from cofcallbacks.counting.tensors import elements, tensors_in


class Marks:
    """Of a batch."""

    __slots__ = ("_refs", "elements")

    def __init__(self, batch: object) -> None:
        tensors = tensors_in(batch)
        self._refs = [weakref.ref(tensor) for tensor in tensors]
        self.elements = elements(tensors)

    def is_among(self, inputs: list[Tensor]) -> bool:
        return any(ref() is tensor for ref in self._refs for tensor in inputs)

    def is_like(self, inputs: list[Tensor]) -> bool:
        return any(tensor.numel() == self.elements for tensor in inputs)
