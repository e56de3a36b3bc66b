"""CPU and DRAM energy, from the kernel's powercap files."""

import os
import platform
import sys
import time
from collections.abc import Callable
from pathlib import Path

from cofcallbacks.devices.sensor import Conditions, EnergyReading, sysfs
from cofcallbacks.errors import Unavailable

_ABSENT = "this machine shows no RAPL zone (in a container, mount the host's /sys and set COF_SYSFS to it)"
_DENIED = "RAPL's energy_uj is readable by root only (an admin can run: chmod a+r /sys/class/powercap/*/energy_uj)"
_SILENT_MOST_S = 10.0


def _host_is_shared() -> bool:
    confined = sys.platform == "linux" and len(os.sched_getaffinity(0)) < (os.cpu_count() or 0)
    return confined or os.environ.get("COF_SHARED_HOST") == "1"


class RaplZone:
    method = "rapl"

    def __init__(self, zone: Path, name: str, now_s: Callable[[], float] = time.perf_counter) -> None:
        self.device = f"{platform.node()}:{name}"
        self.kind = "dram" if name.endswith("dram") else "cpu"
        self.shared = _host_is_shared()
        self._counter = zone / "energy_uj"
        self._now_s = now_s
        self._last_uj = int(self._counter.read_text())
        self._last_s = now_s()
        self._total_uj = 0
        self._highest_w = 0.0
        try:
            self._range_uj: int | None = int((zone / "max_energy_range_uj").read_text())
        except (OSError, ValueError):
            self._range_uj = None

    def poll(self) -> EnergyReading | None:
        now_s = self._now_s()
        passed_s = now_s - self._last_s
        try:
            now_uj = int(self._counter.read_text())
        except (OSError, ValueError) as error:
            if passed_s > _SILENT_MOST_S:
                raise Unavailable(f"its counter can no longer be read ({error})") from None
            return None
        if self._range_uj and passed_s * self._highest_w * 1e6 >= self._range_uj:
            raise Unavailable(f"it went unread for {passed_s:.0f} s, in which its counter may have wrapped unseen")
        used_uj = now_uj - self._last_uj
        if used_uj < 0:
            if self._range_uj is None:
                raise Unavailable("its counter wrapped, and max_energy_range_uj cannot be read")
            used_uj += self._range_uj
        self._total_uj += used_uj
        if passed_s > 0.05:  # Over a shorter time, the counter's own steps would look like a surge.
            self._highest_w = max(self._highest_w, used_uj / 1e6 / passed_s)
        self._last_uj, self._last_s = now_uj, now_s
        return EnergyReading(now_s, self._total_uj / 1e6)

    def conditions(self) -> Conditions:
        return {}


def _zone_names() -> dict[Path, str]:
    """Packages and DRAM. `psys` contains the packages, a package its `core`, and the mmio tree repeats them."""
    root = sysfs() / "class/powercap"
    patterns = ("intel-rapl:*", "intel-rapl/intel-rapl:*", "intel-rapl:*/intel-rapl:*", "intel-rapl/*/intel-rapl:*")
    zones = {zone.name: zone for pattern in patterns for zone in root.glob(pattern) if (zone / "name").exists()}
    names = {key: (zone / "name").read_text().strip() for key, zone in sorted(zones.items())}
    wanted = {}
    for key, name in names.items():
        if name.startswith("package"):
            wanted[zones[key]] = name
        elif name == "dram":
            wanted[zones[key]] = f"{names.get(key.rpartition(':')[0], key)}:dram"
    return wanted


def open_zones() -> tuple[list[RaplZone], str | None]:
    """The readable zones, and why any other is not."""
    names = _zone_names()
    zones, problem = [], None if names else _ABSENT
    for zone, name in names.items():
        try:
            zones.append(RaplZone(zone, name))
        except PermissionError:
            problem = _DENIED
        except (OSError, ValueError) as error:
            problem = f"RAPL's {name} cannot be read ({error})"
    return zones, problem
