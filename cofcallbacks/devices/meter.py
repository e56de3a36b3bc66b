"""Cuts one sensor's readings into the rows of the table `energy`."""

import time
from collections.abc import Callable

from cofcallbacks.devices.sensor import WINDOW_S, Conditions, EnergyReading, Sensor
from cofcallbacks.schema.tables import EnergyRow


class Meter:
    """A window is held back for a while, so that the last is never short. Its row's step is left at 0."""

    def __init__(self, sensor: Sensor, write: Callable[[EnergyRow], None]) -> None:
        self.sensor = sensor
        self.first: EnergyReading | None = None
        self.last: EnergyReading | None = None
        self.power_w: float | None = None
        self._write = write
        self._epoch_offset_s = time.time() - time.perf_counter()
        self._start: EnergyReading | None = None
        self._end: EnergyReading | None = None
        self._conditions: Conditions = {}

    def take(self, reading: EnergyReading) -> None:
        self.last = reading
        if self._start is None:
            self.first = self._start = reading
        elif self._end is None:
            if reading.time_s - self._start.time_s >= WINDOW_S:
                self._end, self._conditions = reading, self.sensor.conditions()
                self.power_w = (reading.energy_j - self._start.energy_j) / (reading.time_s - self._start.time_s)
        elif reading.time_s - self._end.time_s >= WINDOW_S / 2:
            self._write_until(self._end)

    def close(self) -> None:
        if self.last is not None:
            self._write_until(self.last)

    def _write_until(self, end: EnergyReading) -> None:
        start, self._start, self._end = self._start, end, None
        if start is not None and end.time_s - start.time_s >= WINDOW_S / 2:
            self._write(window_row(self.sensor, start, end, self._epoch_offset_s, self._conditions))


def window_row(
    sensor: Sensor, start: EnergyReading, end: EnergyReading, epoch_offset_s: float, conditions: Conditions
) -> EnergyRow:
    row = EnergyRow(
        *(0, sensor.device, sensor.kind, sensor.method, sensor.shared),
        start_s=start.time_s + epoch_offset_s,
        duration_s=end.time_s - start.time_s,
        energy_j=end.energy_j - start.energy_j,
        **conditions,
    )
    if end.power_integral_j is not None and start.power_integral_j is not None:
        row.power_integral_j = end.power_integral_j - start.power_integral_j
    return row
