"""The rank's side of `cof profile`. Only the writer's thread looks for a request, and until one comes this sleeps."""

import math
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from cofcallbacks.errors import Unavailable, describe, is_strict
from cofcallbacks.masking import mask
from cofcallbacks.probes.profile.window import ProfileWindow
from cofcallbacks.recording.probe import Probe
from cofcallbacks.schema.requests import PROFILED_STEPS_MOST, Answer, Request, RequestFacts
from cofcallbacks.store import requests
from cofcallbacks.store.writer import Place

_ANSWERS_KEPT = 8
_ENDED = "its training has ended, and it makes no more steps"


class RequestProbe(Probe):
    name = "requests"

    def __init__(self) -> None:
        self._waiting: deque[Request] = deque()
        self._window: ProfileWindow | None = None
        self._last_number = 0
        self._facts, self._lock = RequestFacts(), threading.Lock()

    def start(self) -> None:
        self.context.out.publish(self._facts)
        if self.context.job.stage != "fit":
            self._facts.why_closed = "it only evaluates, and makes no training steps"
        elif "nsys" in self.context.beside:
            self._facts.why_closed = "it runs under Nsight Systems, beside which torch's profiler cannot run"
        else:
            self.context.out.at_each_flush(self._look)

    def _look(self, place: Place) -> None:
        """On the writer's thread."""
        request = None if self._facts.why_closed else requests.take(place.part)
        # The file of one that was taken may have been impossible to remove.
        if request and request.number != self._last_number and 0 < request.steps <= PROFILED_STEPS_MOST:
            self._last_number = request.number
            self._waiting.append(request)
            self.context.rouse(self)

    def wake(self, step: int) -> None:
        self.wake_step = math.inf
        if self._window is None and self._waiting:
            request = self._waiting.popleft()
            # Not this step: the modules are watched from one step ahead.
            window = ProfileWindow(self.context, max(request.first_step, step + 1), request.steps, request.number)
            self._window, window.on_saved = window, partial(self._saved, request.number)
        if self._window:
            with self._answering(self._window):
                self.wake_step = self._window.wake(step)
        if self._window is None or self.wake_step == math.inf:
            self._window = None
            self.wake_step = step + 1 if self._waiting else math.inf
        self.watching = self._window is not None and self._window.is_on

    def boundary(self, ended: str, entering: str) -> None:
        if self._window:
            with self._answering(self._window):
                self._window.boundary(ended, entering)

    def loops_ended(self) -> None:
        if self._window:
            with self._answering(self._window):
                self._window.end()
        self.release()

    def release(self) -> None:
        self._waiting.clear()
        window, self._window = self._window, None
        if window:
            window.release()
        if self._facts.why_closed is None:
            # Behind the last trace, so that nobody gives up on one that is still being written.
            self.context.out.save(self._close)

    def _close(self, place: Place) -> None:
        self._facts.why_closed = _ENDED

    @contextmanager
    def _answering(self, window: ProfileWindow) -> Iterator[None]:
        """A window that fails costs one request, and the next is tried afresh."""
        try:
            yield
        except Exception as error:
            if is_strict() and not isinstance(error, Unavailable):
                raise
            window.why_lost = str(error) if isinstance(error, Unavailable) else mask(describe(error))
            window.release()
        if window.why_lost and window.request:
            self._window = None
            self._answer(Answer(window.request, why_not=window.why_lost))

    def _saved(self, number: int, trace: str, first_step: int, last_step: int) -> None:
        self._answer(Answer(number, trace, first_step, last_step))

    def _answer(self, answer: Answer) -> None:
        with self._lock:
            self._facts.answers = (*self._facts.answers, answer)[-_ANSWERS_KEPT:]
