"""The private parts of torch that measuring by module needs. tests/test_modules.py fails when one moves."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

# Module.__call__ runs this method, which runs the module's hooks and its forward.
CALL = "_call_impl"
# Fabric, FSDP and torch's checkpoint wrapper keep what they wrap under these names.
WRAPPED = ("_forward_module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")

_saved_names: dict[type, list[str]] = {}


def is_traced() -> bool:
    """torch.jit.trace would take our labels into its graph."""
    return bool(torch._C._get_tracing_state())


def shows_saved_tensors() -> bool:
    """An older torch can only unpack them, which would run the user's hooks and a checkpoint's second pass."""
    return hasattr(torch._C._autograd.SavedTensor, "unpack_hook")


def next_node_number() -> int:
    """Each thread numbers the nodes of its graphs in the order in which it makes them."""
    return int(torch._C._autograd._get_sequence_nr())


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def saved_by(node: Any) -> Iterator[object]:
    """What the node holds for backward: tensors, or whatever a pack hook made of them."""
    if (names := _saved_names.get(type(node))) is None:
        names = _saved_names[type(node)] = [name for name in dir(node) if name.startswith("_raw_saved_")]
    for name in names:
        try:
            slots = getattr(node, name)
        except RuntimeError:  # A backward pass within the module has freed them.
            continue
        for slot in filter(None, slots if isinstance(slots, tuple) else [slots]):
            # A checkpoint leaves a placeholder, and keeps nothing. A selective one keeps some in a dispatch mode.
            is_a_placeholder = getattr(slot.unpack_hook, "__module__", None) == "torch.utils.checkpoint"
            if slot.data is not None and (not is_a_placeholder or torch._C._len_torch_dispatch_stack()):
                yield slot.data
