"""The quota of CPU time that a container or a scheduler gives this process, in cgroups v1 and v2."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cofcallbacks.devices.kernel_files import read
from cofcallbacks.devices.sensor import sysfs


class Usage(NamedTuple):
    """Totals, of all the group's processes."""

    used_s: float | None
    # The length of the periods in which the quota ran out, and the time held back, summed over the CPUs.
    throttled_periods_s: float
    throttled_cpu_s: float


class Quota(NamedTuple):
    cpus: float
    period_s: float
    folder: Path

    def usage(self) -> Usage | None:
        words = read(self.folder / "cpu.stat").split()
        stat = {name: int(text) for name, text in zip(words[::2], words[1::2], strict=False) if text.isdigit()}
        if "nr_throttled" not in stat:
            return None
        periods_s = stat["nr_throttled"] * self.period_s
        if "usage_usec" in stat:
            return Usage(stat["usage_usec"] / 1e6, periods_s, stat.get("throttled_usec", 0) / 1e6)
        used_ns = read(self.folder / "cpuacct.usage").strip()
        return Usage(int(used_ns) / 1e9 if used_ns.isdigit() else None, periods_s, stat.get("throttled_time", 0) / 1e9)


def _folders(membership: str) -> Iterator[Path]:
    """Its groups, and those above them. A container sees its own group as the root."""
    for line in membership.splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            own = Path(group.lstrip("/"))
            for mount in {controllers, controllers and "cpu"}:
                yield from (sysfs() / "fs/cgroup" / mount / folder for folder in (own, *own.parents))


def _quota_of(folder: Path) -> Quota | None:
    texts = read(folder / "cpu.max") or f"{read(folder / 'cpu.cfs_quota_us')} {read(folder / 'cpu.cfs_period_us')}"
    times_us = [int(text) for text in texts.split() if text.isdigit()]  # No quota reads `max` or -1.
    if len(times_us) != 2 or not all(times_us):
        return None
    return Quota(times_us[0] / times_us[1], times_us[1] / 1e6, folder)


def tightest_quota(membership: str | None = None) -> Quota | None:
    """`membership`: the text of a process's `cgroup` file. By default, this process's."""
    folders = _folders(read("/proc/self/cgroup") if membership is None else membership)
    return min(filter(None, map(_quota_of, folders)), key=lambda quota: quota.cpus, default=None)
