"""The program that is py-spy's parent. It needs only the standard library, and its stdin is a socket.

It leaves the training's family at once. A script may take any child's end for that of its own helper.
"""

import contextlib
import ctypes
import json
import os
import signal
import socket
import struct
import sys

_PATIENCE_S = 1.0
_SCHED_SETATTR, _TURN_NS = {"x86_64": 314, "aarch64": 274}, 100_000


def _answer(request: dict[str, object], files: list[int], children: set[int]) -> int | None:
    if isinstance(command := request.get("start"), list):
        actions = [(os.POSIX_SPAWN_DUP2, file, number) for number, file in enumerate(files, 1)]
        pid = os.posix_spawn(command[0], command, {}, file_actions=actions, setsigmask=(), setsigdef=(signal.SIGINT,))
        children.add(pid)
        return pid
    pid, number = int(str(request["pid"])), int(str(request["signal"]))
    if number:
        os.kill(pid, number)  # It has not been reaped, so the pid is still its own.
    ended, status = os.waitpid(pid, os.WNOHANG)
    children.discard(ended)
    return os.waitstatus_to_exitcode(status) if ended else None


def _serve(line: socket.socket, training: int, children: set[int]) -> None:
    line.settimeout(_PATIENCE_S)
    line.send(json.dumps(os.getpid()).encode())
    while True:
        try:
            message, files, _, _ = socket.recv_fds(line, 2**16, 3)
        except TimeoutError:
            os.kill(training, 0)  # Its forked workers keep the socket open after it was killed.
            continue
        if not message:
            return
        try:
            answer: object = _answer(json.loads(message), files, children)
        except OSError as error:
            answer = str(error)
        for file in files:
            os.close(file)
        line.send(json.dumps(answer).encode())


def _ask_for_short_turns() -> None:
    """py-spy inherits this. From Linux 6.12 on, they come sooner on a busy CPU. Python has no name for the call."""
    if number := _SCHED_SETATTR.get(os.uname().machine):
        wishes = struct.pack("IIQiIQQQ", 48, os.SCHED_OTHER, 0, os.nice(0), 0, _TURN_NS, 0, 0)
        ctypes.CDLL(None).syscall(ctypes.c_long(number), 0, wishes, 0)


def _main() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if os.fork():
        os._exit(0)
    os.setpgid(0, 0)  # Out of Ctrl-C's reach.
    _ask_for_short_turns()
    children: set[int] = set()
    with contextlib.suppress(OSError):
        _serve(socket.socket(fileno=0), int(sys.argv[1]), children)
    for pid in children:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


if __name__ == "__main__":
    _main()
