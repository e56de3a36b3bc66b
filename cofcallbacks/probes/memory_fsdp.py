"""Where FSDP2 keeps this rank's shard of a parameter that is gathered.

None of these names is documented. tests/test_memory.py fails when one moves.
"""

from typing import Any

from torch import Tensor, nn

from cofcallbacks.errors import Unavailable


def _groups(state: Any) -> list[Any]:
    """Older releases have one at most."""
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group]


def shards(model: nn.Module) -> dict[int, Tensor]:
    """By the id of what stands in the shard's place. The root stays gathered after a forward pass with no backward."""
    sharded: list[Any] = [part for part in model.modules() if hasattr(type(part), "_get_fsdp_state")]
    try:
        return {
            id(getattr(each._module_info.module, each._module_info.param_name)): each.sharded_param
            for part in sharded
            for group in _groups(part._get_fsdp_state())
            for each in group.fsdp_params
        }
    except AttributeError:
        raise Unavailable("it is not known where this release of FSDP keeps the shards") from None
