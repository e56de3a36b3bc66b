"""The one list of what `cof run -p` and a sweep can have measured inside the process."""

import os
import pkgutil
from collections.abc import Callable
from functools import partial

from cofcallbacks.callbacks.base import CofCallback
from cofcallbacks.callbacks.public import CofComm, CofEnergy, CofMem, CofProfiler, CofStacks, CofTimer
from cofcallbacks.errors import is_disabled
from cofcallbacks.recording.probe import Probe


class CofProbe(CofCallback):
    """For a probe without options. It is named, not imported, since `cof list` must not load torch."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self.path = path

    def probes(self) -> list[Probe]:
        return [pkgutil.resolve_name(self.path)()]

    def is_covered_by(self, callback: object) -> bool:
        return isinstance(callback, CofProbe) and callback.path == self.path


def _comm() -> CofComm:
    # Nsight holds the GPU's one tracing interface, so collectives cannot be profiled beside it.
    return CofComm(durations=False if is_wanted("nsys") else None)


# By name: the callback, and what it gives.
PROVIDERS: dict[str, tuple[Callable[[], CofCallback], str]] = {
    "time": (CofTimer, "phases, samples and tokens"),
    "mem": (CofMem, "MA, MM, MR and their split"),
    "energy": (CofEnergy, "joules, from NVML and RAPL"),
    "stacks": (CofStacks, "each phase's costliest lines, from py-spy"),
    "profile": (CofProfiler, "operators, kernels and a Chrome trace"),
    "comm": (_comm, "every collective"),
    "callgrind-steps": (
        partial(CofProbe, "cofcallbacks.probes.tools:CallgrindProbe"),
        "instructions and calls by function, from the first step to the last",
    ),
    "nsys": (
        partial(CofProbe, "cofcallbacks.probes.tools:NvtxProbe"),
        "an Nsight Systems report, with phases as NVTX ranges",
    ),
}


def is_wanted(name: str) -> bool:
    return not is_disabled() and name in os.environ.get("COF_PROVIDERS", "").split(",")


def provided() -> list[CofCallback]:
    return [make() for name, (make, _) in PROVIDERS.items() if is_wanted(name)]
