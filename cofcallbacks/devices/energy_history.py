"""A sensor's past readings in bounded space, and the file through which a launcher shows them to its ranks.

Times are `perf_counter`'s, which all the processes of a Linux host share.
"""

import bisect
import itertools
import math
import platform
import struct
from pathlib import Path
from urllib.parse import quote

from cofcallbacks.devices.sensor import WINDOW_S, EnergyReading

# Names the folder of the files.
VARIABLE = "COF_ENERGY_HISTORY"
# Thinning leaves gaps of about this share of their age, and so under 1,700 readings after a year.
_GAP_OF_AGE = 0.01
READINGS_MOST = 2048
_PACKED = struct.Struct("ddd")


def history_file(folder: Path, device: str) -> Path:
    """With the host's name, since the folder may be on a shared disk."""
    return folder / quote(f"{platform.node()} {device}", safe="")


def packed(reading: EnergyReading) -> bytes:
    integral_j = math.nan if reading.power_integral_j is None else reading.power_integral_j
    return _PACKED.pack(reading.time_s, reading.energy_j, integral_j)


class History:
    def __init__(self) -> None:
        self.readings: list[EnergyReading] = []

    @classmethod
    def read(cls, file: Path) -> "History":
        """Empty where there is no file."""
        history = cls()
        try:
            data = file.read_bytes()
        except OSError:
            return history
        for time_s, energy_j, integral_j in _PACKED.iter_unpack(data[: len(data) - len(data) % _PACKED.size]):
            history.readings.append(EnergyReading(time_s, energy_j, None if math.isnan(integral_j) else integral_j))
        return history

    def add(self, reading: EnergyReading) -> bool:
        """Says whether earlier readings were dropped. They are totals, so that loses detail and no energy."""
        self.readings.append(reading)
        if len(self.readings) <= READINGS_MOST:
            return False
        kept = self.readings[:1]
        for each in self.readings[1:]:
            if each.time_s - kept[-1].time_s >= _GAP_OF_AGE * (reading.time_s - each.time_s):
                kept.append(each)
        self.readings = kept
        return True

    def windows(self, start_s: float, end_s: float) -> list[tuple[EnergyReading, EnergyReading]]:
        """Each one's first and last reading. They cover as much of the stretch as was read."""
        if not (readings := self.readings):
            return []
        start_s, end_s = max(start_s, readings[0].time_s), min(end_s, readings[-1].time_s)
        if start_s >= end_s:
            return []
        edges = [self._at(start_s)]
        for reading in readings:
            if edges[-1].time_s + WINDOW_S <= reading.time_s <= end_s - WINDOW_S / 2:
                edges.append(reading)
        return list(itertools.pairwise([*edges, self._at(end_s)]))

    def _at(self, time_s: float) -> EnergyReading:
        """Taking the power as even between two readings."""
        index = max(1, bisect.bisect_left(self.readings, time_s, key=lambda reading: reading.time_s))
        before, after = self.readings[index - 1 : index + 1]
        share = (time_s - before.time_s) / (after.time_s - before.time_s)
        integral_j = None
        if before.power_integral_j is not None and after.power_integral_j is not None:
            integral_j = before.power_integral_j + share * (after.power_integral_j - before.power_integral_j)
        return EnergyReading(time_s, before.energy_j + share * (after.energy_j - before.energy_j), integral_j)
