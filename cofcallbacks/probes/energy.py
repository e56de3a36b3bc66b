"""CofEnergy's part: a thread that reads the sensors, and writes their energy in windows of about a second."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from cofcallbacks.devices import nvml, rapl
from cofcallbacks.devices.sensor import POLL_INTERVAL_S, WINDOW_S, EnergyReading, Sensor
from cofcallbacks.errors import Unavailable, log
from cofcallbacks.recording.job import Job
from cofcallbacks.recording.probe import Probe
from cofcallbacks.recording.scalars import Scalars, Window
from cofcallbacks.schema.facts import EnergyFacts
from cofcallbacks.schema.tables import EnergyRow

_SENSOR_WAIT_S = 5.0
_REPEAT_DELAY_S = 0.02


class _Meter:
    """Cuts one sensor's readings into windows. A window is held back for a while, so that the last is never short."""

    def __init__(self, sensor: Sensor, write: Callable[[dict[str, Any]], None]) -> None:
        self.sensor = sensor
        self.first: EnergyReading | None = None
        self.last: EnergyReading | None = None
        self.power_w: float | None = None
        self.lost = False
        self._write = write
        self._start: EnergyReading | None = None
        self._end: EnergyReading | None = None
        self._conditions: dict[str, Any] = {}

    def poll(self) -> None:
        reading = self.sensor.poll()
        if reading is None:
            return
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
        start, sensor = self._start, self.sensor
        self._start, self._end = end, None
        if start is None or end.time_s - start.time_s < WINDOW_S / 2:
            return
        row = {name: getattr(sensor, name) for name in ("device", "kind", "method", "shared")}
        row |= {"start_s": start.time_s, "duration_s": end.time_s - start.time_s}
        row["energy_j"] = end.energy_j - start.energy_j
        if end.power_integral_j is not None and start.power_integral_j is not None:
            row["power_integral_j"] = end.power_integral_j - start.power_integral_j
        self._write(row | self._conditions)


