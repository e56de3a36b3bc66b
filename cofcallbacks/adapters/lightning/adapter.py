"""Lightning's events as marks on the time line.

Callback hooks cannot split the gap between two batches, which holds the logger, the checkpoint, the fetch and the
copy. Lightning names each of these to its profiler, so the marks come from the profiler's `start` and `stop`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from cofcallbacks.adapters.closing import print_table
from cofcallbacks.adapters.deepspeed import Engine, is_engine, will_update
from cofcallbacks.adapters.generation import follow_generation
from cofcallbacks.adapters.lightning import private
from cofcallbacks.adapters.lightning.actions import Actions
from cofcallbacks.adapters.lightning.by_name import hook_of, time_loggers
from cofcallbacks.adapters.lightning.job import training_settings
from cofcallbacks.adapters.lightning.parts import Parts
from cofcallbacks.adapters.lightning.plan import plan_of
from cofcallbacks.adapters.lightning.work import training_loaders
from cofcallbacks.counting.batches import Counted
from cofcallbacks.devices.choice import gpus_of
from cofcallbacks.patching import Method, Patches
from cofcallbacks.probes.torch_private import uses_dynamo
from cofcallbacks.recording.recording import Recording
from cofcallbacks.schema import BACKWARD, CHECKPOINT, DATA, FORWARD, H2D, OPTIMIZER, OTHER, PREDICT, TEST, VALIDATION


class LightningAdapter:
    def __init__(self, recording: Recording, trainer: Any) -> None:
        self.recording, self._timeline, self._guard = recording, recording.timeline, recording.guard
        self._trainer = trainer
        # Calls that a hook makes on this same trainer, such as predict() in on_fit_end. They are part of this one.
        self.inner_calls = 0
        self._actions = Actions(recording.remember_place, recording.switch_off, partial(hook_of, recording, trainer))
        self._listening = Patches()
        self._batch: Counted | None = None
        self._computing = self._updated = self._saw_backward = self._fetches_itself = False
        self._every_batch_is_a_step = False
        self._engine: Engine | None = None

    def attach(self, callback: object) -> None:
        """Batches come from around the callback's hook: a subclass that overrides it need not know that."""
        trainer, patches = self._trainer, self.recording.patches
        patches.on_undo(self._listening.undo)
        patches.on_undo(partial(self._actions.use, starts={}, stops={}))
        self._actions.listen_to(trainer.profiler, self._listening)
        patches.wrap(trainer, "save_checkpoint", self._save)
        patches.wrap(trainer, private.RUN_STAGE, self._run)
        patches.wrap(callback, "on_train_batch_start", self._batch_started)
        time_loggers(self.recording, trainer)
        stage, parts = self.recording.job.stage, Parts(self.recording, trainer)
        if stage == "fit":
            started = partial(self._train_started, parts)
            self._actions.use(parts.starts, parts.stops | {"LightningModule.on_train_start": started})
        else:
            name = {"validate": VALIDATION, "test": TEST, "predict": PREDICT}[stage]
            self._actions.use(
                starts=parts.starts | {f"on_{name}_start": partial(self._span_began, name)},
                stops=parts.stops | {f"Strategy.on_{name}_end": self._timeline.idle},
            )

    def end(self, error: BaseException | None) -> None:
        recording = self.recording
        if error is None:
            self._guard(self._timeline.idle)
            self._guard(lambda: recording.record.add_metrics(private.last_metrics(self._trainer)))
        if not recording.active:
            return
        recording.close(error)
        # Lightning's tuner calls fit() and leaves before any step.
        if error is None and (recording.job.stage != "fit" or recording.record.status.trained):
            print_table(recording)

    def _batch_started(self, hook: Method, trainer: object, module: object, batch: object, *rest: object) -> None:
        if trainer is self._trainer:
            self._guard(self._count, batch)
        hook(trainer, module, batch, *rest)

    def _count(self, batch: object) -> None:
        self._batch = self.recording.count(batch)

    def _train_started(self, parts: Parts) -> None:
        trainer, timeline = self._trainer, self._timeline
        automatic = trainer.lightning_module.automatic_optimization
        self._every_batch_is_a_step = not automatic and (
            len(trainer.optimizers) != 1 or not private.has_real_optimizer(trainer)
        )
        self.recording.begin_training(
            private.batches_done(trainer) if self._every_batch_is_a_step else trainer.global_step, trainer.ckpt_path
        )
        self.recording.record.add_settings(training_settings(trainer))
        self.recording.learn_plan(partial(plan_of, trainer, self._every_batch_is_a_step, timeline.now_s()))
        self.recording.job.device.include(gpus_of(trainer.lightning_module))
        self._engine = trainer.strategy.model if is_engine(trainer.strategy.model) else None
        follow_generation(self.recording, self.recording.patches)
        timeline.idle()
        if not automatic:
            self._watch_manual_optimization()
        # Manual optimization calls it inside training_step, where anything of ours would change what is compiled.
        if automatic or not uses_dynamo():
            self.recording.patches.wrap(trainer.strategy, "backward", self._backward)
        if scaler := getattr(trainer.precision_plugin, "scaler", None):
            # Manual optimization unscales inside training_step, which may be compiled.
            self.recording.patches.wrap(scaler, "unscale_", torch.compiler.disable(self._unscale))
        self._actions.use(
            starts={
                **parts.starts,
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
                **parts.stops,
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
        shield: Callable[..., Method] = torch.compiler.disable  # The optimizer's hooks run inside training_step too.
        self._listening.undo()
        self._actions.listen_to(self._trainer.profiler, self._listening, in_training_step=True)

        def before(optimizer: object, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
            # Only a bare optimizer: Lightning's passes a closure, which may hold forward, and has a hook of its own.
            if len(args) == 1 and kwargs.get("closure") is None:
                self._guard(self._update_began)

        def after(*_: object) -> None:
            self._guard(self._resume)

        for optimizer in self._trainer.optimizers:
            if isinstance(optimizer, torch.optim.Optimizer) and private.has_real_optimizer(self._trainer):
                self.recording.patches.on_undo(optimizer.register_step_pre_hook(shield(before)).remove)
                self.recording.patches.on_undo(optimizer.register_step_post_hook(shield(after)).remove)

    def _epoch_began(self) -> None:
        self.recording.counter.expect(training_loaders(self._trainer))  # Each epoch may have new ones.
        self._timeline.work(DATA)  # The loader's iterator is made now, and its workers start.
        self._timeline.entry.notes["epoch_start"] = True

    def _fetch_ended(self) -> None:
        if self._computing:  # A training_step that takes `dataloader_iter`.
            self._fetches_itself = True
            self._timeline.enter(FORWARD)

    def _compute_began(self) -> None:
        self._computing = True
        self._timeline.work(FORWARD)

    def _compute_ended(self) -> None:
        self._computing = False
        self._timeline.enter(OTHER)

    def _resume(self) -> None:
        self._timeline.enter(FORWARD if self._computing else OTHER)

    def _backward(self, backward: Method, *args: object, **kwargs: object) -> object:
        self._guard(self.recording.note_loss, args[0] if args else None)
        return backward(*args, **kwargs)

    def _backward_began(self) -> None:
        self._saw_backward = True
        self._timeline.enter(BACKWARD)

    def _update_began(self) -> None:
        if self._engine is not None and not will_update(self._engine):
            return  # Lightning leaves the accumulating to DeepSpeed, and calls its hooks for every micro-batch.
        self._updated = True
        if self._computing and not self._saw_backward:
            self._timeline.entry.merged = True  # The module called loss.backward() itself.
        self._timeline.enter(OPTIMIZER)

    def _unscale(self, unscale: Method, *args: object, **kwargs: object) -> object:
        phase = self._timeline.named
        self._guard(self._timeline.enter, OPTIMIZER)
        result = unscale(*args, **kwargs)
        self._guard(self._timeline.enter, phase)
        return result

    def _batch_ended(self) -> None:
        if self._batch is None:
            return
        # With `dataloader_iter`, the batch that the hooks get is not what the step took.
        self._timeline.add_batch(*(((None, None, None), False) if self._fetches_itself else self._batch))
        self._batch = None
        if self._updated or self._every_batch_is_a_step:
            self._timeline.complete_step(private.logger_step(self._trainer))
            self._updated = self._saw_backward = False

    def _validation_ended(self) -> None:
        if self._timeline.entry.span == VALIDATION:
            self._timeline.end_span()

    def _span_began(self, name: str) -> None:
        if self._timeline.entry.span != name:
            self._timeline.begin_span(name)

    def _save(self, save_checkpoint: Method, *args: object, **kwargs: object) -> object:
        self._guard(self._timeline.begin_span, CHECKPOINT)
        result = save_checkpoint(*args, **kwargs)
        self._guard(self._timeline.end_span)
        return result

    def _run(self, run_stage: Callable[[], object]) -> object:
        try:
            results = run_stage()
        except BaseException as error:
            if not private.is_tuner_exit(error):
                self.end(error)
            raise
        if not self.inner_calls:
            self._guard(self.recording.loops_ended)
        return results
