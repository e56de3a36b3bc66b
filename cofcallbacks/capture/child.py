"""A command that we started, and the one loop that watches it."""

import contextlib
import math
import os
import signal
import subprocess
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import IO

from cofcallbacks.devices.host_memory import peak_resident_bytes
from cofcallbacks.schema import KIB

_TICK_S = 0.25
# The kernel's counts of a resident size are approximate, so two of the same size may differ.
_SIZES_DIFFER = 1.1

# Gets a signal that came, or None. It answers with why the watch must end, or None.
Reaction = Callable[[signal.struct_siginfo | None], str | None]


class Child:
    """We wait for it ourselves, since Popen drops what the kernel says of its use of resources."""

    def __init__(
        self, command: Sequence[str], env: Mapping[str, str], cwd: str | None = None, log: IO[bytes] | None = None
    ) -> None:
        """Without a `log`, it keeps our terminal and every file that we inherited."""
        stdin = subprocess.DEVNULL if log else None
        self._process = subprocess.Popen(
            command, cwd=cwd, env=env, stdin=stdin, stdout=log, stderr=log, close_fds=log is not None
        )
        self.pid = self._process.pid
        # The peak resident size of the largest process among it and those that it waited for, once it has ended.
        # Linux starts that at our own peak, so it is None unless it is clearly higher.
        self.peak_bytes: int | None = None
        self._inherited_bytes = math.inf
        with contextlib.suppress(OSError, LookupError):
            self._inherited_bytes = _SIZES_DIFFER * peak_resident_bytes()

    def watch(self, signals: Collection[int], polls: Sequence[Callable[[], None]], react: Reaction) -> str | None:
        """Call `polls` and `react` at each of the signals, and a few times a second, until it ends or `react` answers.

        The signals stay blocked afterwards, so that the record is finished whatever arrives.
        """
        awaited = {*signals, signal.SIGCHLD}
        signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
        while not self._has_ended():
            received = signal.sigtimedwait(awaited, _TICK_S)
            if received and received.si_signo == signal.SIGCHLD:
                received = None
            for poll in polls:
                with contextlib.suppress(OSError):  # The command goes on, and so must the watch over it.
                    poll()
            if (received or not self._has_ended()) and (reason := react(received)):
                return reason
        return None

    def send_signal(self, number: int) -> None:
        if not self._has_ended():
            os.kill(self.pid, number)

    def wait(self) -> int:
        """The exit status, or minus the signal that ended it."""
        self._has_ended(options=0)
        return self._process.wait()

    def _has_ended(self, options: int = os.WNOHANG) -> bool:
        if self._process.returncode is None:
            try:
                pid, status, usage = os.wait4(self.pid, options)
            except ChildProcessError:  # Whoever started us had SIGCHLD ignored.
                self._process.wait()
            else:
                if pid:
                    self._process.returncode = os.waitstatus_to_exitcode(status)
                    if usage.ru_maxrss * KIB > self._inherited_bytes:
                        self.peak_bytes = usage.ru_maxrss * KIB
        return self._process.returncode is not None
