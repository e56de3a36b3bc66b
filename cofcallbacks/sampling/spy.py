"""One run of py-spy, which reads a process's stacks from outside and never pauses it."""

import contextlib
import json
import os
import re
import shutil
import signal
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from cofcallbacks.errors import Unavailable
from cofcallbacks.sampling.frame import Frame, Stack
from cofcallbacks.sampling.spawner import Spawner

_STOP_WAIT_S = 1.0
# It ends by itself after this long, should we be unable to end it.
_LONGEST_S = 30
_THREAD = re.compile(r"Thread (\d+)")
_DENIED = "py-spy may not read this process. A container needs --cap-add SYS_PTRACE, and Yama's ptrace_scope under 2"

# Takes a pid, a rate in Hz, and whether only a thread that holds the GIL counts.
NewSpy = Callable[[int, int, bool], "Spy"]


class Sampled(NamedTuple):
    # By the kernel's id of a thread. Where idle threads are sampled, their n-th stacks are of one moment.
    threads: dict[int, list[Stack]]
    duration_s: float


def find_program() -> str:
    if sys.platform != "linux":
        raise Unavailable("stacks are sampled on Linux only")
    folders = [sysconfig.get_path("scripts"), sysconfig.get_path("scripts", "posix_user"), os.environ.get("PATH", "")]
    if program := shutil.which("py-spy", path=os.pathsep.join(folders)):
        return program
    raise Unavailable("py-spy was not found. Install it with: pip install py-spy")


class Spy:
    def __init__(self, spawner: Spawner, program: str, pid: int, rate_hz: int, only_with_gil: bool = False) -> None:
        self.target, self._spawner = pid, spawner
        # Files without a name, and no pipe: a loader that forks meanwhile would keep a pipe open.
        self._output, self._messages = (tempfile.TemporaryFile() for _ in range(2))  # noqa: SIM115
        options = f"--pid {pid} --rate {rate_hz} --duration {_LONGEST_S} --format speedscope --output /proc/self/fd/3"
        flags = f"--nonblocking --full-filenames {'--gil' if only_with_gil else '--idle'}"
        files = [self._messages.fileno(), self._messages.fileno(), self._output.fileno()]
        self._pid = spawner.start([program, "record", *options.split(), *flags.split()], files)
        self._started_s, self._ended_s, self._exit_code = time.perf_counter(), 0.0, 0
        self._hurries = False

    def has_ended(self, after_signal: int = 0) -> bool:
        if not self._ended_s and (exit_code := self._spawner.poll(self._pid, after_signal)) is not None:
            self._ended_s, self._exit_code = time.perf_counter(), exit_code
        return bool(self._ended_s)

    def hurry(self) -> None:
        """Where it must wait for a CPU, it gets one as the training falls asleep, and so sees too much sleep.

        Only for a busy machine: with this priority it takes the training's CPU even where another is idle.
        """
        if not self._hurries and not self._ended_s:
            self._hurries = True
            with contextlib.suppress(OSError):  # Most users have no right to it.
                for thread in Path(f"/proc/{self._pid}/task").iterdir():
                    os.sched_setscheduler(int(thread.name), os.SCHED_FIFO, os.sched_param(1))

    def stop(self, number: int = signal.SIGINT) -> None:
        self.has_ended(after_signal=number)

    def result(self) -> Sampled:
        """Ends it. One that was stopped before it had begun has no samples."""
        stopped_s = self._ended_s or time.perf_counter()
        self.stop()
        while not self.has_ended():
            time.sleep(0.002)
            if time.perf_counter() > stopped_s + _STOP_WAIT_S:
                self.stop(signal.SIGKILL)
        with self._output, self._messages:
            self._messages.seek(0)
            messages, document = self._messages.read().decode(errors="replace"), self._output.read()
        if self._exit_code > 0 and not document:
            raise Unavailable(failure_in(messages))
        return Sampled(_threads(document) if self._exit_code == 0 and document else {}, stopped_s - self._started_s)


def failure_in(messages: str) -> str:
    if re.search("permission denied|not permitted", messages, re.IGNORECASE):
        return _DENIED
    return f"py-spy failed: {' '.join(messages.split())[:200]}"


def _threads(document: bytes) -> dict[int, list[Stack]]:
    content = json.loads(document)
    # From Python 3.11 on it gives qualified names.
    frames = [
        Frame(each["file"] or "", each["line"] or 0, each["name"].rpartition(".")[2])
        for each in content["shared"]["frames"]
    ]
    return {
        int(named[1]): [tuple(map(frames.__getitem__, sample)) for sample in profile["samples"]]
        for profile in content["profiles"]
        if (named := _THREAD.match(profile["name"]))
    }
