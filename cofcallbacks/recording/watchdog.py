"""The one thread of a process that looks whether its recordings get anywhere. A disk that hangs does not stop it."""

import os
import threading
import time
from collections.abc import Sequence
from typing import Protocol

from cofcallbacks.sampling import leave

_LOOK_INTERVAL_S = 0.5
# A longer sleep means that the whole process stood still, as after Ctrl-Z or on a laptop that was shut.
_PAUSE_FROM_S = 4 * _LOOK_INTERVAL_S


class Watched(Protocol):
    thread: int

    def look(self, paused_s: float, is_innermost: bool) -> None: ...


class Watchdog:
    """Its thread ends once nothing is under way."""

    def __init__(self, under_way: Sequence[Watched]) -> None:
        self._under_way = under_way
        self._lock, self._is_running = threading.Lock(), False
        os.register_at_fork(after_in_child=self._after_fork)

    def start(self) -> None:
        with self._lock:
            if not self._is_running:
                threading.Thread(target=self._run, name="cof-watchdog", daemon=True).start()
                self._is_running = True

    def _after_fork(self) -> None:
        if self._is_running:
            leave.give_after_fork()
        self._lock, self._is_running = threading.Lock(), False

    def _run(self) -> None:
        while True:
            before_s = time.monotonic()
            time.sleep(_LOOK_INTERVAL_S)
            slept_s = time.monotonic() - before_s
            with self._lock:
                self._is_running = bool(self._under_way)
                if not self._is_running:
                    return
            try:
                self._look(slept_s if slept_s > _PAUSE_FROM_S else 0.0)
            except Exception:  # Only under COF_STRICT. The next recording starts another thread.
                self._is_running = False
                raise

    def _look(self, paused_s: float) -> None:
        recordings = list(self._under_way)
        innermost = {recording.thread: recording for recording in recordings}
        for recording in recordings:
            recording.look(paused_s, innermost[recording.thread] is recording)
