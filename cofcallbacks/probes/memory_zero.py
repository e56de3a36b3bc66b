"""Where DeepSpeed keeps this rank's parameters, gradients and master weights, once it has flattened and split them.

None of these names is documented. tests/test_deepspeed.py fails when one moves.
"""

import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from cofcallbacks.errors import Unavailable


class _Names(NamedTuple):
    """The attributes of one of DeepSpeed's optimizers."""

    masters: str
    # Beside the parameters' own `grad`. Only the first is in every release.
    gradients: tuple[str, ...] = ()


_BY_CLASS = {
    "DeepSpeedZeroOptimizer": _Names("single_partition_of_fp32_groups", ("averaged_gradients", "all_grad_tensors")),
    "DeepSpeedZeroOptimizer_Stage3": _Names(
        "fp32_partitioned_groups_flat", ("grad_partitions_flat_buffer", "grad_partitions_flat_buffers")
    ),
    "BF16_Optimizer": _Names("fp32_groups_flat_partition", ("fp32_groups_gradients_flat",)),
    "FP16_Optimizer": _Names("fp32_groups_flat"),
    "FP16_UnfusedOptimizer": _Names("fp32_groups"),
}
_OFFLOADS = ("cpu_offload", "offload_optimizer")


def _class_names(instance: object) -> list[str]:
    return [base.__name__ for base in type(instance).__mro__ if base.__module__.startswith("deepspeed.")]


def zero_optimizers(model: nn.Module, optimizers: Sequence[object]) -> list[object]:
    """DeepSpeed's wrappers of torch's optimizers: those given, those inside accelerate's, and those of any engine."""
    if "deepspeed" not in sys.modules:
        return []
    holders = [*optimizers, *(part for part in model.modules() if "DeepSpeedEngine" in _class_names(part))]
    found = [*optimizers, *(getattr(holder, "optimizer", None) for holder in holders)]
    return list({id(each): each for each in found if "DeepSpeedOptimizer" in _class_names(each)}.values())


def _names(optimizer: object) -> _Names:
    if any(getattr(optimizer, flag, False) for flag in _OFFLOADS):
        raise Unavailable("DeepSpeed offloads it from the device")
    names = next((_BY_CLASS[name] for name in _class_names(optimizer) if name in _BY_CLASS), None)
    if names is None or not all(hasattr(optimizer, name) for name in (names.masters, *names.gradients[:1])):
        raise Unavailable(f"it is not known where this release of DeepSpeed's {type(optimizer).__name__} keeps it")
    return names


def parameters(model: nn.Module, optimizers: Sequence[object]) -> Iterator[Tensor | None]:
    """ZeRO 3 leaves a shard of each. It keeps the small ones whole as well, and gathers the others only to use them."""
    if any(getattr(optimizer, "offload_param", False) for optimizer in optimizers):
        raise Unavailable("DeepSpeed offloads them from the device")
    for weights in model.parameters():
        if (shard := getattr(weights, "ds_tensor", None)) is None or getattr(weights, "ds_persist", False):
            yield weights
        if shard is not None:
            yield from (shard, getattr(weights, "ds_secondary_tensor", None))


def gradients(optimizer: object) -> list[object]:
    """Between backward and the update, which frees them."""
    return [getattr(optimizer, name, None) for name in _names(optimizer).gradients]


def state(optimizer: object) -> list[object]:
    """With the master weights, as the ZeRO paper counts it."""
    return [getattr(optimizer, _names(optimizer).masters), getattr(optimizer, "state", None)]
