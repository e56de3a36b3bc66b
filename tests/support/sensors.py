"""Stand-ins for NVML and for RAPL's files."""

import ctypes
import os
import time
from pathlib import Path

from support.background import in_the_background

DEFAULTS = {
    "gpus": 2,
    "counter_error": 0,
    "power_error": 0,
    "temperature_error": 0,
    "delay_ms": 0,
    "counter_percent": 100,
    "throttle": 0,
    "clock_mhz": 1980,
    "calls_on_main_thread": 0,
    "nvlink_kib": 0,
    "mean_percent": 100,
    "has_instant_power": 1,
    "architecture": 9,
    "power_limit_w": 700,
    "first_pid": 1,
    "first_percent": 50,
    "second_pid": 0,
    "second_percent": 0,
    "utilization_error": 0,
}


class NvmlStandIn:
    """Once loaded under its soname, the stand-in is what the real binding finds."""

    def __init__(self, library):
        self.folder = library.parent
        self._library = ctypes.CDLL(str(library))
        self.set(**DEFAULTS)

    def set(self, **values):
        for name, value in values.items():
            ctypes.c_int.in_dll(self._library, name).value = value

    def get(self, name):
        return ctypes.c_int.in_dll(self._library, name).value


class Zone:
    def __init__(self, key, name, energy_uj=0, range_uj=262_143_328_850):
        self.path = Path(os.environ["COF_SYSFS"], "class/powercap", key)
        self.path.mkdir(parents=True)
        (self.path / "name").write_text(f"{name}\n")
        if range_uj:
            (self.path / "max_energy_range_uj").write_text(f"{range_uj}\n")
        self.set(energy_uj)

    def set(self, energy_uj):
        (self.path / "next").write_text(f"{energy_uj}\n")
        (self.path / "next").replace(self.path / "energy_uj")

    def drawing(self, power_w):
        started_s = time.monotonic()
        return in_the_background(
            work=lambda: self.set(int((time.monotonic() - started_s) * power_w * 1e6)), interval_s=0.01
        )