class EnergyProbe(Probe):
    name = "energy"

    def __init__(self, gpu_indices: Sequence[int] | None, carbon_g_per_kwh: float | None) -> None:
        self._gpu_indices = gpu_indices
        self._facts = EnergyFacts(carbon_g_per_kwh=carbon_g_per_kwh)
        # The sensors are opened before there is a context to tell.
        self._lacking: dict[str, str] = {}
        self._meters: list[_Meter] = []
        self._whole = True
        self._error: Exception | None = None
        self._devices_opened = 0
        self._ready, self._started, self._stop = threading.Event(), threading.Event(), threading.Event()
        self._thread: threading.Thread | None = None
        self._polling = threading.Lock()
        self._epoch_offset_s = time.time() - time.perf_counter()
        self._point: dict[str, EnergyReading] = {}

    def prepare(self, job: Job) -> None:
        """The first call waits for the first readings, so that the total covers the whole time line."""
        self._device, self._stop, self._started = job.device, threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, args=(self._stop,), name="cof-energy", daemon=True)
        self._thread.start()
        if not self._ready.wait(_SENSOR_WAIT_S):
            raise Unavailable(f"the sensors did not answer within {_SENSOR_WAIT_S:.0f} s")
        if self._error:
            raise self._error

    def start(self) -> None:
        self.context.out.publish(self._facts)
        for key, reason in list(self._lacking.items()):
            self.context.out.lack(key, reason)
        self._started.set()

    def scalars(self, window: Window) -> Scalars:
        if self._error:
            raise self._error
        ends = [(meter, meter.first, meter.last) for meter in self._meters if meter.sensor.kind != "dram"]
        if not self._whole or not ends or any(meter.power_w is None for meter, _, _ in ends):
            return {}
        total_j = power_w = 0.0
        for meter, first, last in ends:
            assert first and last and meter.power_w is not None
            total_j += last.energy_j - first.energy_j
            before = self._point.get(meter.sensor.device, first)
            # The mean since the last point, unless that is too short a time for the counter.
            if last.time_s - before.time_s >= WINDOW_S:
                power_w += (last.energy_j - before.energy_j) / (last.time_s - before.time_s)
                self._point[meter.sensor.device] = last
            else:
                power_w += meter.power_w
        return {"cof_energy/power_w": power_w, "cof_energy/total_j": total_j, **self._per_unit(window, power_w)}

    def finish(self, status: str) -> None:
        self.release()
        at = self.context.at
        # A shorter call gives no window, so there is nothing to wait for.
        if self._thread and (self.context.is_first_call or at.last_s - at.started_s >= WINDOW_S / 2):
            self._thread.join(_SENSOR_WAIT_S)
        if self._error:
            raise self._error

    def release(self) -> None:
        self._stop.set()
        self._started.set()

    def _per_unit(self, window: Window, power_w: float) -> Scalars:
        # On several ranks, rank 0's sensors and rank 0's batches do not cover the same work. The summary has both.
        counts = {name: window.total(f"{name}s") for name in ("sample", "token") if self.context.job.ranks == 1}
        return {f"cof_energy/j_per_{name}": power_w * window.duration_s() / n for name, n in counts.items() if n}

    def _open_gpus(self) -> list[Sensor]:
        """A GPU that cannot be read fails the whole probe: the others' share would pass for the run's energy."""
        device = self._device
        self._devices_opened = len(device.names)
        if self._gpu_indices is None:
            return device.sensors()
        return [nvml.gpu_at(index).open_energy() for index in dict.fromkeys(self._gpu_indices)]

    def _open_sensors(self) -> list[Sensor]:
        gpus = self._open_gpus()
        zones, problem = rapl.open_zones()
        if not gpus and not any(zone.kind == "cpu" for zone in zones):
            raise Unavailable(f"the run uses no GPU, and {problem or 'RAPL shows no CPU package'}")
        if problem:
            self._lack("cpu", problem)
        return [*gpus, *zones]

    def _follow(self, sensors: Sequence[Sensor]) -> None:
        known = {meter.sensor.device for meter in self._meters}
        self._meters = [*self._meters, *(_Meter(new, self._write) for new in sensors if new.device not in known)]
        self._facts.devices = tuple(m.sensor.device for m in self._meters if m.sensor.kind != "dram")

    def _run(self, stop: threading.Event) -> None:
        # In a loop of quick evaluations, most calls have ended by now.
        if self._meters and stop.wait(_REPEAT_DELAY_S):
            return
        try:
            with self._polling:
                # Opened anew for each call: the energy between two calls is not the trainer's.
                self._meters, self._point = [], {}
                self._follow(self._open_sensors())
                self._poll()
                self._ready.set()
                self._started.wait()
                while not stop.wait(POLL_INTERVAL_S):
                    self._poll()
                self._poll()
                for meter in self._meters:
                    meter.close()
        except Exception as error:
            self._error = error
            self._ready.set()

    def _poll(self) -> None:
        if len(self._device.names) > self._devices_opened:  # Lightning places its model after `setup`.
            self._follow(self._open_gpus())
        for meter in self._meters:
            try:
                if not meter.lost:
                    meter.poll()
            except Unavailable as error:
                meter.lost = True
                self._whole = self._whole and meter.sensor.kind == "dram"
                self._lack(meter.sensor.device, str(error))
                log.warning("cofcallbacks: no more energy from %s: %s. Training goes on.", meter.sensor.device, error)

    def _write(self, row: dict[str, Any]) -> None:
        row["start_s"] += self._epoch_offset_s
        self.context.out.add_row(EnergyRow(step=self.context.at.step_number, **row))

    def _lack(self, part: str, reason: str) -> None:
        self._lacking[f"{self.name}.{part}"] = reason
        if hasattr(self, "context"):
            self.context.out.lack(f"{self.name}.{part}", reason)
