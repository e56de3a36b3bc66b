"""Hooks torch for as long as a loop is followed, guards what the hooks do, and stands back for a trainer.

`cof run` starts one in every process that imports torch. So all that measures loads only at the first event.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from threading import get_ident
from typing import TYPE_CHECKING, Any

from cofcallbacks.adapters.loop import private
from cofcallbacks.adapters.loop.hooks import End, Hooks
from cofcallbacks.adapters.loop.targets import Event
from cofcallbacks.errors import give_up, log
from cofcallbacks.recording.bystanders import bystanders
from cofcallbacks.schema import PREDICT, TEST, VALIDATION
from cofcallbacks.store.paths import timed_record

if TYPE_CHECKING:
    from cofcallbacks.adapters.loop.listener import Listener
    from cofcallbacks.recording.job import Job
    from cofcallbacks.recording.recording import Recording
    from cofcallbacks.recording.start import Source

_THREADS, _OTHER_THREAD = "threads", "a second thread trains too, and its steps are not seen"
_SPANS = {"validate": VALIDATION, "evaluate": VALIDATION, "test": TEST, "predict": PREDICT}


class Watch:
    def __init__(
        self,
        sources: Callable[[], Sequence[Source]],
        started_s: float | None,
        folder: str | None = None,
        writer: object = None,
        settings: dict[str, object] | None = None,
    ) -> None:
        self._sources, self._started_s, self._folder, self._writer = sources, started_s, folder, writer
        self._settings = settings or {}
        self._hooks = Hooks(self._hear, self._updated)
        self._calls = self._hooks.model_calls
        self._thread: int | None = None
        # Within a fetch, a backward pass or a checkpoint, whatever else is called is part of it.
        self._is_busy = False
        self._has_ended = False
        # A trainer's, where one has recorded in our place.
        self.trainers_recording: Recording | None = None

    @cached_property
    def listener(self) -> Listener:
        from cofcallbacks.adapters.loop.listener import Listener

        folder = self._folder or str(timed_record())
        return Listener(self._sources, folder, self._writer, self._settings, self._started_s)

    @property
    def recording(self) -> Recording | None:
        return self.listener.recording if "listener" in vars(self) else None

    @property
    def is_listening(self) -> bool:
        return self._thread == get_ident()

    def begin(self) -> None:
        outer = bystanders[-1] if bystanders else None
        if isinstance(outer, Watch):
            # Under `cof run`, the script has begun a recording of its own.
            earlier_s = outer._stand_back()
            self._started_s = time.perf_counter() - earlier_s if earlier_s else None
        bystanders.append(self)
        self.guard(self._listen)

    def end(self, error: BaseException | None) -> None:
        if self in bystanders:
            bystanders.remove(self)
        self.catch_up()
        self._stop_for_good()
        if self.recording:
            self.listener.close(error)

    def record_use_of_a_gpu(self) -> None:
        """Of a script that has called no model. The launcher knows the host's peak of memory, but not a GPU's."""
        from cofcallbacks.devices.choice import in_use

        if not self._has_ended and self.recording is None and in_use().type != "cpu":
            self.guard(self.listener.start, None)

    def guard(self, call: Callable[..., End | None], *args: object) -> End | None:
        """After a fault of ours, torch is as it was, and the training goes on."""
        try:
            return call(*args)
        except Exception as error:
            self._stop_for_good()
            if (recording := self.recording) and recording.active:
                recording.switch_off(error)
            else:
                give_up("recording", error)
            return None

    def catch_up(self) -> None:
        if (optimizer := self._hooks.traced_update) is not None:
            self._hooks.traced_update = None
            if self.recording and self.listener.adapter:
                self.guard(self.listener.adapter.updated_unseen, optimizer)

    def make_way(self, job: Job) -> float:
        job.default_record = self._folder or job.default_record
        if job.stage != "fit" and (recording := self.recording) and recording.active and self.listener.is_training:
            return 0.0  # The loop has a trainer evaluate its model, and will go on.
        earlier_s = self._stand_back()
        return earlier_s if self._settings.get("automatic") else 0.0

    def follow(self, recording: Recording) -> None:
        if self._has_ended:
            self.trainers_recording = recording
        elif self.is_listening and (own := self.recording):
            self._stop_listening()
            own.guard(own.timeline.begin_span, _SPANS[recording.job.stage])
            recording.patches.on_undo(partial(self.guard, self._listen))
            recording.patches.on_undo(partial(own.guard, own.timeline.end_span))

    def name_phase(self, name: str) -> None:
        if self.is_listening and not self._is_busy:
            self.catch_up()
            self.guard(self._name_phase, name)

    def leave_process(self) -> None:
        self._stop_for_good()
        vars(self).pop("listener", None)

    def _stand_back(self) -> float:
        """For good. Returns the seconds so far, if no record has them."""
        recording, had_ended = self.recording, self._has_ended
        is_unrecorded = not had_ended and not (recording and recording.record.was_opened)
        self._stop_for_good()
        if recording and not had_ended:
            self.guard(self.listener.stop)
        return time.perf_counter() - self._started_s if is_unrecorded and self._started_s else 0.0

    def _listen(self) -> None:
        if not self._has_ended:
            self._thread, self._is_busy, self._calls.is_deaf = get_ident(), False, False
            self._hooks.install()

    def _stop_listening(self) -> None:
        self._thread = None
        self._hooks.undo()

    def _stop_for_good(self) -> None:
        self._has_ended = True
        self._stop_listening()

    def _name_phase(self, name: str) -> None:
        if self.recording is None:
            self.listener.start(None)
        if self.listener.adapter and not self._calls.is_deaf:
            self.listener.adapter.phase(name)

    def _hear(self, event: Event, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        if self._is_busy or (self._thread != get_ident() and not self._moves_to_this_thread(event, kwargs)):
            return None
        self.catch_up()
        if event == "new_job":
            return self.guard(self._begin_anew)
        end = self.guard(self.listener.hear, event, args, kwargs)
        if event == "update":
            return None
        was_deaf, self._calls.is_deaf = self._calls.is_deaf, True
        # A scaler and a clipping function call the optimizer, or each other.
        self._is_busy = event not in ("call", "scaled_update")
        return partial(self._ended, end, was_deaf)

    def _begin_anew(self) -> None:
        """Hydra's multirun trains one configuration after the other in one process."""
        if self._settings.get("automatic") and self.recording and self.listener.is_training:
            self.listener.close(None)
            del self.listener
            self._started_s = self._started_s and time.perf_counter()

    def _ended(self, end: End | None, was_deaf: bool, result: object, error: BaseException | None) -> None:
        self._is_busy, self._calls.is_deaf = False, was_deaf
        if self._thread is None:
            return
        if error is not None and not isinstance(error, StopIteration) and (recording := self.recording):
            recording.remember_place(error)
        if end:
            self.guard(end, result, error)

    def _updated(self, optimizer: object) -> None:
        if self.is_listening and self.recording and (adapter := self.listener.adapter):
            self.guard(adapter.updated_in_backward if self._is_busy else adapter.steps.leave_optimizer, optimizer)

    def _moves_to_this_thread(self, event: Event, kwargs: dict[str, Any]) -> bool:
        """A script may train on another thread than the one that began the recording."""
        if self._thread is None or event != "backward" or not private.is_training_backward(kwargs):
            return False
        if self._calls.is_deaf:
            return False
        if self.listener.is_training and (recording := self.recording):
            if _THREADS not in recording.record.status.unmeasured:
                recording.record.lack(_THREADS, _OTHER_THREAD)
                log.warning("cofcallbacks: %s.", _OTHER_THREAD)
            return False
        self._thread = get_ident()
        self.guard(self.listener.start, None, True)
        return self._thread is not None
