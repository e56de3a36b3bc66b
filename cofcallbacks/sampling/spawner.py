"""Starts and ends programs through a process that is not our child, so that the script hears of none of them."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from cofcallbacks.errors import Unavailable

_PROGRAM = Path(__file__).with_name("spawner_main.py")
_ANSWER_WAIT_S = 10.0


class Spawner:
    """Made on the training thread, which so reaps the one child that there is. Then other threads may use it."""

    def __init__(self) -> None:
        self._line, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._line.settimeout(_ANSWER_WAIT_S)
        self._owner, self._turn = os.getpid(), threading.Lock()
        # It gets no variable but what the interpreter may need to load.
        env = {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}
        command, silent = [sys.executable, "-I", "-S", str(_PROGRAM), str(os.getpid())], subprocess.DEVNULL
        try:
            with theirs:
                subprocess.run(command, stdin=theirs.fileno(), stdout=silent, stderr=silent, env=env)
        except OSError as error:
            self._line.close()
            raise Unavailable(f"no process could be started for py-spy: {error}") from None

    @cached_property
    def pid(self) -> int:
        return self._answer() or 0

    def start(self, command: Sequence[str], files: Sequence[int]) -> int:
        """The program's pid. It has `files` as its descriptors from 1 on."""
        return self._ask({"start": command}, files) or 0

    def poll(self, pid: int, signal: int = 0) -> int | None:
        """Its exit status, once: after that it is forgotten."""
        return self._ask({"pid": pid, "signal": int(signal)})

    def close(self) -> None:
        """Whatever still runs is killed."""
        if os.getpid() == self._owner:
            with contextlib.suppress(OSError):
                self._line.shutdown(socket.SHUT_RDWR)
        self._line.close()

    def _ask(self, request: dict[str, object], files: Sequence[int] = ()) -> int | None:
        with self._turn:
            if self.pid:
                with contextlib.suppress(OSError):  # The answer will say so.
                    socket.send_fds(self._line, [json.dumps(request).encode()], files)
            return self._answer()

    def _answer(self) -> int | None:
        try:
            answer: int | str | None = json.loads(self._line.recv(2**16))
        except (OSError, ValueError):
            answer = "the process that starts it has ended"
        if isinstance(answer, str):
            raise Unavailable(f"py-spy could not be run: {answer}")
        return answer
