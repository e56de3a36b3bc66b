"""What an energy sensor offers, whatever the hardware."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple, Protocol, TypedDict

POLL_INTERVAL_S = 0.1
# Ten ticks of a GPU's counter, which keeps a window's error near a tenth at worst.
WINDOW_S = 1.0


class EnergyReading(NamedTuple):
    """Totals since the sensor was opened."""

    time_s: float
    energy_j: float
    # Integrated power, as a check on a counter; None where power cannot be read.
    power_integral_j: float | None = None
    power_time_s: float = 0.0
    # Otherwise each power reading was a mean over a second, and tells nothing of a shorter time.
    power_is_instant: bool = False


class Conditions(TypedDict, total=False):
    """Columns of the table `energy`."""

    utilization: float | None
    temperature_c: float | None
    sm_clock_mhz: float | None
    sm_clock_max_mhz: float | None
    power_limit_w: float | None
    default_power_limit_w: float | None
    throttle: str | None


class Sensor(Protocol):
    device: str
    kind: str  # gpu, cpu or dram
    method: str
    shared: bool

    def poll(self) -> EnergyReading | None:
        """None after a passing error. Raises Unavailable once the total can no longer be trusted."""

    def conditions(self) -> Conditions:
        """Utilisation, temperature, clocks and throttling, as far as they can be read."""


class Neighbours(NamedTuple):
    """The other processes on an accelerator. Each is None where its driver does not tell."""

    processes: int | None = None
    busy_processes: int | None = None
    share: float | None = None


class Shared(Protocol):
    """An accelerator, as one that other processes may use too."""

    device: str

    def neighbours(self, our_pids: Collection[int]) -> Neighbours:
        """Since the last call."""


def sysfs() -> Path:
    """Containers hide the sensors, and people mount the host's /sys elsewhere."""
    return Path(os.environ.get("COF_SYSFS", "/sys"))
