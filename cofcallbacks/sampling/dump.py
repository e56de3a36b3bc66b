"""The stacks of another process's threads, at one moment. py-spy reads them from outside, and never pauses it."""

import json
import signal
import subprocess
import tempfile
import time
from typing import IO, NamedTuple

from cofcallbacks.errors import Unavailable
from cofcallbacks.sampling import leave
from cofcallbacks.sampling.frame import Frame, Stack
from cofcallbacks.sampling.places import is_sound
from cofcallbacks.sampling.spy import failure_in, find_program

_WAIT_S = 10.0


class Thread(NamedTuple):
    name: str
    is_main: bool
    stack: Stack


def threads_of(pid: int) -> list[Thread]:
    """The main thread first."""
    command = [find_program(), "dump", "--pid", str(pid), "--json", "--nonblocking", "--full-filenames"]
    # No pipe: a loader that forks meanwhile would keep it open.
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as messages:
        has_failed = _run(command, output, messages)
        output.seek(0)
        messages.seek(0)
        if has_failed:
            raise Unavailable(failure_in(messages.read().decode(errors="replace")))
        dumped = json.load(output)
    threads = []
    for thread in dumped:
        frames = (Frame(f["filename"], f["line"], f["name"].rpartition(".")[2]) for f in reversed(thread["frames"]))
        stack = tuple(filter(is_sound, frames))
        # After a fork, Python still has the thread's old id.
        is_main = thread["os_thread_id"] == pid or thread["thread_name"] == "MainThread" or len(dumped) == 1
        threads.append(Thread(thread["thread_name"] or "", is_main, stack))
    return sorted(threads, key=lambda thread: not thread.is_main)


def _run(command: list[str], output: IO[bytes], messages: IO[bytes]) -> int:
    if (spawner := leave.reader()) is None:
        try:
            return subprocess.run(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=messages, env={}, timeout=_WAIT_S
            ).returncode
        except (OSError, subprocess.TimeoutExpired) as error:
            raise Unavailable(f"py-spy could not be run: {error}") from None
    pid, deadline_s = spawner.start(command, [output.fileno(), messages.fileno()]), time.monotonic() + _WAIT_S
    while (exit_code := spawner.poll(pid, signal.SIGKILL if time.monotonic() > deadline_s else 0)) is None:
        time.sleep(0.01)
    return exit_code
