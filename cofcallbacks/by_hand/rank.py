"""This process's rank, for tools that no trainer tells."""

import os
import sys

# Lightning's own launcher sets only the last.
_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID", "LOCAL_RANK")
_group_rank: int | None = None


def rank() -> int:
    global _group_rank
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        _group_rank = dist.get_rank()  # Kept: scripts save their files after they destroy the group.
    if _group_rank is not None:
        return _group_rank
    ranks = (int(value) for name in _VARIABLES if (value := os.environ.get(name, "")).isdecimal())
    # One Slurm task may start several ranks, so its 0 must not hide theirs.
    return next(filter(None, ranks), 0)
