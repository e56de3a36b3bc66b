"""One look at the process: the length of each container within reach, and what has grown since the look before.

It walks outwards from the user's own objects until its time is up, and enters only the first items of a container. So
millions of objects cost no more than thousands. What it returns is numbers and names.
"""

import heapq
import time
import types
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

import torch

from cofcallbacks.probes.holders import objects, roots
from cofcallbacks.probes.holders.names import Link, name_of
from cofcallbacks.probes.holders.objects import is_a
from cofcallbacks.probes.holders.reader import Reader
from cofcallbacks.probes.holders.roots import Root
from cofcallbacks.probes.holders.tensors import BUFFERS, Chain, buffer_of, chain_of, graph_of
from cofcallbacks.probes.holders.weight import Scale, Weight
from cofcallbacks.schema.holders import DatasetObjects

# Of this thread's CPU time, so that a busy machine sees as much as an idle one.
_WALK_S, _WEIGH_S = 0.06, 0.03
_ITEMS_ENTERED, _ITEMS_ENTERED_FIRST = 200, 16
_DATASET_ITEMS_LEAST = 1000
_ATOMS = frozenset(map(id, (int, float, bool, complex, type(None), types.BuiltinFunctionType, property)))
_SHORT_TEXT = 1000
_MODEL = 0


class Extent(NamedTuple):
    # A container's items, or a buffer's bytes.
    size: int
    chain: Chain | None = None

    def has_longer_graph_than(self, other: "Extent") -> bool:
        now, was = self.chain, other.chain
        if now is None or was is None:
            return False
        return now.oldest is None or (now.oldest == was.oldest and now.nodes > was.nodes)


_NOTHING = Extent(0)


class Grown(NamedTuple):
    root: int
    link: Link
    weight: Weight
    keeps_graphs: bool
    items: int | None = None
    items_most: int | None = None
    added: int = 1


class Look(NamedTuple):
    # By a hash of the holder's id and the label: a tensor that grows by `cat` is another object each time.
    extents: dict[int, Extent]
    grown: list[Grown]
    dataset: DatasetObjects | None


class _Place(NamedTuple):
    value: Any
    root: int
    link: Link
    # How many like it this one stands for, where only some items of a container were entered.
    times: float
    key: int = 0


def _extent(value: object, base: object) -> Extent:
    if base is not None:
        return Extent(objects.length(value, base))
    node = graph_of(value)
    return Extent(buffer_of(value).size_bytes, None if node is None else chain_of(node))


