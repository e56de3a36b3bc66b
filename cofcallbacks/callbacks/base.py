"""The hooks that all our callbacks share. The first of them on a trainer starts one recording for all."""

import atexit
import os
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from cofcallbacks.adapters.hf import private as hf_private
from cofcallbacks.callbacks.late_bases import AnyTrainerCallback
from cofcallbacks.devices.base import Device
from cofcallbacks.errors import give_up, is_disabled
from cofcallbacks.recording.probe import Probe
from cofcallbacks.schema import PREDICT, STARTUP, VALIDATION

if TYPE_CHECKING:
    from cofcallbacks.adapters.lightning.adapter import LightningDriver
    from cofcallbacks.callbacks.driver import Driver
    from cofcallbacks.recording.job import Job
    from cofcallbacks.recording.recording import Recorder

SomeDriver = TypeVar("SomeDriver", bound="Driver")

# As for an ensemble, whose models take turns to predict.
_RECORDINGS_KEPT_MOST = 16

# Lightning skips a hook that is not callable. Calling even an empty one costs 2 µs at every step.
_UNUSED_HOOKS = dict.fromkeys(
    ("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step", "on_train_batch_end")
)


class CofCallback(AnyTrainerCallback):
    """Holds settings only, so it pickles into spawned workers. The modules that need torch load at the first hook."""

    # By the trainer's id: a hook may hand the same callbacks to a trainer of its own.
    _lightning: "dict[int, LightningDriver] | None" = None
    _evaluation: hf_private.Evaluation | None = None
    # Since the last training: each kind of evaluation's recording, which the next call of that kind goes on with.
    _recordings: "dict[tuple[Any, ...], Recorder] | None" = None

    def __init__(self, device: Device | None) -> None:
        super().__init__()
        if device is not None and not isinstance(device, Device):
            raise TypeError(f"device must be a cofcallbacks Device, not {device!r}. Leave it out to use the trainer's.")
        self._device = device

    def probes(self) -> list[Probe]:
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        # Lightning gives each callback its module's `log` and `log_dict`, which would drag the model along.
        of_the_run = ("_lightning", "_recordings", "log", "log_dict", "on_train_batch_start")
        return {name: value for name, value in vars(self).items() if name not in of_the_run}

    def setup(self, trainer: Any, pl_module: Any, stage: Any) -> None:
        if type(self).__module__.startswith("cofcallbacks."):  # A user's subclass may want them.
            self.__dict__ = _UNUSED_HOOKS | vars(self)
        if _ours(trainer.callbacks)[0] is not self or is_disabled():
            return
        if (running := (self._lightning or {}).get(id(trainer))) and running.active:
            running.inner_calls += 1
            return
        from cofcallbacks.adapters.lightning import adapter as lightning
        from cofcallbacks.adapters.lightning import job as lightning_job

        describe_job = partial(lightning_job.describe_job, trainer, getattr(stage, "value", stage))
        if driver := _start(lightning.LightningDriver, trainer, trainer.callbacks, describe_job):
            self._lightning = (self._lightning or {}) | {id(trainer): driver}
            driver.mark(driver.take_batches_from, self)

    def teardown(self, trainer: Any, pl_module: Any, stage: Any) -> None:
        drivers = self._lightning or {}
        if (driver := drivers.get(id(trainer))) and driver.inner_calls:
            driver.inner_calls -= 1
        elif driver:
            drivers.pop(id(trainer)).end(None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if driver := (self._lightning or {}).pop(id(trainer), None):
            driver.end(exception)
        elif _ours(trainer.callbacks)[:1] == [self] and pl_module is not None and not is_disabled():
            from cofcallbacks.adapters.lightning import job as lightning_job
            from cofcallbacks.recording import unrecorded

            unrecorded.record_failure(lambda: lightning_job.describe_job(trainer, trainer.state.fn.value), exception)

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        hf_private.keep_records_off_the_hub()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._start_in_transformers(None)

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        evaluation = hf_private.running_evaluation()
        if evaluation and evaluation != self._evaluation:
            self._evaluation = evaluation
            self._start_in_transformers(evaluation)

    def _start_in_transformers(self, evaluation: hf_private.Evaluation | None) -> None:
        if is_disabled():
            return
        from cofcallbacks.adapters.hf import abandoned as hf_abandoned
        from cofcallbacks.adapters.hf import adapter as hf
        from cofcallbacks.adapters.hf import job as hf_job

        try:
            hf_private.keep_records_off_the_hub()
            trainer = hf_private.calling_trainer()
            callbacks = trainer.callback_handler.callbacks
            if _ours(callbacks)[:1] != [self] or (evaluation and hf_private.is_training(trainer)):
                return
        except Exception as error:
            give_up("recording", error)
            return
        hf_abandoned.close_abandoned(restarting=trainer)
        stage = evaluation.method if evaluation else "fit"
        driver = _start(hf.HfDriver, trainer, callbacks, lambda: hf_job.describe_job(trainer, stage), evaluation)
        if driver:
            hf_abandoned.follow(driver, trainer, evaluation)


@atexit.register
def _record_the_last_error() -> None:
    """transformers has no hook for errors, and none before a call's first batch is done."""
    error = getattr(sys, "last_value", None)
    if error is None or is_disabled() or not (call := hf_private.ended_call(error)):
        return
    from cofcallbacks.adapters.hf import job as hf_job
    from cofcallbacks.recording import unrecorded

    trainer, stage = call
    if unrecorded.ends_the_process(error) and _ours(trainer.callback_handler.callbacks):
        unrecorded.record_failure(partial(hf_job.describe_job, trainer, stage), error)


def _ours(callbacks: Iterable[Any]) -> list[CofCallback]:
    return [callback for callback in callbacks if isinstance(callback, CofCallback)]


def _record(job: "Job", callbacks: list[CofCallback], first: str, earlier_s: float) -> "Recorder":
    """A script may call predict() for every sample, so such calls share one segment."""
    from cofcallbacks.recording.recording import Recorder

    lead, folder = callbacks[0], os.environ.get("COF_RUN_DIR") or job.default_record
    kept = {} if job.stage == "fit" else lead._recordings or {}
    key = (job.stage, job.settings["model"], job.device.kind, job.ranks, *map(type, callbacks))
    # Only rank 0 knows the folder, and all ranks must decide alike.
    key += (folder, job.device.names) if job.ranks == 1 else ()
    if (recorder := kept.get(key)) and recorder.has_completed:
        job.device = recorder.job.device
        recorder.begin(job, first, earlier_s)
        return recorder
    probes: dict[str, Probe] = {}
    for callback in callbacks:
        job.device = callback._device or job.device
        for probe in callback.probes():
            if probe.name not in probes or probes[probe.name].implied:
                probes[probe.name] = probe
    job.device.include(job.gpu_indices)
    recorder = Recorder(job, list(probes.values()), first, earlier_s)
    others = dict(list(kept.items())[1 - _RECORDINGS_KEPT_MOST :])
    lead._recordings = None if job.stage == "fit" else others | {key: recorder}
    return recorder


def _start(
    make_driver: Callable[[Any, Any], SomeDriver],
    trainer: Any,
    callbacks: Iterable[Any],
    describe_job: Callable[[], "Job"],
    evaluation: hf_private.Evaluation | None = None,
) -> SomeDriver | None:
    try:
        job, first, earlier_s = describe_job(), STARTUP, 0.0
        if evaluation:
            first = VALIDATION if evaluation.method == "evaluate" else PREDICT
            earlier_s = max(0.0, time.time() - evaluation.started_s)
        driver = make_driver(_record(job, _ours(callbacks), first, earlier_s), trainer)
    except Exception as error:
        give_up("recording", error)
        return None
    driver.mark(driver.attach)
    return driver
