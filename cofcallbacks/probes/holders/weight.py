"""Estimates what a container's items take, from a sample of them. What several of them share counts once."""

import gc
import types
from collections.abc import Callable, Sequence
from typing import NamedTuple

from cofcallbacks.probes.holders import objects
from cofcallbacks.probes.holders.objects import is_a
from cofcallbacks.probes.holders.tensors import BUFFERS, buffer_of, graph_of

_SAMPLE_ITEMS = 256
_INNER_SAMPLE_ITEMS = 32
_OBJECTS_MOST = 5000
_DEPTH_MOST = 12
# A tensor's own structures, measured over many of one element.
_TENSOR_BYTES = 400
_SHARED = (type, types.ModuleType, types.CodeType, types.BuiltinFunctionType)


class Weight(NamedTuple):
    host_bytes: float = 0
    device_bytes: float = 0

    def plus(self, other: "Weight", times: float = 1) -> "Weight":
        return Weight(self.host_bytes + times * other.host_bytes, self.device_bytes + times * other.device_bytes)


class Scale:
    """`counted`: the ids and addresses of what is held elsewhere, and so weighs nothing here. It is added to."""

    def __init__(self, counted: set[int], device_kind: str | None, has_time: Callable[[], bool]) -> None:
        self._counted, self._device_kind, self._has_time = counted, device_kind, has_time
        self._objects_left = _OBJECTS_MOST
        self.saw_graph = False

    def newest(self, container: object, count: int, depth: int = 0) -> Weight:
        base, sample = objects.base_of(container), min(count, _INNER_SAMPLE_ITEMS if depth else _SAMPLE_ITEMS)
        weight = self._many(objects.items(container, base, sample, newest=True), count, depth)
        if base is dict:
            weight = weight.plus(self._many(objects.newest_keys(container, sample), count, depth))
        return weight.plus(Weight(8 * count))

    def on_its_side(self, size_bytes: float, device_kind: str, is_tensor: bool) -> Weight:
        return Weight(0, size_bytes) if is_tensor and device_kind == self._device_kind else Weight(size_bytes)

    def _many(self, sample: Sequence[object], count: int, depth: int) -> Weight:
        weights: list[Weight] = []
        for item in sample:
            if len(weights) > 1 and (self._objects_left <= 0 or not self._has_time()):
                break
            weights.append(self._one(item, depth + 1))
        # The first items have paid for whatever all share, so only the later ones stand for the rest.
        total, later = Weight(), weights[len(weights) // 2 :]
        for weight in weights:
            total = total.plus(weight)
        for weight in later:
            total = total.plus(weight, (count - len(weights)) / len(later))
        return total

    def _one(self, value: object, depth: int) -> Weight:
        self._objects_left -= 1
        if depth > _DEPTH_MOST or self._objects_left < -_OBJECTS_MOST or is_a(value, _SHARED):
            return Weight()
        base = objects.base_of(value)
        if base is None and is_a(value, BUFFERS):
            return self._buffer(value)
        if id(value) in self._counted:
            return Weight()
        self._counted.add(id(value))
        own = Weight(object.__sizeof__(value) + 16)
        if base is not None:
            return own.plus(self.newest(value, objects.length(value, base), depth))
        if is_a(value, types.FunctionType):  # Its globals are not its own.
            held = [each for _, each in objects.captured(value)]
        else:
            held = gc.get_referents(value)[:_SAMPLE_ITEMS]
        for each in held:
            own = own.plus(self._one(each, depth + 1))
        return own

    def _buffer(self, value: object) -> Weight:
        buffer, is_tensor = buffer_of(value), is_a(value, BUFFERS[0])
        self.saw_graph = self.saw_graph or graph_of(value) is not None
        size_bytes = 0 if buffer.address in self._counted else buffer.size_bytes
        self._counted.add(buffer.address)
        return self.on_its_side(size_bytes, buffer.device_kind, is_tensor).plus(Weight(_TENSOR_BYTES * is_tensor))
