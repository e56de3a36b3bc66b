"""Counts the bytes that modules keep for backward, by reading autograd's graph.

A saved_tensors_hook would be simpler. But it would hide the user's own, switch off the check for tensors that were
changed in place, and make torch.func raise.
"""

import dataclasses
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from cofcallbacks.probes.modules import private

_DEPTH_MOST = 4


def _tensors_in(value: object, depth: int = 0) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
        return
    parts: Iterable[object] = ()
    if isinstance(value, dict):
        parts = value.values()
    elif isinstance(value, list | tuple):
        parts = value
    elif dataclasses.is_dataclass(value) or isinstance(value, torch.distributions.Distribution):
        parts = getattr(value, "__dict__", {}).values()
    for part in parts if depth < _DEPTH_MOST else ():
        yield from _tensors_in(part, depth + 1)


def _nodes_since(first: int, output: object) -> Iterator[Any]:
    # A view's own node saves nothing, and asking for it may make torch build it anew.
    waiting = [private.base_of(tensor).grad_fn for tensor in _tensors_in(output)]
    met = set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in met and private.node_number(node) >= first:
            met.add(node)
            yield node
            waiting += [earlier for earlier, _ in node.next_functions]


def _is_plain(value: object) -> bool:
    """Whether its storage says what it takes."""
    return (
        isinstance(value, Tensor)
        and value.layout == torch.strided
        and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__
    )


class SavedBytes:
    """A storage counts once a pass: for the first module that returns with it saved, and for those around that."""

    def __init__(self, model: Module) -> None:
        self.most_bytes: Counter[Hashable] = Counter()
        # Those that saved something whose size cannot be read.
        self.unknown: set[Hashable] = set()
        own = filter(_is_plain, (*model.parameters(), *model.buffers()))
        self._models_own = WeakSet(tensor.untyped_storage() for tensor in own)
        self._bytes: Counter[Hashable] = Counter()
        self._storages: WeakSet[torch.UntypedStorage] = WeakSet()
        self._numbers: set[int] = set()

    def add(self, owners: set[Hashable], first_node: int, output: object) -> None:
        for node in _nodes_since(first_node, output):
            if (number := private.node_number(node)) in self._numbers:
                continue
            self._numbers.add(number)
            for saved in private.saved_by(node):
                if (size_bytes := self._new_bytes(saved)) is None:
                    self.unknown |= owners
                else:
                    self._bytes.update(dict.fromkeys(owners, size_bytes))

    def end_pass(self) -> None:
        self.most_bytes |= self._bytes
        self._bytes.clear()
        self._storages.clear()
        self._numbers.clear()

    def _new_bytes(self, saved: Any) -> int | None:
        # FSDP's gathered weights are not among the model's parameters between its passes.
        if isinstance(saved, Tensor) and isinstance(private.base_of(saved), Parameter):
            return 0
        if not _is_plain(saved):
            return None
        try:
            storage = saved.untyped_storage()
        except RuntimeError:  # Inside torch.func's transforms.
            return None
        if storage in self._models_own or storage in self._storages:
            return 0
        self._storages.add(storage)
        # A batch may be a slice of the whole data set, which backward is not to blame for.
        is_a_slice = private.base_of(saved) is not saved and not saved.requires_grad
        return int(min(saved.nbytes, storage.nbytes()) if is_a_slice else storage.nbytes())
