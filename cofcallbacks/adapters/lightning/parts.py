"""Marks the loader, the model and the metrics within Lightning's evaluations, and within its start-up."""

from functools import partial
from typing import Any

from cofcallbacks.adapters.lightning import private
from cofcallbacks.adapters.lightning.actions import Handler
from cofcallbacks.patching import Method
from cofcallbacks.recording.recording import Recording
from cofcallbacks.schema import LOADER, METRICS, MODEL

_FETCHES = ("val_next", "test_next", "predict_next")
_PASSES = ("Strategy.validation_step", "Strategy.test_step", "Strategy.predict_step")


class Parts:
    def __init__(self, recording: Recording, trainer: Any) -> None:
        self._recording, line = recording, recording.timeline
        self._is_summing_up = False
        self.starts: dict[str, Handler] = dict.fromkeys((*_FETCHES, *_PASSES), line.begin_part)
        self.starts |= dict.fromkeys(("on_validation_epoch_end", "on_test_epoch_end"), self._begin_to_sum_up)
        self.starts |= dict.fromkeys(("on_validation_end", "on_test_end"), self._summed_up)
        self.stops: dict[str, Handler] = dict.fromkeys(_FETCHES, partial(line.end_part, LOADER))
        self.stops |= dict.fromkeys(_PASSES, partial(line.end_part, MODEL))
        for loop, method in private.loader_starts(trainer):
            recording.patches.wrap(loop, method, self._start_loader)

    def _start_loader(self, start: Method, *args: object, **kwargs: object) -> object:
        recording = self._recording
        recording.guard(recording.timeline.begin_part)
        result = start(*args, **kwargs)
        recording.guard(recording.timeline.end_part, LOADER)
        return result

    def _begin_to_sum_up(self) -> None:
        """Each callback's hook is an action of its own, and so is the module's."""
        if not self._is_summing_up:
            self._is_summing_up = True
            self._recording.timeline.begin_part()

    def _summed_up(self) -> None:
        if self._is_summing_up:
            self._is_summing_up = False
            self._recording.timeline.end_part(METRICS)
