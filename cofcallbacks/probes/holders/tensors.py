"""The memory behind a tensor or an array, and the autograd graph behind a tensor. Nothing here waits for a device."""

import mmap
from typing import Any, NamedTuple

import numpy as np
import torch

from cofcallbacks.probes.holders.objects import is_a, of_array

BUFFERS = (torch.Tensor, np.ndarray, bytes, bytearray, str)
_CHAIN_NODES_MOST = 20_000
# What the nodes that add to a parameter's gradient have for a number.
_NO_NUMBER = 2**64 - 1


class Buffer(NamedTuple):
    # The same for all that share the memory.
    address: int
    size_bytes: int
    device_kind: str = "cpu"


class Chain(NamedTuple):
    """The way from a tensor back to the oldest node of its graph."""

    nodes: int
    # None where it is too far away.
    oldest: int | None


def _without_overrides() -> Any:
    """Private. Otherwise a subclass's or a mode's `__torch_function__` would run."""
    return torch._C.DisableTorchFunction()


def buffer_of(value: Any) -> Buffer:
    while is_a(value, np.ndarray) and (base := of_array(value, "base")) is not None:
        if is_a(base, mmap.mmap):
            return Buffer(id(base), 0)
        if not is_a(base, BUFFERS):
            break
        value = base
    if is_a(value, np.ndarray):
        return Buffer(id(value), of_array(value, "nbytes"))
    if not is_a(value, torch.Tensor):
        return Buffer(id(value), next(kind for kind in (str, bytes, bytearray) if is_a(value, kind)).__sizeof__(value))
    try:
        with _without_overrides():
            storage = torch.Tensor.untyped_storage(value)
            address = storage.data_ptr()
            return Buffer(address, storage.nbytes() if address else 0, storage.device.type)
    except RuntimeError:  # Sparse tensors and wrappers, such as DTensor, have no storage of their own.
        return Buffer(0, 0)


def graph_of(value: object) -> Any:
    if not is_a(value, torch.Tensor):
        return None
    try:
        with _without_overrides():
            return torch.Tensor.grad_fn.__get__(value)  # type: ignore[union-attr]
    except RuntimeError:  # A view that autograd can no longer follow.
        return None


def chain_of(node: Any) -> Chain:
    """After `total += loss` the oldest node stays the same from step to step, and the way to it gets longer."""
    for nodes in range(1, _CHAIN_NODES_MOST):
        inputs = [each for each, _ in node.next_functions if each is not None and _number(each) != _NO_NUMBER]
        if not inputs:
            return Chain(nodes, _number(node))
        node = min(inputs, key=_number)
    return Chain(_CHAIN_NODES_MOST, None)


def _number(node: Any) -> int:
    """Private. Autograd numbers its nodes as it makes them."""
    return int(node._sequence_nr())
