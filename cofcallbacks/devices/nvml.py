"""NVIDIA's sensors. Every NVML call, and the meaning of every NVML error, is in this file."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection
from statistics import fmean
from typing import Any

import pynvml

from cofcallbacks.devices.sensor import Conditions, EnergyReading, Neighbours
from cofcallbacks.errors import Unavailable
from cofcallbacks.schema import KIB

_LACKING = {pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_NO_PERMISSION, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND}
_LOST = {pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED}
# A counter runs on while it cannot be read. Power cannot be guessed across a long gap.
_SILENT_MOST_S = {"counter": 30.0, "power": 2.0}
_PROBE_TRIES = 3
_THROTTLE_BITS = {0x4: "power_cap", 0x8: "slowdown", 0x20 | 0x40: "thermal", 0x80: "power_brake"}
_INSTANT_POWER_MW = 186
_NVLINK_SENT_KIB, _NVLINK_RECEIVED_KIB, _ALL_LINKS = 138, 139, 0xFFFFFFFF


class Gpu:
    kind = "gpu"

    def __init__(self, handle: object, shared: bool = False, now_s: Callable[[], float] = time.perf_counter) -> None:
        self.shared = shared
        self._handle = handle
        self._now_s = now_s
        self._lacking: set[str] = set()
        self.device = self._ask("nvmlDeviceGetUUID") or f"GPU-{self._ask('nvmlDeviceGetIndex')}"
        self.method = "counter"
        self._first_mj = self._last_mj = 0
        self._integral_j: float | None = None
        self._power: tuple[float, float] | None = None
        self._answered_s = now_s()
        self._sampled_us = int(time.time() * 1e6)
        self._has_instant_field = self._instant_mw() is not None
        # Since Ampere, the plain power is a mean over the last second.
        is_older = (
            self._ask("nvmlDeviceGetArchitecture") or pynvml.NVML_DEVICE_ARCH_AMPERE
        ) < pynvml.NVML_DEVICE_ARCH_AMPERE
        self._power_is_instant = self._has_instant_field or is_older

    def open_energy(self) -> "Gpu":
        """Only a call tells whether a card has a counter: some that should answer "not ready" for ever."""
        for method, call in (("counter", "nvmlDeviceGetTotalEnergyConsumption"), ("power", "nvmlDeviceGetPowerUsage")):
            for _ in range(_PROBE_TRIES):
                if value := self._ask(call):
                    self.method, self._first_mj, self._last_mj = method, value, value
                    return self
                if call in self._lacking:
                    break
                time.sleep(0.02)
        raise Unavailable(f"{self.device} reports neither energy nor power, as on many virtual GPUs")

    def poll(self) -> EnergyReading | None:
        has_power = self._poll_power()
        before_s = self._now_s()
        energy_j = self._poll_counter() if self.method == "counter" else self._integral_j if has_power else None
        now_s = (before_s + self._now_s()) / 2
        if energy_j is None:
            if now_s - self._answered_s > _SILENT_MOST_S[self.method]:
                raise Unavailable(f"its sensor gave no answer for {now_s - self._answered_s:.0f} s")
            return None
        self._answered_s = now_s
        if has_power and self._power:
            return EnergyReading(now_s, energy_j, self._integral_j, self._power[0], self._power_is_instant)
        return EnergyReading(now_s, energy_j)

    def conditions(self) -> Conditions:
        utilization = self._ask("nvmlDeviceGetUtilizationRates")
        bits = self._ask("nvmlDeviceGetCurrentClocksEventReasons")
        if bits is None:  # Its name in drivers before 535.
            bits = self._ask("nvmlDeviceGetCurrentClocksThrottleReasons")
        return {
            "utilization": None if utilization is None else utilization.gpu / 100,
            "temperature_c": self._ask("nvmlDeviceGetTemperature", pynvml.NVML_TEMPERATURE_GPU),
            "sm_clock_mhz": self._ask("nvmlDeviceGetClockInfo", pynvml.NVML_CLOCK_SM),
            "sm_clock_max_mhz": self._ask("nvmlDeviceGetMaxClockInfo", pynvml.NVML_CLOCK_SM),
            "power_limit_w": _watts(self._ask("nvmlDeviceGetEnforcedPowerLimit")),
            "default_power_limit_w": _watts(self._ask("nvmlDeviceGetPowerManagementDefaultLimit")),
            "throttle": None if bits is None else ",".join(name for bit, name in _THROTTLE_BITS.items() if bits & bit),
        }

    def pids(self) -> list[int]:
        """Of the processes that compute on it, as the host numbers them. Empty where the driver does not tell."""
        return [process.pid for process in self._ask("nvmlDeviceGetComputeRunningProcesses") or ()]

    def neighbours(self, our_pids: Collection[int]) -> Neighbours:
        pids = set(self.pids())
        if not pids:  # We are on it, so the driver keeps its list from us.
            return Neighbours()
        # In a container, NVML may give the host's numbers. One of them is ours, and nothing says which.
        knows_us = not pids.isdisjoint(our_pids)
        processes = len(pids.difference(our_pids)) if knows_us else len(pids) - 1
        if not processes:
            self._sampled_us = int(time.time() * 1e6)
            return Neighbours(0, 0, 0.0)
        if (shares := self._busy_shares()) is None:
            return Neighbours(processes)
        others = [share for pid, share in shares.items() if pid in pids and not (knows_us and pid in our_pids)]
        if knows_us:
            return Neighbours(processes, len(others), min(1.0, sum(others)))
        return Neighbours(processes, max(0, len(others) - 1))

    def _busy_shares(self) -> dict[int, float] | None:
        """By pid, of those that ran kernels since the last call. None where the driver has no sample."""
        percents: dict[int, list[int]] = defaultdict(list)
        for sample in self._ask("nvmlDeviceGetProcessUtilization", self._sampled_us) or ():
            percents[sample.pid].append(sample.smUtil)
            self._sampled_us = max(self._sampled_us, sample.timeStamp)
        return {pid: fmean(each) / 100 for pid, each in percents.items() if any(each)} if percents else None

    def nvlink_bytes(self) -> tuple[int, int] | None:
        """Sent and received, over all links."""
        fields = self._ask(
            "nvmlDeviceGetFieldValues", [(_NVLINK_SENT_KIB, _ALL_LINKS), (_NVLINK_RECEIVED_KIB, _ALL_LINKS)]
        )
        # The call succeeds if any one field does.
        if fields is None or any(field.nvmlReturn != pynvml.NVML_SUCCESS for field in fields):
            return None
        return fields[0].value.ullVal * KIB, fields[1].value.ullVal * KIB

    def _poll_counter(self) -> float | None:
        now_mj = self._ask("nvmlDeviceGetTotalEnergyConsumption")
        if now_mj is None:
            return None
        if now_mj < self._last_mj:
            raise Unavailable("its counter went backwards, as after a reload of the driver")
        self._last_mj = now_mj
        return float(now_mj - self._first_mj) / 1000

    def _instant_mw(self) -> int | None:
        fields = self._ask("nvmlDeviceGetFieldValues", [_INSTANT_POWER_MW])
        return fields[0].value.uiVal if fields and fields[0].nvmlReturn == pynvml.NVML_SUCCESS else None

    def _poll_power(self) -> bool:
        power_mw = self._instant_mw() if self._has_instant_field else self._ask("nvmlDeviceGetPowerUsage")
        if power_mw is None:
            return False
        now_s, power_w = self._now_s(), power_mw / 1000
        before_s, before_w = self._power or (now_s, power_w)
        if self.method == "power" and now_s - before_s > _SILENT_MOST_S["power"] * 5:
            raise Unavailable(f"its power went unread for {now_s - before_s:.0f} s")
        self._integral_j = (self._integral_j or 0.0) + (now_s - before_s) * (before_w + power_w) / 2
        self._power = (now_s, power_w)
        return True

    def _ask(self, call: str, *args: object) -> Any:
        """None where the driver lacks the call or is not ready."""
        if call in self._lacking or not hasattr(pynvml, call):
            return None
        try:
            return getattr(pynvml, call)(self._handle, *args)
        except pynvml.NVMLError as error:
            if error.value in _LOST:
                raise Unavailable(f"the GPU was lost ({_text(error)})") from None
            if error.value in _LACKING:
                self._lacking.add(call)
            return None


def _watts(power_mw: int | None) -> float | None:
    return None if power_mw is None else power_mw / 1000


def _text(error: "pynvml.NVMLError") -> str:
    return f"NVML error {error.value}"


def _start() -> None:
    # Never shut down: the count is shared with other libraries, and a sensor thread may outlive its run.
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            raise Unavailable("NVIDIA's driver library, libnvidia-ml.so.1, is not installed") from None
        raise Unavailable(f"NVML does not start ({_text(error)}); check that nvidia-smi works") from None


def gpu_count() -> int:
    _start()
    try:
        return int(pynvml.nvmlDeviceGetCount())
    except pynvml.NVMLError as error:
        raise Unavailable(f"NVML cannot count the GPUs ({_text(error)})") from None


def gpu_at(index: int) -> Gpu:
    _start()
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        return Gpu(handle, shared=_is_sliced(handle))
    except pynvml.NVMLError as error:
        raise Unavailable(f"NVML cannot open GPU {index} ({_text(error)}); `nvidia-smi -L` lists them") from None


def gpu_with(uuid: str | None) -> Gpu:
    """By UUID, never by index: CUDA and NVML number the cards differently. torch gives it without a prefix."""
    if uuid is None:
        raise Unavailable("this torch gives no GPU UUID; upgrade it, or pass CofEnergy(gpu_indices=[...])")
    _start()
    for prefix in ("GPU-", "MIG-"):
        try:
            handle = pynvml.nvmlDeviceGetHandleByUUID(prefix + uuid.removeprefix(prefix))
            if prefix == "MIG-":  # A slice has no sensor of its own.
                return Gpu(pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle), shared=True)
            return Gpu(handle, shared=_is_sliced(handle))
        except pynvml.NVMLError:
            continue
    raise Unavailable(f"NVML knows no GPU with the UUID {uuid}; pass CofEnergy(gpu_indices=[...])")


def _is_sliced(handle: object) -> bool:
    try:
        return bool(pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE)
    except pynvml.NVMLError:
        return False
