"""How many bytes a model's parameters, gradients and optimizer state take on the training device."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain

import torch

from cofcallbacks.errors import Unavailable
from cofcallbacks.probes import memory_fsdp, memory_zero

# The bytes of each part, or why they are not known.
Split = Mapping[str, int | str]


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


def _tensors(state: object) -> Iterator[torch.Tensor]:
    if isinstance(state, torch.Tensor):
        yield state
    elif isinstance(state, Mapping | list | tuple):
        for item in state.values() if isinstance(state, Mapping) else state:
            yield from _tensors(item)


def _or_why_not(measure: Callable[[], int]) -> int | str:
    try:
        return measure()
    except Unavailable as reason:
        return str(reason)


@torch.no_grad()
def state_bytes(kind: str, model: torch.nn.Module, optimizers: Sequence[object]) -> Split:
    zero = memory_zero.zero_optimizers(model, optimizers)

    def parameters_bytes() -> int:
        shards = memory_fsdp.shards(model)
        return _bytes_on(kind, (shards.get(id(weights), weights) for weights in memory_zero.parameters(model, zero)))

    def optimizer_bytes() -> int:
        states = [*map(memory_zero.state, zero), *(getattr(optimizer, "state", None) for optimizer in optimizers)]
        if not zero:
            return _bytes_on(kind, _tensors(states))
        weights = list(memory_zero.parameters(model, ()))  # In fp32 they may be their own master weights.
        return _bytes_on(kind, [*weights, *_tensors(states)]) - _bytes_on(kind, weights)

    return {
        "parameters_bytes": _or_why_not(parameters_bytes),
        "optimizer_bytes": _or_why_not(optimizer_bytes),
    }


@torch.no_grad()
def gradient_bytes(kind: str, model: torch.nn.Module, optimizers: Sequence[object] = ()) -> Split:
    zero = memory_zero.zero_optimizers(model, optimizers)

    def measure() -> int:
        own = (weights.grad for weights in model.parameters() if weights.is_leaf)
        size_bytes = _bytes_on(kind, chain(own, _tensors([*map(memory_zero.gradients, zero)])))
        if zero and not size_bytes:
            raise Unavailable("DeepSpeed held no gradients when they were looked for")
        return size_bytes

    return {"gradients_bytes": _or_why_not(measure)}
