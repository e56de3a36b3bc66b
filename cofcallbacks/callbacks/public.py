"""The callbacks. Each checks its arguments, and names the probes that it adds to the recording."""

import math
from collections.abc import Callable
from typing import Any, Literal

from cofcallbacks.callbacks.base import CofCallback
from cofcallbacks.devices.base import Device
from cofcallbacks.recording.probe import Probe

_SKIP_STEPS, _PROFILED_STEPS = 5, 3


def check(name: str, value: Any, wanted: str, is_right: bool) -> None:
    if not is_right:
        raise ValueError(f"{name} must be {wanted}, not {value!r}.")


def _is_number(value: Any, least: float, kind: Any = int | float) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool) and least <= value < math.inf


def _check_flags(**flags: Any) -> None:
    for name, value in flags.items():
        check(name, value, "True or False", isinstance(value, bool))


def _requests() -> Probe:
    """Every callback brings it, so that `cof profile` works on any job that has a record."""
    from cofcallbacks.probes.profile.requested import RequestProbe

    return RequestProbe()


class CofTimer(CofCallback):
    """Cuts the wall time into phases, and counts samples and tokens.

    Args:
        count_samples: Gives a batch's samples, as an int or a tensor of one element, where the default cannot.
        count_tokens: The same for its tokens, without padding.
        flops_per_step: One rank's FLOPs in a step, for MFU. `"count"` runs torch's FLOP counter over the first step.
        peak_flops: The device's dense peak in FLOP/s, where it is not in our table.
        stuck_after_s: After how long without progress a rank is stuck, in place of 30 s.
        device: Another clock or a simulated GPU, for tests.
    """

    def __init__(
        self,
        *,
        count_samples: Callable[[Any], Any] | None = None,
        count_tokens: Callable[[Any], Any] | None = None,
        flops_per_step: float | Literal["count"] | None = None,
        peak_flops: float | None = None,
        stuck_after_s: float | None = None,
        device: Device | None = None,
    ) -> None:
        super().__init__(device)
        for name, count in (("count_samples", count_samples), ("count_tokens", count_tokens)):
            check(name, count, "a function of the batch", count is None or callable(count))
        is_right = flops_per_step in (None, "count") or _is_number(flops_per_step, 1)
        check("flops_per_step", flops_per_step, 'a positive number or "count"', is_right)
        check("peak_flops", peak_flops, "FLOP/s, such as 989e12", peak_flops is None or _is_number(peak_flops, 1e6))
        is_right = stuck_after_s is None or (_is_number(stuck_after_s, 0) and stuck_after_s > 0)
        check("stuck_after_s", stuck_after_s, "a positive number of seconds", is_right)
        self._options = (count_samples, count_tokens, stuck_after_s)
        self._flops = (flops_per_step, peak_flops)

    def probes(self) -> list[Probe]:
        from cofcallbacks.probes.ageing import AgeingProbe
        from cofcallbacks.probes.flops import FlopsProbe
        from cofcallbacks.probes.host import HostProbe
        from cofcallbacks.probes.recompiles import RecompileProbe
        from cofcallbacks.probes.settings.probe import SettingsProbe
        from cofcallbacks.probes.time import TimeProbe

        causes = [HostProbe(), SettingsProbe(), RecompileProbe(), AgeingProbe()]
        return [TimeProbe(*self._options), FlopsProbe(*self._flops), *causes, _requests()]


class CofMem(CofCallback):
    """Samples MA, MM and MR, names the phase that set the peak, and splits memory by use.

    Args:
        reset_peak: Reset the process's peak at every boundary, so that each phase gets its own. This spoils the
            peak for every other reader.
        snapshot_on_oom: Keep a bounded allocation history on CUDA, and save it when memory runs out.
        device: Another clock or a simulated GPU, for tests.
    """

    def __init__(self, *, reset_peak: bool = False, snapshot_on_oom: bool = False, device: Device | None = None):
        super().__init__(device)
        _check_flags(reset_peak=reset_peak, snapshot_on_oom=snapshot_on_oom)
        self._options = (reset_peak, snapshot_on_oom)

    def probes(self) -> list[Probe]:
        from cofcallbacks.probes.host import HostProbe
        from cofcallbacks.probes.memory import MemoryProbe

        return [MemoryProbe(*self._options), HostProbe(), _requests()]


