"""Lightning's events as marks on the time line.

Callback hooks cannot split the gap between two batches, which holds the logger, the checkpoint, the fetch and the
copy. Lightning names each of these to its profiler, so the marks come from the profiler's `start` and `stop`.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from cofcallbacks.adapters.lightning import private
from cofcallbacks.adapters.lightning.actions import Actions
from cofcallbacks.adapters.lightning.job import training_settings
from cofcallbacks.adapters.lightning.work import training_loaders
from cofcallbacks.callbacks.driver import Driver, numbers
from cofcallbacks.devices.cuda import gpus_of
from cofcallbacks.patching import Patches
from cofcallbacks.recording.entry import Counts
from cofcallbacks.recording.recording import Recorder
from cofcallbacks.schema import BACKWARD, CHECKPOINT, DATA, FORWARD, H2D, OPTIMIZER, OTHER, PREDICT, TEST, VALIDATION


class LightningDriver(Driver):
    def __init__(self, recorder: Recorder, trainer: Any) -> None:
        super().__init__(recorder)
        self._trainer = trainer
        # Calls that a hook makes on this same trainer, such as predict() in on_fit_end. They are part of this one.
        self.inner_calls = 0
        self._actions = Actions(self._remember_place, self.switch_off)
        self._hooks: list[Any] = []
        self._hook_patches = Patches()
        self._batch: tuple[Counts, bool] | None = None
        self._computing = self._updated = self._saw_backward = self._fetches_itself = False
        self._every_batch_is_a_step = False
        self._error_id = id(sys.exc_info()[1])
        self._error_place: tuple[int, str] | None = None

    def attach(self) -> None:
        self._patch()
        stage = self.recorder.job.stage
        if stage == "fit":
            self._actions.use(starts={}, stops={"LightningModule.on_train_start": self._train_started})
        else:
            name = {"validate": VALIDATION, "test": TEST, "predict": PREDICT}[stage]
            self._actions.use(
                starts={f"on_{name}_start": partial(self._span_began, name)},
                stops={f"Strategy.on_{name}_end": self.timeline.idle},
            )

    def take_batches_from(self, callback: Any) -> None:
        """Around its hook, not in it: a subclass that overrides the hook need not know that we depend on it."""
        self._hook_patches.replace(callback, "on_train_batch_start", self._batch_started, callback.on_train_batch_start)

    def _batch_started(self, hook: Callable[..., None], trainer: Any, module: Any, batch: Any, *rest: Any) -> None:
        try:
            if trainer is self._trainer:
                self._batch = self.recorder.count(batch)
        except Exception as error:
            self.switch_off(error)
        hook(trainer, module, batch, *rest)

    def end(self, error: BaseException | None) -> None:
        if not self.active:
            return
        try:
            if error is None:
                self.timeline.idle()
                self.recorder.facts["metrics"] = numbers(private.last_metrics(self._trainer))
        except Exception as own_error:
            self.switch_off(own_error)
            return
        self.close(error, place=self._error_place if id(error) == self._error_id else None)
        if error is None:
            self.print_table()

    def close(self, error: BaseException | None = None, **how: Any) -> None:
        self._actions.use(starts={}, stops={})
        self._hook_patches.undo()
        while self._hooks:
            self._hooks.pop().remove()
        super().close(error, **how)

    def _patch(self, in_training_step: bool = False) -> None:
        self._actions.listen_to(self._trainer.profiler, self.patches, in_training_step)
        self.patches.replace(self._trainer, "save_checkpoint", self._save, self._trainer.save_checkpoint)
        run_stage = getattr(self._trainer, private.RUN_STAGE)
        self.patches.replace(self._trainer, private.RUN_STAGE, self._run, run_stage)

    def _remember_place(self, error: BaseException) -> None:
        """Lightning stops its actions while an error unwinds, which moves the time line on before `on_exception`."""
        if id(error) != self._error_id:
            self._error_id, self._error_place = id(error), (self.timeline.step_number, self.timeline.phase)

    def _train_started(self) -> None:
        trainer, timeline = self._trainer, self.timeline
        automatic = trainer.lightning_module.automatic_optimization
        self._every_batch_is_a_step = not automatic and (
            len(trainer.optimizers) != 1 or not private.has_real_optimizer(trainer)
        )
        timeline.steps_done = private.batches_done(trainer) if self._every_batch_is_a_step else trainer.global_step
        self.recorder.add_settings(training_settings(trainer))
        self.recorder.facts["trained"] = True
        self.recorder.job.device.include(gpus_of(trainer.lightning_module))
        timeline.idle()
        if not automatic:
            self._watch_manual_optimization()
        if scaler := getattr(trainer.precision_plugin, "scaler", None):
            # Manual optimization unscales inside training_step, which may be compiled.
            self.patches.replace(scaler, "unscale_", torch.compiler.disable(self._unscale), scaler.unscale_)
        self._actions.use(
            starts={
                "run_training_epoch": self._epoch_began,
                "train_dataloader_next": partial(timeline.work, DATA),
                "Strategy.batch_to_device": partial(timeline.enter, H2D),
                "Strategy.training_step": self._compute_began,
                "on_after_backward": self._resume,
                "on_train_batch_end": self._batch_ended,
                "on_validation_model_zero_grad": partial(self._span_began, VALIDATION),
                "on_validation_start": partial(self._span_began, VALIDATION),
            },
            stops={
                "run_training_epoch": timeline.idle,
                "train_dataloader_next": self._fetch_ended,
                "Strategy.batch_to_device": self._resume,
                "Strategy.training_step": self._compute_ended,
                "LightningModule.on_before_backward": self._backward_began,
                "LightningModule.on_before_optimizer_step": self._update_began,
                "optimizer_step": self._resume,
                "Strategy.on_validation_end": self._validation_ended,
            },
        )

    def _watch_manual_optimization(self) -> None:
        shield: Any = torch.compiler.disable  # The optimizer's hooks run inside training_step too.
        self.patches.undo()
        self._patch(in_training_step=True)

        def before(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            # Only a bare optimizer: Lightning's passes a closure, which may hold forward, and has a hook of its own.
            if len(args) == 1 and kwargs.get("closure") is None:
                self.mark(self._update_began)

        def after(*_: Any) -> None:
            self.mark(self._resume)

        for optimizer in self._trainer.optimizers:
            if isinstance(optimizer, torch.optim.Optimizer) and private.has_real_optimizer(self._trainer):
                self._hooks.append(optimizer.register_step_pre_hook(shield(before)))
                self._hooks.append(optimizer.register_step_post_hook(shield(after)))

    def _epoch_began(self) -> None:
        self.recorder.counter.expect(training_loaders(self._trainer))  # Each epoch may have new ones.
        self.timeline.work(DATA)  # The loader's iterator is made now, and its workers start.
        self.timeline.entry.note("epoch_start", True)

    def _fetch_ended(self) -> None:
        if self._computing:  # A training_step that takes `dataloader_iter`.
            self._fetches_itself = True
            self.timeline.enter(FORWARD)

    def _compute_began(self) -> None:
        self._computing = True
        self.timeline.work(FORWARD)

    def _compute_ended(self) -> None:
        self._computing = False
        self.timeline.enter(OTHER)

    def _resume(self) -> None:
        self.timeline.enter(FORWARD if self._computing else OTHER)

    def _backward_began(self) -> None:
        self._saw_backward = True
        self.timeline.enter(BACKWARD)

    def _update_began(self) -> None:
        self._updated = True
        if self._computing and not self._saw_backward:
            self.timeline.entry.merged = True  # The module called loss.backward() itself.
        self.timeline.enter(OPTIMIZER)

    def _unscale(self, unscale: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        phase = self.timeline.phase
        self.mark(self.timeline.enter, OPTIMIZER)
        result = unscale(*args, **kwargs)
        self.mark(self.timeline.enter, phase)
        return result

    def _batch_ended(self) -> None:
        if self._batch is None:
            return
        # With `dataloader_iter`, the batch that the hooks get is not what the step took.
        self.timeline.add_batch(*(((None, None, None), False) if self._fetches_itself else self._batch))
        self._batch = None
        if self._updated or self._every_batch_is_a_step:
            self.timeline.complete_step(private.logger_step(self._trainer))
            self._updated = self._saw_backward = False

    def _validation_ended(self) -> None:
        if self.timeline.phase == VALIDATION:
            self.timeline.end_span()

    def _span_began(self, name: str) -> None:
        if self.timeline.phase != name:
            self.timeline.begin_span(name)

    def _save(self, save_checkpoint: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.mark(self.timeline.begin_span, CHECKPOINT)
        result = save_checkpoint(*args, **kwargs)
        self.mark(self.timeline.end_span)
        return result

    def _run(self, run_stage: Callable[[], Any]) -> Any:
        try:
            results = run_stage()
        except BaseException as error:
            if not private.is_tuner_exit(error):
                self.end(error)
            raise
        if not self.inner_calls:
            self.mark(self.recorder.loops_ended)
        return results
