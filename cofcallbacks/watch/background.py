"""Work that reads whole records, kept away from the screen and from the training.

It has a process of its own: that can run at a low priority, and can be ended in the middle of a DuckDB query.
"""

import contextlib
import multiprocessing
import os
import signal
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Generic, TypeVar

from cofcallbacks.errors import describe

Question = TypeVar("Question")
Answer = TypeVar("Answer")

_CPU_SHARE = 0.05
_NICENESS = 10
_PAUSE_LEAST_S = 2.0


def _serve(work: Callable[[Question], Answer], own_end: Connection, other_end: Connection) -> None:
    other_end.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with contextlib.suppress(EOFError, OSError):  # The watcher has gone.
        while True:
            question, is_urgent = own_end.recv()
            if not is_urgent:
                os.nice(max(0, _NICENESS - os.nice(0)))
            start_s = time.process_time()
            try:
                answer, problem = work(question), None
            except Exception as error:
                answer, problem = None, describe(error)
            own_end.send((answer, problem, time.process_time() - start_s))


class Background(Generic[Question, Answer]):
    """It forks, so make it before this process has run a query."""

    def __init__(self, work: Callable[[Question], Answer]) -> None:
        # The latest question that was answered. Where the work raised, there is a problem and no answer.
        self.answered: Question | None = None
        self.answer: Answer | None = None
        self.problem: str | None = None
        self._open: list[Question] = []
        self._due_s = 0.0
        context = multiprocessing.get_context("fork")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(work, far_end, self._pipe), daemon=True)
        self._process.start()
        far_end.close()

    def keep_up(self, question: Question, hurries_if_new: bool = False) -> None:
        """Takes an answer that has come, and asks again once the work has rested for long enough."""
        if self._open and self._pipe.poll():
            self._receive()
        if not self._open and (time.monotonic() >= self._due_s or (hurries_if_new and question != self.answered)):
            self._ask(question, is_urgent=False)

    def wait_for(self, question: Question) -> None:
        if self._open:
            self._receive()
        self._ask(question, is_urgent=True)
        self._receive()

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def _ask(self, question: Question, is_urgent: bool) -> None:
        self._open.append(question)
        with contextlib.suppress(OSError):  # Receiving will tell.
            self._pipe.send((question, is_urgent))

    def _receive(self) -> None:
        try:
            answer, problem, cpu_s = self._pipe.recv()
        except (EOFError, OSError):
            answer, problem, cpu_s = None, "the process that read it was ended, perhaps for lack of memory", 0.0
        self.answered, self.answer, self.problem = self._open.pop(), answer, problem
        self._due_s = time.monotonic() + max(_PAUSE_LEAST_S, cpu_s / _CPU_SHARE - cpu_s)
