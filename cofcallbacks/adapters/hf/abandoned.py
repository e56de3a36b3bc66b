"""Closes the segments that transformers left open.

An error in an epoch passes through our wrappers, which close the segment at once. One raised elsewhere, such as in a
stand-alone evaluation, passes nothing of ours. Its segment is closed at any Trainer's next call, or at exit.
"""

import atexit
import os
import sys
import threading
import weakref
from typing import Any

from cofcallbacks.adapters.hf import private
from cofcallbacks.callbacks.driver import Driver
from cofcallbacks.errors import CofError, give_up
from cofcallbacks.recording.failure import causes


def _recent_errors() -> list[BaseException]:
    """Python keeps an uncaught error in `last_value`. A retry may also be running inside the `except` block."""
    return [*causes(sys.exc_info()[1]), *causes(getattr(sys, "last_value", None))]


class _Call:
    """Refers weakly to the Trainer and its driver: a script that caught an out-of-memory error wants them freed."""

    def __init__(self, driver: Driver, trainer: Any, evaluation: private.Evaluation | None) -> None:
        self.recorder = driver.recorder
        self._number = driver.recorder.calls
        self.trainer = weakref.ref(trainer)
        self.evaluation = evaluation
        self._driver = weakref.ref(driver)
        self._older_errors = {id(error) for error in _recent_errors()}

    @property
    def is_open(self) -> bool:
        return not self.recorder.finished and self.recorder.calls == self._number

    def is_running(self) -> bool:
        if self.recorder.thread != threading.get_ident():
            return True
        if self.evaluation:
            return self.evaluation == private.running_evaluation()
        return private.is_training(self.trainer())

    def close(self) -> None:
        errors = (e for e in _recent_errors() if id(e) not in self._older_errors and private.ended_call(e))
        error = next(errors, CofError("the Trainer stopped early, on an error that the script caught"))
        if driver := self._driver():
            driver.close(error, abandoned=True)
            return
        try:
            self.recorder.finish(error, abandoned=True)
        except Exception as own_error:
            give_up("closing the record", own_error)


_calls: list[_Call] = []
os.register_at_fork(after_in_child=_calls.clear)


def follow(driver: Driver, trainer: Any, evaluation: private.Evaluation | None) -> None:
    _calls.append(_Call(driver, trainer, evaluation))


def close_abandoned(restarting: Any) -> None:
    """`restarting`: a Trainer that begins anew, as auto_find_batch_size does within one call of train()."""
    for call in list(_calls):
        restarts = restarting is not None and call.trainer() is restarting
        if call.is_open and (restarts or not call.is_running()):
            call.close()
        if not call.is_open:
            _calls.remove(call)


@atexit.register
def _close_at_exit() -> None:
    for call in _calls:
        if call.is_open:
            call.close()
