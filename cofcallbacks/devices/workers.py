"""Finds the worker processes of this process's DataLoaders, from any thread."""

import contextlib
import multiprocessing.process
import re
import sys
from typing import Any

from cofcallbacks.devices.kernel_files import read
from cofcallbacks.schema import KIB

# As torch names them to the kernel. That tells them from a pool's processes, a manager, or other ranks.
_NAME = "pt_data_worker"


def started_processes() -> list[int]:
    """The pids of the daemons that `multiprocessing` has started, as a loader's workers are."""
    process: Any = multiprocessing.process
    pids = []
    # Private. `active_children` would reap a worker that has died, and torch could no longer say what killed it.
    for child in tuple(process._children):
        with contextlib.suppress(ValueError):  # The script has closed it.
            pids.append(child.daemon and child.pid)
    return sorted(filter(None, pids))


def loader_workers() -> list[int]:
    """Their pids, the oldest first. A spawned one is among them once it has imported the script."""
    return [pid for pid in started_processes() if read(f"/proc/{pid}/comm").strip() == _NAME]


def why_workers_are_unknown() -> str | None:
    # Private. It came with the name.
    if not hasattr(sys.modules.get("torch.multiprocessing"), "_set_thread_name"):
        return "this torch does not name its loader's workers; 2.5 and later do"
    return None


def private_bytes(pid: int) -> int | None:
    """What it shares with no other process. The kernel walks all its page tables for this."""
    sizes_kib = re.findall(r"^Private_\w+: +(\d+)", read(f"/proc/{pid}/smaps_rollup"), re.MULTILINE)
    return sum(map(int, sizes_kib)) * KIB if sizes_kib else None
