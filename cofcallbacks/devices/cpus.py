"""Who has had this process's CPUs, from the kernel's counters."""

import contextlib
import os
import time
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from cofcallbacks.devices.cgroup import Quota, Usage
from cofcallbacks.devices.kernel_files import read
from cofcallbacks.devices.workers import started_processes

# The kernel counts a CPU's time in ticks of 10 ms, which say little of a shorter window than this.
_WINDOW_LEAST_S = 0.1


class CpuReading(NamedTuple):
    """Totals."""

    time_s: float
    cpus: frozenset[int]
    own_s: float
    waited_s: float | None = None
    idle_ticks: int = 0
    all_ticks: int = 0
    usage: Usage | None = None


def family(thread_id: int) -> set[int]:
    """This process, what that thread or `multiprocessing` started, and what those started in turn."""
    pids = {os.getpid()}
    new = {*started_processes(), *map(int, read(f"/proc/self/task/{thread_id}/children").split())}
    while new := new - pids:
        pids |= new
        new = {int(child) for pid in new for child in read(f"/proc/{pid}/task/{pid}/children").split()}
    return pids


def _used_s(pid: int) -> float:
    """With that of its children that have ended."""
    after_name = read(f"/proc/{pid}/stat").rpartition(")")[2].split()
    return sum(map(int, after_name[11:15])) / os.sysconf("SC_CLK_TCK")


def _ticks(cpus: Collection[int]) -> tuple[int, int]:
    """Idle, and all. Both are 0 where a container shows other CPUs than those that we run on."""
    names = {f"cpu{cpu}" for cpu in cpus}
    lines = (line.split() for line in read("/proc/stat").splitlines() if line.startswith("cpu"))
    # user, nice, system, idle, iowait, irq, softirq, steal
    ticks = [[int(text) for text in line[1:9]] for line in lines if line[0] in names]
    return (sum(each[3] + each[4] for each in ticks), sum(map(sum, ticks))) if len(ticks) == len(cpus) else (0, 0)


def _allowed(thread_id: int) -> frozenset[int]:
    # These tie the training thread to one CPU, and the threads of its pool to the others.
    is_bound = any(map(os.environ.get, ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")))
    cpus: set[int] = set()
    for thread in [int(task.name) for task in Path("/proc/self/task").iterdir()] if is_bound else [thread_id]:
        with contextlib.suppress(ProcessLookupError):
            cpus |= os.sched_getaffinity(thread)
    return frozenset(cpus or os.sched_getaffinity(0))


def read_cpus(thread_id: int, pids: Collection[int], quota: Quota | None) -> CpuReading:
    # Time on a CPU, time in the queue for one, and turns. A kernel that keeps no such count gives zeros.
    schedule = [int(text) for text in read(f"/proc/self/task/{thread_id}/schedstat").split()]
    waited_s = schedule[1] / 1e9 if any(schedule) else None
    cpus = _allowed(thread_id)
    own_s, ticks = sum(map(_used_s, pids)), _ticks(cpus)
    return CpuReading(time.perf_counter(), cpus, own_s, waited_s, *ticks, quota.usage() if quota else None)


def _within(value: float, most: float) -> float:
    return round(min(max(value, 0.0), most), 3)


def use_between(first: CpuReading, last: CpuReading, quota: Quota | None) -> dict[str, float]:
    """The columns of the table `host` that the two readings give."""
    duration_s, cpus, use = last.time_s - first.time_s, len(last.cpus), {}
    if first.waited_s is not None and last.waited_s is not None:
        use["cpu_wait_share"] = _within((last.waited_s - first.waited_s) / duration_s, 1.0)
    if duration_s < _WINDOW_LEAST_S:
        return use
    in_group = use["own_cpus"] = _within((last.own_s - first.own_s) / duration_s, cpus)
    if quota is None:
        use["throttled_share"] = 0.0
    elif (before := first.usage) and (after := last.usage):
        # Either of the two is more than the time for which the whole group stood still.
        held_s = min(
            after.throttled_periods_s - before.throttled_periods_s, after.throttled_cpu_s - before.throttled_cpu_s
        )
        use["throttled_share"] = _within(held_s / duration_s, 1.0)
        if before.used_s is not None and after.used_s is not None:
            in_group = (after.used_s - before.used_s) / duration_s
    if first.cpus == last.cpus and 0 < first.all_ticks < last.all_ticks:
        idle = cpus * (last.idle_ticks - first.idle_ticks) / (last.all_ticks - first.all_ticks)
        use["other_cpus"] = _within(cpus - idle - use["own_cpus"], cpus)
        use["idle_cpus"] = _within(min(idle, quota.cpus - in_group) if quota else idle, cpus)
    return use
