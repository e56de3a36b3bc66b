"""For how long a rank may go without progress."""

import os
import re

from cofcallbacks.errors import log
from cofcallbacks.recording.entry import Entry
from cofcallbacks.recording.job import Job
from cofcallbacks.sampling.frame import Stack
from cofcallbacks.schema import OTHER, STEP_PHASES
from cofcallbacks.schema.live import STUCK_AFTER_S, STUCK_AFTER_VARIABLE

_LONGEST_TIMES = 10
_FIRST_TIME_S = 600.0
_COMPILERS = ("/torch/_dynamo/convert_frame", "/torch/_inductor/compile_fx", "/triton/compiler/", "/cpp_extension.py")
_DEBUGGERS = ("/bdb.py", "/pydevd.py")
_COLLECTIVES = "/torch/distributed/"
# What scripts do now and then, and which takes long: an upload, or an evaluation by another program.
_CHORES = ("/subprocess.py", "/socket.py", "/ssl.py", "/http/client.py")
_EPOCH_HOOK = re.compile(r"on_\w*epoch_(start|begin|end)")
# A loop that polls shows a stack or two, and one that computes many.
_STACKS_OF_WORK = 4


def stuck_after_s(job: Job) -> float:
    if text := os.environ.get(STUCK_AFTER_VARIABLE):
        try:
            if float(text) > 0:
                return float(text)
        except ValueError:
            pass
        log.warning("cofcallbacks: %s must be a positive number of seconds, not %r.", STUCK_AFTER_VARIABLE, text)
    return job.stuck_after_s or STUCK_AFTER_S


class Stretch:
    """The time since the last progress, and what the training thread was seen to do in it."""

    def __init__(self, start_s: float, phase: str, is_an_occasion: bool) -> None:
        """`is_an_occasion`: it lies between epochs, or follows a validation or a checkpoint."""
        self.start_s, self.phase, self._is_an_occasion = start_s, phase, is_an_occasion
        self._is_in_a_collective = False
        self.idle_s = self.paused_s = 0.0
        self.compiles = self.is_exempt = False
        self._stacks: set[int] = set()

    def see(self, stack: Stack, is_training: bool) -> None:
        self.compiles |= any(part in frame.file for frame in stack for part in _COMPILERS)
        self.is_exempt = not is_training or any(frame.file.endswith(_DEBUGGERS) for frame in stack)
        self._is_an_occasion |= any(
            frame.file.endswith(_CHORES) or _EPOCH_HOOK.fullmatch(frame.function) for frame in stack
        )
        self._is_in_a_collective = any(_COLLECTIVES in frame.file for frame in stack[-1:])
        if len(self._stacks) < _STACKS_OF_WORK:
            self._stacks.add(hash(stack))

    @property
    def does_new_work(self) -> bool:
        """`other` is whatever the script does, so its turn in each step says nothing of what is rare."""
        is_rare = self._is_an_occasion or len(self._stacks) == _STACKS_OF_WORK
        return self.compiles or (self.phase == OTHER and is_rare and not self._is_in_a_collective)


class Limits:
    def __init__(self, least_s: float) -> None:
        self.least_s = least_s
        self._first_time_s = max(least_s, min(_FIRST_TIME_S, _FIRST_TIME_S * least_s / STUCK_AFTER_S))
        # The step after which each phase first came. A save may be several calls, all of them the first time.
        self._first_steps: dict[str, int] = dict.fromkeys(STEP_PHASES, 0)
        self._longest_s: dict[str, float] = {}

    @property
    def telling_from_s(self) -> float:
        """A shorter stretch changes no limit."""
        return self.least_s / _LONGEST_TIMES

    def learn(self, entry: Entry) -> None:
        for phase in [entry.span, *entry.kept_phases] if entry.span else entry.host_s:
            self._first_steps.setdefault(phase, entry.step - (entry.span is None))

    def add(self, ended: Stretch) -> None:
        if not (ended.compiles or ended.is_exempt):
            self._longest_s[ended.phase] = max(ended.idle_s, self._longest_s.get(ended.phase, 0.0))

    def of(self, stretch: Stretch, steps_done: int | None) -> float | None:
        """`steps_done` is None before the first step has ended, and after the last."""
        if stretch.is_exempt:
            return None
        is_known = steps_done is not None and self._first_steps.get(stretch.phase, steps_done) < steps_done
        least_s = self.least_s if is_known and not stretch.does_new_work else self._first_time_s
        return max(least_s, _LONGEST_TIMES * self._longest_s.get(stretch.phase, 0.0)) + stretch.paused_s
