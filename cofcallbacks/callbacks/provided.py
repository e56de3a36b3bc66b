"""The callbacks that `cof run` and `cof-sweep` ask for."""

import os

from cofcallbacks.callbacks.base import CofCallback
from cofcallbacks.callbacks.public import CofComm, CofEnergy, CofMem, CofProfiler, CofTimer
from cofcallbacks.errors import is_disabled
from cofcallbacks.recording.probe import Probe


class CofNvtx(CofCallback):
    def probes(self) -> list[Probe]:
        from cofcallbacks.probes.tools import NvtxProbe

        return [NvtxProbe()]


class CofCallgrind(CofCallback):
    def probes(self) -> list[Probe]:
        from cofcallbacks.probes.tools import CallgrindProbe

        return [CallgrindProbe()]


_BY_PROVIDER: dict[str, type[CofCallback]] = {
    "time": CofTimer,
    "mem": CofMem,
    "energy": CofEnergy,
    "profile": CofProfiler,
    "comm": CofComm,
    "nsys": CofNvtx,
    "callgrind-steps": CofCallgrind,
}


def provided() -> list[CofCallback]:
    wanted = [] if is_disabled() else os.environ.get("COF_PROVIDERS", "").split(",")
    return [
        # Nsight holds the GPU's one tracing interface, so collectives cannot be profiled beside it.
        CofComm(durations=False) if name == "comm" and "nsys" in wanted else kind()
        for name, kind in _BY_PROVIDER.items()
        if name in wanted
    ]
