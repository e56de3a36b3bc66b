"""How much CPU time other work on the machine took from a run.

A run's threads also wait for each other, and others may be busy on CPUs that it does not need. So the time that it
lost is the lesser of two: what its threads waited for a CPU, and what others used of its CPUs.
"""

import contextlib
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

_INTERVAL_LEAST_S = 0.2
# Sampling takes at most a fiftieth of a core, and keeps some thousands of intervals however long the run.
_INTERVAL_PER_COST = 50
_INTERVAL_PER_ELAPSED = 1 / 1000
# The kernel counts in hundredths of a second, and any machine has its blips.
_LOST_LEAST_S = 0.05


class Reading(NamedTuple):
    epoch_s: float
    own_s: float
    cpus: set[int]
    waited_s_by_thread: dict[str, float]
    # By CPU: the time that processes used, and the time that the hypervisor withheld.
    machine_s: dict[int, tuple[float, float]]


class Interval(NamedTuple):
    start_s: float
    end_s: float
    own_s: float
    lost_s: float


def _machine_s() -> dict[int, tuple[float, float]]:
    """Not from psutil, which drops the CPUs' numbers."""
    tick_s = 1 / os.sysconf("SC_CLK_TCK")
    rows = (line.split() for line in Path("/proc/stat").read_text().splitlines()[1:] if line.startswith("cpu"))
    return {int(row[0][3:]): (sum(map(int, row[1:4])) * tick_s, int(row[8]) * tick_s) for row in rows}


def _read(processes: Sequence[psutil.Process]) -> Reading:
    own_s, cpus, waited_s = 0.0, set(), {}
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            own_s += sum(process.cpu_times()[:4])  # With that of the children that it has collected.
            cpus |= set(process.cpu_affinity())
            for thread in Path(f"/proc/{process.pid}/task").iterdir():
                waited_s[thread.name] = int((thread / "schedstat").read_bytes().split()[1]) / 1e9
    return Reading(time.time(), own_s, cpus, waited_s, _machine_s())


def between(before: Reading, after: Reading) -> Interval:
    own_s = max(0.0, after.own_s - before.own_s)
    earlier = before.waited_s_by_thread
    waited_s = sum(max(0.0, now_s - earlier.get(thread, 0.0)) for thread, now_s in after.waited_s_by_thread.items())
    cpus = after.cpus & after.machine_s.keys() & before.machine_s.keys()
    used_s, stolen_s = (sum(after.machine_s[cpu][i] - before.machine_s[cpu][i] for cpu in cpus) for i in (0, 1))
    lost_s = min(waited_s, max(0.0, used_s - own_s)) + (stolen_s * min(1.0, own_s / used_s) if used_s else 0.0)
    return Interval(before.epoch_s, after.epoch_s, own_s, lost_s)


def lost_share(intervals: Sequence[Interval], periods: Sequence[tuple[float, float]]) -> float | None:
    """Of the CPU time that the run wanted in these periods, or of their length where it wanted less than a core."""
    within = [it for it in intervals if any(it.start_s < end_s and it.end_s > start_s for start_s, end_s in periods)]
    if not within:
        return None
    lost_s = sum(it.lost_s for it in within)
    wanted_s = max(sum(it.end_s - it.start_s for it in within), sum(it.own_s for it in within) + lost_s)
    return round(lost_s / wanted_s, 3) if lost_s >= _LOST_LEAST_S else 0.0


class CpuWait:
    """`root` is the process whose descendants are the run."""

    def __init__(self, root: int) -> None:
        self._root = psutil.Process(root)
        self.intervals: list[Interval] = []
        self._started_s = time.monotonic()
        self._due_s = self._started_s + _INTERVAL_LEAST_S
        self._last: Reading | None = None
        self._sample()

    def poll(self) -> None:
        if (now_s := time.monotonic()) >= self._due_s:
            before_s = time.process_time()
            self._sample()
            cost_s, elapsed_s = time.process_time() - before_s, now_s - self._started_s
            self._due_s = now_s + max(_INTERVAL_LEAST_S, cost_s * _INTERVAL_PER_COST, elapsed_s * _INTERVAL_PER_ELAPSED)

    def _sample(self) -> None:
        with contextlib.suppress(psutil.Error, OSError):
            reading = _read([self._root, *self._root.children(recursive=True)])
            if self._last:
                self.intervals.append(between(self._last, reading))
            self._last = reading
