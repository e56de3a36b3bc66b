"""The host's memory: the heap from glibc, the resident size and its peak from the kernel."""

import ctypes
import functools
import re
import resource
import sys
from collections.abc import Callable
from pathlib import Path

import psutil

from cofcallbacks.devices.kernel_files import read
from cofcallbacks.devices.memory import Memory, MemoryReading
from cofcallbacks.errors import Unavailable
from cofcallbacks.schema import KIB, MIB

_STATUS = Path("/proc/self/status")
_CGROUPS = Path("/sys/fs/cgroup")
_TIGHT_BYTES, _M_ARENA_MAX = 2048 * MIB, -8


class _HeapInfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    )


@functools.cache
def _heap_reader() -> Callable[[], int] | None:
    """None where glibc is older than 2.33, or another allocator such as jemalloc holds the tensors."""
    import torch

    # PyDLL keeps the GIL: giving it up for a microsecond's call can cost a whole switch interval to get back.
    mallinfo2 = getattr(ctypes.PyDLL(None), "mallinfo2", None)
    if mallinfo2 is None:
        return None
    mallinfo2.restype = _HeapInfo

    def in_use_bytes() -> int:
        info = mallinfo2()
        return int(info.uordblks + info.hblkhd)

    before_bytes = in_use_bytes()
    # Never touched, so it adds nothing to the resident size.
    trial = torch.empty(16 * MIB, dtype=torch.uint8, device="cpu")
    return in_use_bytes if in_use_bytes() - before_bytes > trial.numel() // 2 else None


def _tightest_limit() -> tuple[int, Path | None]:
    """With the control group that sets it."""
    limits: list[tuple[int, Path | None]] = [(psutil.virtual_memory().total, None)]
    groups = Path("/proc/self/cgroup")
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, group = line.split(":", 2)
        root, name = (_CGROUPS / "memory", "memory.limit_in_bytes") if controllers else (_CGROUPS, "memory.max")
        own = Path(group.lstrip("/"))
        # Of equal limits, the outer group's is reached first: it holds more processes.
        for folder in (root / each for each in reversed((own, *own.parents))):
            if (text := read(folder / name).strip()).isdigit():
                limits.append((int(text), folder))
    return min(limits, key=lambda limit: limit[0])


def host_limit_bytes() -> int:
    """The machine's memory, or less where a container or Slurm sets a limit."""
    return _tightest_limit()[0]


def host_use_bytes() -> int:
    """What all processes hold of that limit, without the caches that the kernel would give up."""
    if (group := _tightest_limit()[1]) is None:
        memory = psutil.virtual_memory()
        return int(memory.total - memory.available)
    stat = dict(line.split() for line in read(group / "memory.stat").splitlines())
    names = ("total_rss", "total_shmem") if "total_rss" in stat else ("anon", "shmem")
    return sum(int(stat.get(name, 0)) for name in names)


def spare_address_space() -> None:
    """glibc reserves 64 MiB for each thread's own heap. Under a tight `ulimit -v`, our threads' would end the run."""
    limit_bytes = resource.getrlimit(resource.RLIMIT_AS)[0]
    if limit_bytes != resource.RLIM_INFINITY and limit_bytes - psutil.Process().memory_info().vms < _TIGHT_BYTES:
        mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
        if mallopt:
            mallopt(_M_ARENA_MAX, 1)


def peak_resident_bytes() -> int:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Not ru_maxrss, which on Linux starts at the peak of the process that launched this one.
    return int(re.findall(r"VmHWM:\s*(\d+)", _STATUS.read_text())[0]) * KIB


class HostMemory(Memory):
    def __init__(self) -> None:
        self._heap_bytes = _heap_reader()
        self._process = psutil.Process()
        self.source = "mallinfo2" if self._heap_bytes else "rss"

    def read(self) -> MemoryReading:
        rss_bytes = self._process.memory_info().rss
        return MemoryReading(self._heap_bytes() if self._heap_bytes else rss_bytes, rss_bytes, rss_bytes)

    def peak_bytes(self) -> int:
        return peak_resident_bytes()

    def reset_peak(self) -> None:
        _STATUS.with_name("clear_refs").write_text("5")

    def limit_bytes(self) -> int:
        return host_limit_bytes()

    def start_history(self) -> None:
        raise Unavailable("torch keeps an allocation history on CUDA only")
