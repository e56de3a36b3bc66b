"""Under Yama's default only a process's ancestors may read it, and whom it names."""

import contextlib
import ctypes
import functools
import os
from pathlib import Path

from cofcallbacks.sampling.spawner import Spawner

_SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")
_PR_SET_PTRACER = 0x59616D61

# Whom this process names, once for each recording under way.
_readers: list[Spawner] = []


def _name(pid: int) -> None:
    """That process and its descendants may read this one. 0 is nobody."""
    ctypes.CDLL(None).prctl(_PR_SET_PTRACER, *map(ctypes.c_ulong, (pid, 0, 0, 0)))


@functools.cache
def _is_needed() -> bool:
    with contextlib.suppress(OSError):  # There is no Yama.
        return _SCOPE.read_text().strip() == "1"
    return False


def give(spawner: Spawner) -> bool:
    """To it and what it starts. Whether that was needed, and so is to be taken back."""
    if _is_needed():
        _readers.append(spawner)
        _name(spawner.pid)
    return _is_needed()


def take_back() -> None:
    _readers.pop()
    _name(_readers[-1].pid if _readers else 0)


def reader() -> Spawner | None:
    """Where there is one, no other may read this process's workers."""
    return _readers[-1] if _readers else None


def give_after_fork() -> None:
    """A loader's worker inherits no leave. Its parent may read it anyway, and now so may the parent's py-spy."""
    if _is_needed():
        _name(_readers[-1].pid if _readers else os.getppid())
