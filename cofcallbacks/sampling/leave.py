"""Under Yama's default only a process's ancestors may read it, and whom it names."""

import contextlib
import ctypes
import os
from pathlib import Path

_SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")
_PR_SET_PTRACER = 0x59616D61

# The pid that is named, once for each recording under way.
_readers: list[int] = []


def _name(pid: int) -> None:
    """That process and its descendants may read this one. 0 is nobody."""
    ctypes.CDLL(None).prctl(_PR_SET_PTRACER, *map(ctypes.c_ulong, (pid, 0, 0, 0)))


def give(reader: int) -> bool:
    """To that process and its descendants. Whether it was needed, and so is to be taken back."""
    with contextlib.suppress(OSError):  # There is no Yama.
        if _SCOPE.read_text().strip() == "1":
            _readers.append(reader)
            _name(reader)
            return True
    return False


def take_back() -> None:
    _readers.pop()
    _name(_readers[-1] if _readers else 0)


# A loader's forked worker does not inherit it.
os.register_at_fork(after_in_child=lambda: _name(_readers[-1]) if _readers else None)
