"""Names a process so that another, on the same machine, can see whether it is still there."""

import contextlib
import functools
import os
import platform
from pathlib import Path
from typing import Literal

from cofcallbacks.devices.kernel_files import read
from cofcallbacks.schema.live import Process

State = Literal["there", "stopped", "gone"]

# Among the fields of /proc/PID/stat that follow the name.
_STATE, _START_TICKS = 0, 19


def _machine() -> str | None:
    """Containers share the kernel's boot, and have pids of their own."""
    with contextlib.suppress(OSError):
        return f"{read('/proc/sys/kernel/random/boot_id')[:8]}-{Path('/proc/self/ns/pid').stat().st_ino}"
    return None


def _fields(pid: int) -> list[str]:
    return read(f"/proc/{pid}/stat").rpartition(")")[2].split()


def this_process() -> Process:
    return _named(os.getpid())


@functools.cache
def _named(pid: int) -> Process:
    fields = _fields(pid)
    return Process(platform.node(), pid, _machine(), int(fields[_START_TICKS]) if fields else None)


def is_stopped(pid: int) -> bool:
    return _fields(pid)[:1] in (["T"], ["t"])


def state_of(process: Process) -> State | None:
    """None where it cannot be seen from here."""
    if process.machine is None or (process.host, process.machine) != (platform.node(), _machine()) or process.pid < 1:
        return None
    if not (fields := _fields(process.pid)):
        # A login node may hide other users' processes, pid 1 among them.
        return "gone" if _fields(1) else None
    if int(fields[_START_TICKS]) != process.start_ticks or fields[_STATE] in "ZX":
        return "gone"
    return "stopped" if is_stopped(process.pid) else "there"
