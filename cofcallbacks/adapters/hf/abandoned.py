"""Closes the segments that transformers left open.

An error in an epoch passes through our wrappers, which close the segment at once. One raised elsewhere, such as in a
stand-alone evaluation, passes nothing of ours. Its segment is closed at any Trainer's next call, or at exit.
"""

import atexit
import os
import sys
import threading
import weakref

from cofcallbacks.adapters.hf import private
from cofcallbacks.errors import CofError
from cofcallbacks.recording.failure import causes
from cofcallbacks.recording.recording import Recording


def _recent_errors() -> list[BaseException]:
    """Python keeps an uncaught error in `last_value`. A retry may also be running inside the `except` block."""
    return [*causes(sys.exc_info()[1]), *causes(getattr(sys, "last_value", None))]


class _Call:
    """Refers weakly to the Trainer: a script that caught an out-of-memory error wants it freed."""

    def __init__(self, recording: Recording, trainer: object, evaluation: private.Evaluation | None) -> None:
        self.recording = recording
        self.trainer = weakref.ref(trainer)
        self.evaluation = evaluation
        self._older_errors = {id(error) for error in _recent_errors()}

    def is_running(self) -> bool:
        if self.recording.thread != threading.get_ident():
            return True
        if self.evaluation:
            return self.evaluation == private.running_evaluation()
        return private.is_training(self.trainer())

    def close(self) -> None:
        errors = (e for e in _recent_errors() if id(e) not in self._older_errors and private.ended_call(e))
        error = next(errors, CofError("the Trainer stopped early, on an error that the script caught"))
        self.recording.close(error, abandoned=True)


_calls: list[_Call] = []
os.register_at_fork(after_in_child=_calls.clear)


def follow(recording: Recording, trainer: object, evaluation: private.Evaluation | None) -> None:
    _calls.append(_Call(recording, trainer, evaluation))


def close_abandoned(restarting: object) -> None:
    """`restarting`: a Trainer that begins anew, as auto_find_batch_size does within one call of train()."""
    for call in list(_calls):
        restarts = restarting is not None and call.trainer() is restarting
        if call.recording.active and (restarts or not call.is_running()):
            call.close()
        if not call.recording.active:
            _calls.remove(call)


@atexit.register
def _close_at_exit() -> None:
    for call in _calls:
        if call.recording.active:
            call.close()
