"""Tells an outside tool, under which the process runs, what the trainer is doing."""

import math
import os
import subprocess
from collections.abc import Callable

from cofcallbacks.recording.probe import Probe


class NvtxProbe(Probe):
    """Phases as ranges in the vendor's profiler."""

    name = "nsys"
    watching = True
    _end_range: Callable[[], None] | None = None

    def start(self) -> None:
        self.boundary("", self.context.at.phase)

    def boundary(self, ended: str, entering: str) -> None:
        self.release()
        self._end_range = self.context.job.device.begin_range(f"cof/{entering}")

    def release(self) -> None:
        end_range, self._end_range = self._end_range, None
        if end_range:
            end_range()


class CallgrindProbe(Probe):
    """Has callgrind count from the first step to the trainer's end, and not the import of torch."""

    name = "callgrind-steps"
    wake_step: float = 0

    def wake(self, step: int) -> None:
        self.wake_step = math.inf
        self._switch("on")

    def finish(self, status: str) -> None:
        self._switch("off")

    def _switch(self, state: str) -> None:
        command = ["callgrind_control", f"--instr={state}", str(os.getpid())]
        subprocess.run(command, check=True, capture_output=True, timeout=120)