class _Walk:
    def __init__(self, before: dict[int, Extent], device_kind: str | None) -> None:
        self._before, self._device_kind = before, device_kind
        self._reader, self._order = Reader(), count()
        self._queue: list[tuple[int, int, _Place]] = []
        self._counted: set[int] = set()
        self._until_s = time.thread_time() + _WALK_S
        self._extents: dict[int, Extent] = {}
        self._grown: list[Grown] = []
        self._longer: list[tuple[_Place, int]] = []
        self._in_datasets: list[_Place] = []

    def look(self, starts: Iterable[Root]) -> Look:
        for root in {root.key: root for root in starts}.values():
            # The model comes first, so that what it holds is named after it, whoever else refers to that.
            distance = 0 if root.key == _MODEL else 2 if root.is_users else 5
            for name, value in root.variables():
                # A library's local tensor is on its way somewhere, and has a better name there.
                if root.is_users or not is_a(value, BUFFERS):
                    link = Link(None, root.name, name, root.is_users)
                    self._meet(root.key, _Place(value, root.key, link, 1), distance)
        while self._queue and self._has_time():
            distance, _, place = heapq.heappop(self._queue)
            self._enter(place, distance)
        self._queue.clear()
        self._until_s = time.thread_time() + _WEIGH_S
        self._grown += self._weighed()
        return Look(self._extents, self._grown, self._largest_in_a_dataset())

    def _has_time(self) -> bool:
        return time.thread_time() < self._until_s

    def _meet(self, holder: int, place: _Place, distance: int) -> None:
        value = place.value
        if id(type(value)) in _ATOMS or (type(value) is str and len(value) < _SHORT_TEXT):
            return
        base, key = objects.base_of(value), hash((holder, place.link.label))
        if base is None and is_a(value, BUFFERS):
            self._meet_buffer(key, place)
            return
        if base is not None:
            self._extents[key] = _extent(value, base)
        if id(value) not in self._counted:
            heapq.heappush(self._queue, (distance, next(self._order), place._replace(key=key)))

    def _meet_buffer(self, key: int, place: _Place) -> None:
        """At once, so that no tensor waits in the queue while its owner lets go of it."""
        if not self._has_time():
            return
        buffer, now, was = buffer_of(place.value), _extent(place.value, None), self._before.get(key)
        self._extents[key] = now
        if was and buffer.address not in self._counted and (now.size > was.size or now.has_longer_graph_than(was)):
            gained_bytes = place.times * max(0, now.size - was.size)
            weight = self._scale().on_its_side(gained_bytes, buffer.device_kind, is_a(place.value, torch.Tensor))
            self._grown.append(Grown(place.root, place.link, weight, now.has_longer_graph_than(was)))
        self._counted.add(buffer.address)

    def _enter(self, place: _Place, distance: int) -> None:
        value = place.value
        if id(value) in self._counted:
            return
        self._counted.add(id(value))
        if (base := objects.base_of(value)) is not None:
            self._enter_container(place, base, distance)
            if type(value) is base and not callable(value):
                return
        holder, attributes = self._reader.read(value)
        in_dataset = holder.is_dataset or place.link.is_dataset
        for name, held in attributes:
            if held is None:  # What is gathered often begins as None.
                self._extents[hash((id(value), name))] = _NOTHING
            elif id(type(held)) not in _ATOMS:
                link = Link(place.link, holder.name, name, holder.is_users, holder.is_metric, in_dataset)
                self._meet(id(value), _Place(held, place.root, link, place.times), distance + 2 - holder.is_users)

    def _enter_container(self, place: _Place, base: object, distance: int) -> None:
        length, was = self._extents[place.key].size, self._before.get(place.key)
        old = min(length, was.size) if was else length
        if length > old:
            self._longer.append((place, length - old))
        if place.link.is_dataset and length >= _DATASET_ITEMS_LEAST:
            self._in_datasets.append(place)
        # The new items are left out, to be weighed later.
        entered = objects.items(place.value, base, 0 if callable(place.value) else min(old, _ITEMS_ENTERED))
        for at, item in enumerate(entered):
            if id(type(item)) not in _ATOMS:
                link = Link(place.link, None, at, is_dataset=place.link.is_dataset)
                inner = _Place(item, place.root, link, place.times * old / len(entered))
                self._meet(id(place.value), inner, distance + (1 if at < _ITEMS_ENTERED_FIRST else 6))

    def _scale(self) -> Scale:
        return Scale(self._counted, self._device_kind, self._has_time)

    def _weighed(self) -> Iterator[Grown]:
        for place, added in self._longer[:_ITEMS_ENTERED]:
            if time.thread_time() > self._until_s + _WEIGH_S:
                return
            scale, base = self._scale(), objects.base_of(place.value)
            weight = Weight().plus(scale.newest(place.value, added), place.times)
            lengths = objects.length(place.value, base), objects.length_most(place.value, base)
            yield Grown(place.root, place.link, weight, scale.saw_graph, *lengths, added)

    def _largest_in_a_dataset(self) -> DatasetObjects | None:
        found = []
        for place in self._in_datasets[:_ITEMS_ENTERED_FIRST]:
            length = objects.length(place.value, objects.base_of(place.value))
            weight = Scale(set(), None, self._has_time).newest(place.value, length)
            found.append(DatasetObjects(name_of(place.link).owner, length, int(weight.host_bytes * place.times)))
        return max(found, key=lambda each: each.size_bytes, default=None)


def starts_of(model: object, frames: Sequence[types.FrameType]) -> Iterator[Root]:
    yield Root(_MODEL, "trainer", False, {"model": model})
    yield from roots.running(frames)
    yield from roots.imported()


def look(starts: Iterable[Root], before: Look | None, device_kind: str | None) -> Look:
    """`device_kind`: torch's name for the device whose memory is not the host's."""
    return _Walk(before.extents if before else {}, device_kind).look(starts)


def extent_now(starts: Iterable[Root], grown: Grown) -> Extent | None:
    """Finds it again by its way from the root, since a reference to it would keep it alive."""
    root = next((root for root in starts if root.key == grown.root), None)
    reader, (first, *links) = Reader(), grown.link.from_the_root()
    value = dict(root.variables()).get(str(first.label)) if root else None
    for link in links:
        if isinstance(link.label, str):
            value = dict(reader.read(value)[1]).get(link.label)
        else:
            base = objects.base_of(value)
            value = next(iter(objects.items(value, base, link.label + 1)[link.label :]), None) if base else None
    base = objects.base_of(value)
    return _extent(value, base) if base is not None or is_a(value, BUFFERS) else None
