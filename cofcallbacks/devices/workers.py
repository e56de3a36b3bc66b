"""Finds the worker processes of this process's DataLoaders, from any thread."""

import contextlib
import multiprocessing.process
from pathlib import Path
from typing import Any

# As torch names them to the kernel. That tells them from a pool's processes, a manager, or other ranks.
_NAME = "pt_data_worker"


def loader_workers() -> list[int]:
    """Their pids, the oldest first. A spawned one is among them once it has imported the script."""
    process: Any = multiprocessing.process
    pids = []
    # Private. `active_children` would reap a worker that has died, and torch could no longer say what killed it.
    for child in tuple(process._children):
        with contextlib.suppress(OSError, ValueError):  # It has ended, or the script has closed it.
            if Path(f"/proc/{child.pid}/comm").read_text().strip() == _NAME:
                pids.append(child.pid)
    return sorted(pids)
