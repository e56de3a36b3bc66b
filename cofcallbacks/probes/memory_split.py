"""How many bytes a model's parameters, gradients and optimizer state take on the training device."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch


def _bytes_on(kind: str, tensors: Iterable[torch.Tensor | None]) -> int:
    """Each storage once: tied weights and DDP's gradient views share theirs."""
    storages: dict[int, int] = {}
    for tensor in tensors:
        if tensor is None or torch.nn.parameter.is_lazy(tensor):
            continue
        local = tensor.to_local() if hasattr(tensor, "to_local") else tensor  # This rank's shard of a DTensor.
        if local.is_sparse:
            local = local._values()  # values() would refuse the uncoalesced gradients that embeddings give.
        # Other layouts and subclasses, such as quantised weights, have no single storage to ask.
        if local.device.type == kind and local.layout is torch.strided and not hasattr(local, "__tensor_flatten__"):
            storage = local.untyped_storage()
            storages[storage.data_ptr()] = storage.nbytes()
    return sum(storages.values())


def _tensors(state: Any) -> Iterator[torch.Tensor]:
    if isinstance(state, torch.Tensor):
        yield state
    elif isinstance(state, Mapping | list | tuple):
        for item in state.values() if isinstance(state, Mapping) else state:
            yield from _tensors(item)


@torch.no_grad()
def state_bytes(kind: str, model: torch.nn.Module, optimizers: Sequence[Any]) -> dict[str, int]:
    return {
        "parameters_bytes": _bytes_on(kind, model.parameters()),
        "optimizer_bytes": _bytes_on(kind, _tensors([getattr(optimizer, "state", None) for optimizer in optimizers])),
    }


@torch.no_grad()
def gradient_bytes(kind: str, model: torch.nn.Module) -> dict[str, int]:
    return {"gradients_bytes": _bytes_on(kind, (weights.grad for weights in model.parameters() if weights.is_leaf))}
