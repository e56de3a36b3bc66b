"""`EnergyMonitor`: the energy of any stretch of code."""

import os
import threading
import time
import weakref
from collections.abc import Sequence
from pathlib import Path

from cofcallbacks.devices import nvml, rapl
from cofcallbacks.devices.choice import available_vendor
from cofcallbacks.devices.polling import Poller, Readings
from cofcallbacks.devices.sensor import WINDOW_S, Sensor
from cofcallbacks.devices.vendor import Vendor
from cofcallbacks.energy_windows.log import Measurement, append_window, start_log
from cofcallbacks.energy_windows.open_windows import OpenWindows
from cofcallbacks.errors import InputError, Unavailable, give_up, log


def _warn_of_loss(sensor: Sensor, reason: str) -> None:
    log.warning("cofcallbacks: no more energy from %s: %s.", sensor.device, reason)


def _open_gpu(vendor: Vendor | None, index: int) -> Sensor | None:
    try:
        return vendor.device(index).sensors()[0] if vendor else nvml.gpu_at(index).open_energy()
    except Unavailable as error:
        log.warning("cofcallbacks: no energy for GPU %d: %s.", index, error)
        return None


def _gpu_count(vendor: Vendor | None) -> int:
    try:
        return vendor.count() if vendor else nvml.gpu_count()
    except Unavailable as error:
        log.warning("cofcallbacks: no GPU energy: %s.", error)
        return 0


class EnergyMonitor:
    """Named windows, which may nest and overlap.

    Args:
        gpu_indices: The GPUs as torch numbers them, or as NVML does where torch has no CUDA. By default, all.
        log_file: Gets a row for each ended window, which `ReplayEnergyMonitor` and Zeus can replay.
    """

    def __init__(
        self, gpu_indices: Sequence[int] | None = None, *, log_file: str | os.PathLike[str] | None = None
    ) -> None:
        self._vendor = available_vendor()
        present = range(_gpu_count(self._vendor))
        self.gpu_indices = list(dict.fromkeys(present if gpu_indices is None else gpu_indices))
        if any(
            not isinstance(index, int) or index < 0 or (present and index not in present) for index in self.gpu_indices
        ):
            raise InputError(f"gpu_indices is {gpu_indices!r}, and this machine has the GPUs {list(present)}.")
        self._log_path = None if log_file is None else Path(log_file).absolute()
        if self._log_path:
            start_log(self._log_path, self.gpu_indices)
        self._gpus = {index: _open_gpu(self._vendor, index) if present else None for index in self.gpu_indices}
        self._zones, _ = rapl.open_zones()
        self._poller, self._stop = Poller(_warn_of_loss), threading.Event()
        if sensors := [*filter(None, self._gpus.values()), *self._zones]:
            self._poller.add(sensors)
            threading.Thread(target=self._poller.poll_until, args=(self._stop,), name="cof-energy", daemon=True).start()
        self._windows: OpenWindows[tuple[float, float, Readings]] = OpenWindows()
        weakref.finalize(self, self._stop.set)

    def begin_window(self, key: str, sync_execution: bool = True) -> None:
        self._sync(sync_execution)
        readings = self._poller.poll()
        self._windows.open(key, (time.time(), time.perf_counter(), readings))

    def end_window(self, key: str, sync_execution: bool = True, cancel: bool = False) -> Measurement:
        start_epoch_s, start_s, before = self._windows.close(key)
        self._sync(sync_execution)
        if cancel:
            return Measurement(0.0, dict.fromkeys(self.gpu_indices, 0.0))
        measurement = Measurement(time.perf_counter() - start_s, {})
        after = self._poller.poll()

        def used_j(sensor: Sensor | None) -> float | None:
            first, last = (before.get(sensor), after.get(sensor)) if sensor else (None, None)
            if sensor is None or first is None or last is None:
                return None
            if sensor.kind == "gpu" and measurement.time < WINDOW_S:
                # A counter that moves every 100 ms gives a short window either nothing or a whole tick.
                if first.power_integral_j is None or last.power_integral_j is None or not last.power_is_instant:
                    return None
                measurement.estimated = True
                mean_w = (last.power_integral_j - first.power_integral_j) / (last.power_time_s - first.power_time_s)
                return mean_w * measurement.time
            return last.energy_j - first.energy_j

        measurement.gpu_energy = {index: used_j(gpu) for index, gpu in self._gpus.items()}
        measurement.cpu_energy = dict(enumerate(used_j(zone) for zone in self._zones if zone.kind == "cpu")) or None
        measurement.dram_energy = dict(enumerate(used_j(zone) for zone in self._zones if zone.kind == "dram")) or None
        if self._log_path:
            try:
                append_window(self._log_path, start_epoch_s, key, measurement)
            except OSError as error:
                self._log_path = None
                give_up("the energy log", error)
        return measurement

    def close(self) -> None:
        """Stop the thread that polls the sensors. It also stops when the monitor is dropped."""
        self._stop.set()

    def _sync(self, wanted: bool) -> None:
        if wanted and self._vendor:
            self._vendor.wait_for(self.gpu_indices)
