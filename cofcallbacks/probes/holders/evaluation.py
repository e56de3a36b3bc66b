"""Looks at what grows within an evaluation. That has no boundaries, and often frees it all before its end."""

import threading
import time
from collections import deque
from collections.abc import Callable

from cofcallbacks.devices.memory import Memory, MemoryReading
from cofcallbacks.probes.holders.ledger import Ledger, lowest
from cofcallbacks.probes.holders.look import starts_of
from cofcallbacks.probes.holders.roots import frames_from
from cofcallbacks.sampling.frame import frame_of

_INTERVAL_S = 0.02
_READING_SHARE = 0.002
_LOOKS_MOST = 10
# A batch's activations come and go. What is kept raises the lowest of a few readings.
_READINGS = 3
# Evaluations are alike, so what these do not show, later ones will not.
_EVALUATIONS_MOST = 5


class EvaluationWatch:
    """A thread for the length of each evaluation. `on_look` is called on it."""

    def __init__(self, memory: Memory, ledger: Ledger, on_look: Callable[[], None]) -> None:
        self._memory, self._ledger, self._on_look = memory, ledger, on_look
        self._thread: threading.Thread | None = None
        self._ended = threading.Event()
        self._evaluations = 0
        self._looking_s = 0.0
        self.error: Exception | None = None

    def begin(self, model: Callable[[], object], step: int) -> None:
        self._ledger.begin_anew()
        if self._evaluations >= _EVALUATIONS_MOST or not self._wants_looks():
            return
        self._evaluations += 1
        self._ended.clear()
        arguments = (threading.get_ident(), model, step)
        thread = threading.Thread(target=self._watch, args=arguments, name="cof-holders", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # The process may start no more threads, or has no memory for one.
            return
        self._thread = thread

    def end(self) -> float:
        """For how long the looks held the interpreter."""
        thread, self._thread = self._thread, None
        if thread is not None:
            self._ended.set()
            thread.join()
        looking_s, self._looking_s = self._looking_s, 0.0
        return looking_s

    def _wants_looks(self) -> bool:
        return self._ledger.looks < _LOOKS_MOST and not self._ledger.is_sure

    def _watch(self, training_thread: int, model: Callable[[], object], step: int) -> None:
        readings: deque[MemoryReading] = deque(maxlen=_READINGS)
        began_s, interval_s = time.monotonic(), _INTERVAL_S
        try:
            while self._wants_looks() and not self._ended.wait(interval_s):
                from_s = time.thread_time()
                readings.append(self._memory.read())
                # A short evaluation needs its readings close together, and a long one can keep to the budget.
                in_budget_s = (time.thread_time() - from_s) / _READING_SHARE
                interval_s = max(_INTERVAL_S, min(in_budget_s, (time.monotonic() - began_s) / 20))
                if self._ledger.has_risen(level := lowest(readings)):
                    self._look(training_thread, model, level, step)
                    self._looking_s += time.thread_time() - from_s
                    readings.clear()
        except MemoryError:
            return
        except Exception as error:
            self.error = error.with_traceback(None)

    def _look(self, training_thread: int, model: Callable[[], object], level: MemoryReading, step: int) -> None:
        frames = frames_from(frame_of(training_thread))
        self._ledger.look(starts_of(model(), frames), level, step)
        self._on_look()
