"""CofProfiler's part: one window, at the steps that the script names."""

import math
import os

from cofcallbacks.probes.profile.window import ProfileWindow
from cofcallbacks.recording.probe import Probe

_NOT_BY_DEFAULT = "a profiler can slow the rest of a GPU's run; for durations, pass CofComm(durations=True)"


class ProfileProbe(Probe):
    name = "profile"
    wake_step: float = 0
    on_host_only = False

    def __init__(self, skip_steps: int, steps: int) -> None:
        self._skip_steps = skip_steps
        self._steps = steps
        self._window: ProfileWindow | None = None

    def start(self) -> None:
        is_fit = self.context.job.stage == "fit"
        if self.on_host_only and self.context.job.device.profiler_activity:
            self.wake_step = math.inf
            self.context.out.lack(self.name, _NOT_BY_DEFAULT)
            return
        is_in_the_script = not self.implied and self.name not in os.environ.get("COF_PROVIDERS", "").split(",")
        remedy = "lower CofProfiler(skip_steps=...)" if is_in_the_script else "train for more steps"
        too_short = f"no step after the first {self._skip_steps} was recorded; {remedy}"
        self.context.out.lack(self.name, too_short if is_fit else "only training steps are profiled")

    def wake(self, step: int) -> None:
        if self._window is None:
            first_step = step + self._skip_steps
            self._window = ProfileWindow(self.context, first_step, self._steps, has_modules=not self.implied)
        self.wake_step = self._window.wake(step)
        self.watching = self._window.is_on
        self._note_outcome(self._window)

    def boundary(self, ended: str, entering: str) -> None:
        if self._window:
            self._window.boundary(ended, entering)

    def loops_ended(self) -> None:
        if self._window:
            self._window.end()

    def finish(self, status: str) -> None:
        if self._window:
            self._note_outcome(self._window)
            if self._window.is_on:
                self.context.out.lack(self.name, "the run stopped while it was being profiled")

    def release(self) -> None:
        if self._window:
            self._window.release()

    def _note_outcome(self, window: ProfileWindow) -> None:
        if window.has_rows or window.why_lost:
            self.context.out.lack(self.name, window.why_lost)
