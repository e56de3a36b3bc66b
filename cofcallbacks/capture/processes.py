"""Ending everything that a command started."""

import contextlib
import ctypes
import os
import time
from collections.abc import Callable, Collection

import psutil

_PR_SET_CHILD_SUBREAPER = 36
GRACE_S = 5.0


def adopt_orphans() -> None:
    """Descendants whose parents die become our children, in whatever session they are, so none can slip away."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def children() -> list[int]:
    return [child.pid for child in psutil.Process().children()]


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def _descendants(spared: Collection[int]) -> list[psutil.Process]:
    found = []
    for child in psutil.Process().children():
        if child.pid not in spared:
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [child, *child.children(recursive=True)]
    return found


def _signal_until_gone(send: Callable[[psutil.Process], None], spared: Collection[int], wait_s: float) -> bool:
    deadline_s = time.monotonic() + wait_s
    told: set[psutil.Process] = set()
    while alive := [process for process in _descendants(spared) if _is_alive(process)]:
        if time.monotonic() > deadline_s:
            return False
        for process in set(alive) - told:
            with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                send(process)
        told.update(alive)
        time.sleep(0.02)
    return True


def end_descendants(spared: Collection[int] = ()) -> None:
    """SIGTERM, a grace, then SIGKILL. Returns when they are gone, since until then they hold their GPUs."""
    if not _signal_until_gone(psutil.Process.terminate, spared, GRACE_S):
        _signal_until_gone(psutil.Process.kill, spared, 12 * GRACE_S)


def reap_orphans(spared: Collection[int]) -> None:
    """Collect the adopted children that have ended. `spared` are those that somebody else will wait for."""
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)) and ended.si_pid not in spared:
            os.waitpid(ended.si_pid, 0)