class CofEnergy(CofCallback):
    """Measures the energy of this rank's GPUs and of the host's CPUs, from a background thread.

    Args:
        gpu_indices: GPUs by NVML index, as `nvidia-smi` numbers them, instead of those that the process trains on.
        carbon_g_per_kwh: Your electricity's carbon intensity. With it, the summary has grams of CO2.
        device: Another clock or a simulated GPU, for tests.
    """

    def __init__(
        self,
        *,
        gpu_indices: list[int] | None = None,
        carbon_g_per_kwh: float | None = None,
        device: Device | None = None,
    ) -> None:
        super().__init__(device)
        is_right = isinstance(gpu_indices, list | tuple | range) and all(_is_number(i, 0, int) for i in gpu_indices)
        check("gpu_indices", gpu_indices, "a list of NVML indices, such as [0, 1]", gpu_indices is None or is_right)
        is_right = carbon_g_per_kwh is None or _is_number(carbon_g_per_kwh, 0)
        check("carbon_g_per_kwh", carbon_g_per_kwh, "a number of 0 or more", is_right)
        self._options = (gpu_indices, carbon_g_per_kwh)

    def probes(self) -> list[Probe]:
        from cofcallbacks.probes.energy import EnergyProbe

        return [EnergyProbe(*self._options), _requests()]


class CofStacks(CofCallback):
    """Samples Python stacks with py-spy, in the loader's workers too, and gives each phase its costliest lines.

    Args:
        device: Another clock or a simulated GPU, for tests.
    """

    def __init__(self, *, device: Device | None = None) -> None:
        super().__init__(device)

    def probes(self) -> list[Probe]:
        from cofcallbacks.probes.stacks.probe import StackProbe

        return [StackProbe(), _requests()]


class CofProfiler(CofCallback):
    """Runs torch.profiler over a few steps, for the `ops` and `kernels` tables and a Chrome trace.

    Args:
        skip_steps: How many of this call's steps pass first, as warm-up.
        steps: How many steps are profiled.
        device: Another clock or a simulated GPU, for tests.
    """

    def __init__(
        self, *, skip_steps: int = _SKIP_STEPS, steps: int = _PROFILED_STEPS, device: Device | None = None
    ) -> None:
        super().__init__(device)
        check("skip_steps", skip_steps, "a whole number of 0 or more", _is_number(skip_steps, 0, int))
        check("steps", steps, "a whole number from 1 to 100", _is_number(steps, 1, int) and steps <= 100)
        self._window = (skip_steps, steps)

    def probes(self) -> list[Probe]:
        from cofcallbacks.probes.profile.planned import ProfileProbe

        return [ProfileProbe(*self._window), _requests()]


class CofComm(CofCallback):
    """Records every collective of the run, from torch's Flight Recorder.

    Args:
        durations: Profile a few steps, as `CofProfiler()` does, to time their collectives. By default only on the
            CPU, since a profiler can slow the rest of a run on a GPU.
        device: Another clock or a simulated GPU, for tests.
    """

    def __init__(self, *, durations: bool | None = None, device: Device | None = None) -> None:
        super().__init__(device)
        _check_flags(**{} if durations is None else {"durations": durations})
        self._durations = durations

    def probes(self) -> list[Probe]:
        import torch.distributed as dist

        from cofcallbacks.probes.comm import CommProbe
        from cofcallbacks.probes.profile.planned import ProfileProbe

        timing = (
            [ProfileProbe(_SKIP_STEPS, _PROFILED_STEPS)]
            if self._durations is not False and dist.is_initialized()
            else []
        )
        for probe in timing:
            probe.implied, probe.on_host_only = True, self._durations is None
        return [*timing, CommProbe(), _requests()]
