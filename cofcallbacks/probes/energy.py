"""CofEnergy's part: a thread that reads the sensors, and writes their energy in windows of about a second."""

import math
import threading
import time
from collections.abc import Sequence
from functools import partial

from cofcallbacks.devices import nvml, rapl
from cofcallbacks.devices.meter import Meter
from cofcallbacks.devices.polling import Poller
from cofcallbacks.devices.sensor import POLL_INTERVAL_S, WINDOW_S, EnergyReading, Sensor
from cofcallbacks.errors import Unavailable, log
from cofcallbacks.probes.energy_start import launchers_rows
from cofcallbacks.recording.job import Job
from cofcallbacks.recording.probe import Probe
from cofcallbacks.recording.scalars import Scalars, Window
from cofcallbacks.schema.facts import EnergyFacts
from cofcallbacks.schema.tables import EnergyRow

_SENSOR_WAIT_S = 5.0
_REPEAT_DELAY_S = 0.02


class EnergyProbe(Probe):
    name = "energy"

    def __init__(self, gpu_indices: Sequence[int] | None, carbon_g_per_kwh: float | None) -> None:
        self._gpu_indices = gpu_indices
        self._facts = EnergyFacts(carbon_g_per_kwh=carbon_g_per_kwh)
        # Why parts are not measured. The thread tells the context, which it gets only after the first readings.
        self._untold: dict[str, str] = {}
        self._meters: dict[str, Meter] = {}
        self._has_started = False
        # Where the first call's time line begins, and the devices whose rows have been made to reach back to there.
        self._start_s = math.inf
        self._reaching_back: set[str] = set()
        self._whole = True
        self._error: Exception | None = None
        self._devices_opened = 0
        self._ready, self._started, self._stop = threading.Event(), threading.Event(), threading.Event()
        self._thread: threading.Thread | None = None
        self._polling = threading.Lock()
        self._point: dict[str, EnergyReading] = {}

    def prepare(self, job: Job) -> None:
        """The first call waits for the first readings, so that the total covers the whole time line."""
        self._device, self._stop, self._started = job.device, threading.Event(), threading.Event()
        self._thread = threading.Thread(
            target=self._run, args=(self._started, self._stop), name="cof-energy", daemon=True
        )
        self._thread.start()
        if not self._ready.wait(_SENSOR_WAIT_S):
            raise Unavailable(f"the sensors did not answer within {_SENSOR_WAIT_S:.0f} s")
        if self._error:
            raise self._error

    def start(self) -> None:
        self.context.out.publish(self._facts)
        if self.context.is_first_call:
            self._start_s = time.perf_counter() - (self._device.now_s() - self.context.at.started_s)
        self._has_started = True
        self._started.set()

    def scalars(self, window: Window) -> Scalars:
        if self._error:
            raise self._error
        ends = [(meter, meter.first, meter.last) for meter in self._meters.values() if meter.sensor.kind != "dram"]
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
            self._untold["cpu"] = problem
        return [*gpus, *zones]

    def _follow(self, poller: Poller, sensors: Sequence[Sensor]) -> None:
        new = {sensor.device: sensor for sensor in sensors if sensor.device not in self._meters}
        self._meters = self._meters | {device: Meter(sensor, self._write) for device, sensor in new.items()}
        self._facts.devices = tuple(device for device, meter in self._meters.items() if meter.sensor.kind != "dram")
        poller.add(new.values())
        poller.poll()

    def _run(self, started: threading.Event, stop: threading.Event) -> None:
        # In a loop of quick evaluations, most calls have ended by now.
        if self._meters and stop.wait(_REPEAT_DELAY_S):
            return
        try:
            with self._polling:
                # Opened anew for each call: the energy between two calls is not the trainer's.
                self._meters, self._point = {}, {}
                poller = Poller(self._lose, lambda sensor, reading: self._meters[sensor.device].take(reading))
                self._follow(poller, self._open_sensors())
                self._ready.set()
                started.wait()
                if self._has_started:
                    poller.poll_until(stop, partial(self._between_polls, poller))
                    for meter in self._meters.values():
                        meter.close()
                        self._reach_back(meter, meter.last)  # Where it was read too briefly for a window of its own.
                    self._start_s = math.inf
                    self._tell_lacking()
        except Exception as error:
            self._error = error
            self._ready.set()

    def _between_polls(self, poller: Poller) -> None:
        if len(self._device.names) > self._devices_opened:  # Lightning places its model after `setup`.
            self._follow(poller, self._open_gpus())
        self._tell_lacking()

    def _lose(self, sensor: Sensor, reason: str) -> None:
        self._whole = self._whole and sensor.kind == "dram"
        self._untold[sensor.device] = reason
        log.warning("cofcallbacks: no more energy from %s: %s. Training goes on.", sensor.device, reason)

    def _tell_lacking(self) -> None:
        while self._untold:
            part, reason = self._untold.popitem()
            self.context.out.lack(f"{self.name}.{part}", reason)

    def _write(self, row: EnergyRow) -> None:
        meter = self._meters[row.device]
        self._reach_back(meter, meter.first)
        row.step = self.context.at.step_number
        self.context.out.add_row(row)

    def _reach_back(self, meter: Meter, until: EnergyReading | None) -> None:
        device, first = meter.sensor.device, meter.first
        if device in self._reaching_back or not (first and until) or first.time_s - self._start_s < POLL_INTERVAL_S:
            return
        self._reaching_back.add(device)
        rows, reason = launchers_rows(meter.sensor, self._start_s, until.time_s)
        for row in rows:
            self.context.out.add_row(row)
        if reason:
            self._untold.setdefault(device, reason)
