"""The launcher's own readings of its host's sensors, for the time in which no rank reads them."""

import contextlib
import os
import signal
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from cofcallbacks.devices import rapl
from cofcallbacks.devices.energy_history import History, history_file, packed
from cofcallbacks.devices.meter import window_row
from cofcallbacks.devices.polling import Poller
from cofcallbacks.devices.sensor import EnergyReading, Sensor
from cofcallbacks.errors import Unavailable, give_up
from cofcallbacks.schema.status import LauncherStatus
from cofcallbacks.schema.tables import EnergyRow

if TYPE_CHECKING:
    from cofcallbacks.devices.nvml import Gpu

# NVML can take seconds to start, and the command does not wait for that.
_START_WAIT_S = 0.05
_END_WAIT_S = 1.0
_LOOK_INTERVAL_S = 0.5
_NO_PROCESS = (
    "no GPU is counted, since NVML listed none of the command's processes on one, as it never does in most containers"
)


def _is_the_commands(pid: int) -> bool:
    try:
        return any(parent.pid == os.getpid() for parent in psutil.Process(pid).parents())
    except psutil.Error:
        return False


class HostEnergy:
    """Every sensor is opened and read on a thread. NVML creates no context on a GPU."""

    def __init__(self, folder: Path | None, host_is_shared: bool) -> None:
        """`folder`: where the ranks find the readings, if they need them."""
        self._folder, self._host_is_shared = folder, host_is_shared
        self._histories: dict[Sensor, History] = {}
        self._unused_gpus: list[Gpu] = []
        self._has_gpus = False
        self._look_due_s = 0.0
        # By `cpu`, `gpu` or a device's name.
        self._lacking = {"cpu": "RAPL did not answer in time", "gpu": "NVML did not answer in time"}
        self._error: Exception | None = None
        self._ready, self._stop = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="cof-energy", daemon=True)
        # A thread inherits the mask. A signal that it took would end the launcher, and never reach the command.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._thread.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._ready.wait(_START_WAIT_S)

    def stop(self) -> None:
        self._stop.set()

    def rows(self, start_s: float, end_s: float, outcome: LauncherStatus) -> list[EnergyRow]:
        """Of the CPUs and of the GPUs that the command used. `outcome` is told which those are, and what lacks."""
        self._thread.join(_END_WAIT_S)
        if self._error:
            outcome.unmeasured["energy"] = give_up("the launcher's energy", self._error)
            return []
        used = {sensor: history for sensor, history in self._histories.items() if sensor not in self._unused_gpus}
        outcome.energy_devices = [sensor.device for sensor in used if sensor.kind != "dram"]
        lacking = dict(self._lacking)
        if self._has_gpus and not any(sensor.kind == "gpu" for sensor in used):
            lacking.setdefault("gpu", _NO_PROCESS)
        if not outcome.energy_devices:
            no_gpu, no_cpu = lacking.get("gpu", "NVML shows no GPU"), lacking.get("cpu", "RAPL shows no CPU package")
            outcome.unmeasured["energy"] = f"{no_gpu}, and {no_cpu}"
            return []
        parts = ("cpu", "gpu", *(sensor.device for sensor in used))
        outcome.unmeasured |= {f"energy.{part}": lacking[part] for part in parts if part in lacking}
        epoch_offset_s = time.time() - time.perf_counter()
        return [
            window_row(sensor, first, last, epoch_offset_s, {})
            for sensor, history in used.items()
            for first, last in history.windows(start_s, end_s)
        ]

    def _run(self) -> None:
        try:
            poller = Poller(lambda sensor, reason: self._lacking.update({sensor.device: reason}), self._take)
            zones, problem = rapl.open_zones()
            self._note("cpu", problem)
            for zone in zones:
                zone.shared |= self._host_is_shared
                self._follow(poller, zone)
            self._open_gpus(poller)
            self._ready.set()
            poller.poll_until(self._stop, self._look_for_the_command)
        except Exception as error:
            self._error = error
            self._ready.set()

    def _note(self, part: str, reason: str | None) -> None:
        if reason:
            self._lacking[part] = reason
        else:
            del self._lacking[part]

    def _follow(self, poller: Poller, sensor: Sensor) -> None:
        self._histories = self._histories | {sensor: History()}
        poller.add([sensor])
        poller.poll()

    def _open_gpus(self, poller: Poller) -> None:
        from cofcallbacks.devices import nvml

        count, problem = 0, None
        with contextlib.suppress(Unavailable):  # As on any machine without NVIDIA's driver.
            count = nvml.gpu_count()
        self._has_gpus = count > 0
        for index in range(count):
            try:
                gpu = nvml.gpu_at(index).open_energy()
            except Unavailable as error:
                problem = str(error)
            else:
                self._unused_gpus.append(gpu)
                self._follow(poller, gpu)
        self._note("gpu", problem)

    def _look_for_the_command(self) -> None:
        if time.monotonic() < self._look_due_s:
            return
        self._look_due_s = time.monotonic() + _LOOK_INTERVAL_S
        for gpu in list(self._unused_gpus):
            with contextlib.suppress(Unavailable):  # The poller notes a GPU that is lost.
                if any(map(_is_the_commands, gpu.pids())):
                    self._unused_gpus.remove(gpu)

    def _take(self, sensor: Sensor, reading: EnergyReading) -> None:
        history = self._histories[sensor]
        was_thinned = history.add(reading)
        if self._folder is None:
            return
        file = history_file(self._folder, sensor.device)
        try:
            if was_thinned:
                draft = file.with_name(f".{file.name}")
                draft.write_bytes(b"".join(map(packed, history.readings)))
                draft.replace(file)
            else:
                with file.open("ab") as appended:
                    appended.write(packed(reading))
        except OSError:
            self._folder = None  # Nothing could be read past a torn reading.
