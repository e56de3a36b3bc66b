"""Tells an outside tool, under which the process runs, what the trainer is doing."""

import math
import os
import subprocess

import torch

from cofcallbacks.errors import Unavailable
from cofcallbacks.recording.probe import Probe


class NvtxProbe(Probe):
    """Phases as NVTX ranges. Start and end, not push and pop, since phases do not nest with the user's ranges."""

    name = "nsys"
    watching = True
    _range: int | None = None

    def start(self) -> None:
        if self.recorder.job.device.kind != "cuda":
            raise Unavailable("the run uses no CUDA device, so its phases get no NVTX ranges")
        self.boundary("", self.recorder.timeline.phase)

    def boundary(self, ended: str, entering: str) -> None:
        self.release()
        self._range = torch.cuda.nvtx.range_start(f"cof/{entering}")

    def release(self) -> None:
        if self._range is not None:
            torch.cuda.nvtx.range_end(self._range)
            self._range = None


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
