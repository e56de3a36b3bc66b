"""The hooks that all our callbacks share. The first of them on a trainer starts one recording for all."""

import atexit
import sys
import time
from collections.abc import Iterable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from cofcallbacks.adapters.hf import private as hf_private
from cofcallbacks.callbacks.late_bases import AnyTrainerCallback
from cofcallbacks.devices.base import Device
from cofcallbacks.errors import InputError, ends_the_process, give_up, is_disabled
from cofcallbacks.recording.probe import Probe
from cofcallbacks.schema import PREDICT, STARTUP, VALIDATION

if TYPE_CHECKING:
    from cofcallbacks.adapters.lightning.adapter import LightningAdapter
    from cofcallbacks.recording.start import Kept

# Lightning skips a hook that is not callable. Leaving these empty ones out earns 50 µs a step.
_UNUSED_HOOKS = dict.fromkeys(
    ("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step", "on_train_batch_end")
)


class CofCallback(AnyTrainerCallback):
    """Holds settings only, so it pickles into spawned workers. The modules that need torch load at the first hook."""

    _evaluation: hf_private.Evaluation | None = None
    # While a cofrecord() has it.
    is_in_a_loop = False

    def __init__(self, device: Device | None = None) -> None:
        super().__init__()
        if device is not None and not isinstance(device, Device):
            raise TypeError(f"device must be a cofcallbacks Device, not {device!r}. Leave it out to use the trainer's.")
        self.device = device

    @cached_property
    def _lightning(self) -> "dict[int, LightningAdapter]":
        """By the trainer's id: a hook may hand the same callbacks to a trainer of its own."""
        return {}

    @cached_property
    def _recordings(self) -> "Kept":
        return {}

    def probes(self) -> list[Probe]:
        raise NotImplementedError

    def is_covered_by(self, callback: object) -> bool:
        """Whether a trainer that has that callback can do without this one."""
        return isinstance(callback, type(self))

    def __getstate__(self) -> dict[str, Any]:
        # Lightning gives each callback its module's `log` and `log_dict`, which would drag the model along.
        of_the_run = ("_lightning", "_recordings", "is_in_a_loop", "log", "log_dict", "on_train_batch_start")
        return {name: value for name, value in vars(self).items() if name not in of_the_run}

    def setup(self, trainer: Any, pl_module: Any, stage: Any) -> None:
        if type(self).__module__.startswith("cofcallbacks."):  # A user's subclass may want them.
            self.__dict__ = _UNUSED_HOOKS | vars(self)
        if _ours(trainer.callbacks)[0] is not self or is_disabled():
            return
        if (running := self._lightning.get(id(trainer))) and running.recording.active:
            running.inner_calls += 1
            return
        from cofcallbacks.adapters.lightning.adapter import LightningAdapter
        from cofcallbacks.adapters.lightning.job import describe_job
        from cofcallbacks.recording.start import start

        describe = partial(describe_job, trainer, getattr(stage, "value", stage))
        if recording := start(describe, _ours(trainer.callbacks), self._recordings):
            adapter = self._lightning[id(trainer)] = LightningAdapter(recording, trainer)
            recording.guard(adapter.attach, self)

    def teardown(self, trainer: Any, pl_module: object, stage: object) -> None:
        if (adapter := self._lightning.get(id(trainer))) and adapter.inner_calls:
            adapter.inner_calls -= 1
        elif adapter:
            self._lightning.pop(id(trainer)).end(None)

    def on_exception(self, trainer: Any, pl_module: object, exception: BaseException) -> None:
        if adapter := self._lightning.pop(id(trainer), None):
            adapter.end(exception)
        elif _ours(trainer.callbacks)[:1] == [self] and pl_module is not None and not is_disabled():
            from cofcallbacks.adapters.lightning.job import describe_job
            from cofcallbacks.recording.unrecorded import record_failure

            record_failure(lambda: describe_job(trainer, trainer.state.fn.value), exception)

    def on_after_optimizer_step(self, **kwargs: object) -> None:
        """The first call that Fabric makes of a callback, and the only one. By then a step has gone unseen."""
        if not self.is_in_a_loop and not is_disabled():
            name = type(self).__name__
            raise InputError(
                f"Fabric does not tell its callbacks of the loop, so {name} would record nothing. Take it out of "
                f"Fabric(callbacks=...), and put `with cofcallbacks.cofrecord(callbacks=[{name}()]):` around the loop."
            )

    def on_init_end(self, args: object, state: object, control: object, **kwargs: object) -> None:
        hf_private.keep_records_off_the_hub()

    def on_train_begin(self, args: object, state: object, control: object, **kwargs: object) -> None:
        self._start_in_transformers(None)

    def on_prediction_step(self, args: object, state: object, control: object, **kwargs: object) -> None:
        evaluation = hf_private.running_evaluation()
        if evaluation and evaluation != self._evaluation:
            self._evaluation = evaluation
            self._start_in_transformers(evaluation)

    def _start_in_transformers(self, evaluation: hf_private.Evaluation | None) -> None:
        if is_disabled():
            return
        from cofcallbacks.adapters.hf import abandoned
        from cofcallbacks.adapters.hf.adapter import HfAdapter
        from cofcallbacks.adapters.hf.job import describe_job
        from cofcallbacks.recording.start import start

        try:
            hf_private.keep_records_off_the_hub()
            trainer = hf_private.calling_trainer()
            callbacks = trainer.callback_handler.callbacks
            if _ours(callbacks)[:1] != [self] or (evaluation and hf_private.is_training(trainer)):
                return
        except Exception as error:
            give_up("recording", error)
            return
        abandoned.close_abandoned(restarting=trainer)
        stage, first, earlier_s = "fit", STARTUP, 0.0
        if evaluation:
            stage, first = evaluation.method, VALIDATION if evaluation.method == "evaluate" else PREDICT
            earlier_s = max(0.0, time.time() - evaluation.started_s)
        describe = partial(describe_job, trainer, stage)
        if recording := start(describe, _ours(callbacks), self._recordings, first, earlier_s):
            recording.guard(HfAdapter(recording, trainer).attach)
            abandoned.follow(recording, trainer, evaluation)


@atexit.register
def _record_the_last_error() -> None:
    """transformers has no hook for errors, and none before a call's first batch is done."""
    error = getattr(sys, "last_value", None)
    if error is None or is_disabled() or not (call := hf_private.ended_call(error)):
        return
    from cofcallbacks.adapters.hf import job as hf_job
    from cofcallbacks.recording import unrecorded

    trainer, stage = call
    if ends_the_process(error) and _ours(trainer.callback_handler.callbacks):
        unrecorded.record_failure(partial(hf_job.describe_job, trainer, stage), error)


def _ours(callbacks: Iterable[object]) -> list[CofCallback]:
    return [callback for callback in callbacks if isinstance(callback, CofCallback)]
