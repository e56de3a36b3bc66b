"""The one loop that polls energy sensors. Power must be integrated and RAPL's counters wrap, so it never pauses."""

import threading
from collections.abc import Callable, Iterable

from cofcallbacks.devices.sensor import POLL_INTERVAL_S, EnergyReading, Sensor
from cofcallbacks.errors import Unavailable

Readings = dict[Sensor, EnergyReading]


class Poller:
    """Any thread may poll. `take` gets each reading in order, and `lose` each sensor that is given up, with why."""

    def __init__(
        self,
        lose: Callable[[Sensor, str], None],
        take: Callable[[Sensor, EnergyReading], None] = lambda sensor, reading: None,
    ) -> None:
        self._lose, self._take = lose, take
        self._sensors: list[Sensor] = []
        self._lock = threading.Lock()

    def add(self, sensors: Iterable[Sensor]) -> None:
        self._sensors = [*self._sensors, *sensors]

    def poll(self) -> Readings:
        """Of the sensors that answered."""
        readings = {}
        with self._lock:
            for sensor in self._sensors:
                try:
                    if reading := sensor.poll():
                        readings[sensor] = reading
                        self._take(sensor, reading)
                except Unavailable as error:
                    self._sensors = [other for other in self._sensors if other is not sensor]
                    self._lose(sensor, str(error))
        return readings

    def poll_until(self, stop: threading.Event, between: Callable[[], None] = lambda: None) -> None:
        """The last poll comes after `stop`, so that the readings reach it."""
        is_stopped = False
        while not is_stopped:
            between()
            is_stopped = stop.wait(POLL_INTERVAL_S)
            self.poll()
