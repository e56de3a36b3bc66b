"""This process's rank, for tools that no trainer tells."""

import os
import sys

# Lightning's own launcher sets only the last.
_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID", "LOCAL_RANK")


class Rank:
    _in_group: int | None = None

    def __call__(self) -> int:
        dist = sys.modules.get("torch.distributed")
        if dist and dist.is_available() and dist.is_initialized():
            self._in_group = dist.get_rank()  # Kept: scripts save their files after they destroy the group.
        if self._in_group is not None:
            return self._in_group
        ranks = (int(value) for name in _VARIABLES if (value := os.environ.get(name, "")).isdecimal())
        # One Slurm task may start several ranks, so its 0 must not hide theirs.
        return next(filter(None, ranks), 0)
