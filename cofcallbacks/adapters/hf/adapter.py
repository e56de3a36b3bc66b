"""A transformers Trainer's work as marks on the time line.

Its hooks mark neither the fetch, nor backward, nor an error. So for as long as it trains, a few of the Trainer's own
methods are wrapped, on the instance. The model is never touched, so it compiles, pickles and copies as before.
"""

import weakref
from collections.abc import Iterator
from functools import partial
from itertools import repeat
from typing import Any

from cofcallbacks.adapters.closing import print_table
from cofcallbacks.adapters.deepspeed import is_engine, will_update
from cofcallbacks.adapters.generation import follow_generation
from cofcallbacks.adapters.hf import private, work
from cofcallbacks.adapters.hf.abandoned import close_abandoned
from cofcallbacks.adapters.hf.by_name import ByName
from cofcallbacks.adapters.hf.parts import follow_parts
from cofcallbacks.adapters.hf.plan import plan_of
from cofcallbacks.adapters.hf.rollouts import follow_rollouts
from cofcallbacks.adapters.hf.ulysses import WholeBatches
from cofcallbacks.patching import Method, Patches
from cofcallbacks.recording.recording import Recording
from cofcallbacks.schema import BACKWARD, CHECKPOINT, DATA, FORWARD, OPTIMIZER, OTHER, PREDICT, VALIDATION

_OWN_LOOP = "the trainer runs a loop of its own, whose time counts as other; name its parts with cofphase"
_OWN_BATCHES = "the trainer runs a loop of its own, whose batches are not seen"


def _undo(ref: "weakref.ref[Patches]") -> None:
    if patches := ref():
        patches.undo()


class HfAdapter:
    """Only the Trainer's patches refer to an adapter, so both can be collected when a script drops the Trainer."""

    def __init__(self, recording: Recording, trainer: Any) -> None:
        self._recording, self._timeline, self._guard = recording, recording.timeline, recording.guard
        self.patches = Patches()
        self._trainer = trainer
        self._saw_backward = self._new_epoch = self._counts_at_the_loss = self._awaits_the_loss = False
        # In a loop of the trainer's own that calls no training_step, only the steps' ends are seen.
        self._is_blind = False
        self._whole_batches: WholeBatches | None = None

    def attach(self) -> None:
        trainer, handler = self._trainer, self._trainer.callback_handler
        # Weakly, and so not through the recording's own patches: it stays under way after an error that we never saw.
        self._recording.patches.on_undo(partial(_undo, weakref.ref(self.patches)))
        if self._recording.job.stage != "fit":
            self.patches.wrap(handler, f"on_{self._recording.job.stage}", self._end)
            follow_parts(self._recording, self.patches, trainer)
            return
        self._recording.begin_training(trainer.state.global_step, private.resumed_state(trainer))
        self._recording.learn_plan(partial(plan_of, trainer))
        self.patches.wrap(trainer, "get_batch_samples", self._fetch)
        self.patches.wrap(trainer, "training_step", self._compute)
        self.patches.wrap(trainer.accelerator, "backward", self._backward)
        self.patches.wrap(trainer.accelerator, "clip_grad_norm_", self._clip)
        self.patches.wrap(trainer, "evaluate", partial(self._span, VALIDATION))
        self.patches.wrap(trainer, "predict", partial(self._span, PREDICT))
        self.patches.wrap(trainer, private.SAVE_CHECKPOINT, partial(self._span, CHECKPOINT))
        for name in private.LOOPS:
            if hasattr(trainer, name):
                self.patches.wrap(trainer, name, self._noting_errors)
        # On the handler, not in our own hooks, so that the other callbacks' time is `other` in any order.
        self.patches.wrap(handler, "on_epoch_begin", self._epoch_began)
        self.patches.wrap(handler, "on_pre_optimizer_step", self._update)
        self.patches.wrap(handler, "on_optimizer_step", self._updated)
        self.patches.wrap(handler, "on_step_end", self._step_ended)
        self.patches.wrap(handler, "on_epoch_end", self._epoch_ended)
        self.patches.wrap(handler, "on_log", self._logged)
        self.patches.wrap(handler, "on_train_end", self._end)
        follow_parts(self._recording, self.patches, trainer)
        ByName(self._recording, handler, self.patches)
        self._attach_to_deepspeed()
        self._attach_to_post_training()
        if not private.runs_the_usual_loop(trainer):
            self._is_blind = True
            self._recording.record.status.unseen |= dict.fromkeys((DATA, FORWARD, BACKWARD, OPTIMIZER), _OWN_LOOP)
            self._timeline.work(OTHER)

    def _attach_to_deepspeed(self) -> None:
        if is_engine(engine := getattr(self._trainer, "model_wrapped", None)):
            self.patches.wrap(engine, "step", self._engine_step)
        if private.is_ulysses(loader := self._trainer.callback_handler.train_dataloader):
            self._whole_batches = WholeBatches(loader, self.patches)

    def _attach_to_post_training(self) -> None:
        # Through the recording's patches: a class would keep ours for good if the Trainer were dropped meanwhile.
        generating = follow_generation(self._recording, self._recording.patches)
        follow_rollouts(self._recording, self.patches, self._trainer, generating)
        if work.trains_on_completions(self._trainer):
            self._counts_at_the_loss = True
            self.patches.wrap(self._trainer, "compute_loss", self._loss)

    def _enter(self, phase: str) -> None:
        """`guard`, written out for the nine calls of a step. That earns 7 µs."""
        try:
            if self._recording.active and not self._is_blind:
                self._timeline.enter(phase)
        except Exception as error:
            self._recording.switch_off(error)

    def _noting_errors(self, method: Method, /, *args: object, **kwargs: object) -> object:
        try:
            return method(*args, **kwargs)
        except BaseException as error:
            self._recording.close(error)
            raise

    def _fetch(self, get_batch_samples: Method, batches: Iterator[object], *args: object, **kwargs: object) -> object:
        # Not a generator, which would turn the loader's StopIteration into an error.
        result = self._noting_errors(get_batch_samples, map(self._next_batch, repeat(batches)), *args, **kwargs)
        self._enter(OTHER)
        return result

    def _next_batch(self, batches: Iterator[object]) -> object:
        self._is_blind = False
        self._guard(self._timeline.work, DATA)
        if self._new_epoch:
            self._new_epoch = False
            self._timeline.entry.notes["epoch_start"] = True
        batch = next(batches)
        if self._whole_batches:
            self._whole_batches.note_fetch()
        # Next comes the loss's token count, gathered over the ranks. Waiting for them is no wait for data.
        self._enter(FORWARD)
        return batch

    def _compute(self, training_step: Method, model: object, inputs: object, *args: object, **kwargs: object) -> object:
        self._guard(self._begin_batch, inputs)
        self._saw_backward = self._is_blind = False
        loss = self._noting_errors(training_step, model, inputs, *args, **kwargs)
        # The one that the Trainer logs. What it passes to backward is scaled differently from version to version.
        self._guard(self._recording.note_loss, loss)
        if self._awaits_the_loss:  # A subclass has gone round compute_loss, so the counts are unknown.
            self._guard(self._count_completions, None)
        if not self._saw_backward:
            self._timeline.entry.merged = True  # A subclass called loss.backward() itself.
        self._enter(OTHER)
        return loss

    def _begin_batch(self, inputs: object) -> None:
        self._timeline.work(OTHER)
        self._awaits_the_loss = self._counts_at_the_loss
        if not self._counts_at_the_loss:
            batch = self._whole_batches.take() if self._whole_batches else inputs
            self._timeline.add_batch(*self._recording.count(batch))
        self._timeline.enter(FORWARD)

    def _loss(self, compute_loss: Method, model: object, inputs: object, *args: object, **kwargs: object) -> object:
        if self._awaits_the_loss:  # An evaluation calls it too.
            self._guard(self._count_completions, inputs)
        return compute_loss(model, inputs, *args, **kwargs)

    def _count_completions(self, inputs: object) -> None:
        self._awaits_the_loss = False
        self._timeline.enter(OTHER)
        self._timeline.add_batch(*self._recording.count(work.as_one_text(inputs)))
        self._timeline.enter(FORWARD)

    def _backward(self, backward: Method, *args: object, **kwargs: object) -> object:
        self._saw_backward = True
        self._enter(BACKWARD)
        result = backward(*args, **kwargs)
        self._enter(FORWARD)  # Some trainers run another forward pass in the same training_step.
        return result

    def _engine_step(self, step: Method, *args: object, **kwargs: object) -> object:
        """accelerate calls it from within its `backward`."""
        self._guard(self._enter_any_update)
        result = step(*args, **kwargs)
        self._enter(FORWARD)
        return result

    def _enter_any_update(self) -> None:
        if will_update(self._trainer.model_wrapped):
            self._enter(OPTIMIZER)

    def _clip(self, clip: Method, *args: object, **kwargs: object) -> object:
        self._enter(OPTIMIZER)
        return clip(*args, **kwargs)

    def _epoch_began(self, call_hooks: Method, *args: object, **kwargs: object) -> object:
        self._new_epoch = True
        return call_hooks(*args, **kwargs)

    def _epoch_ended(self, call_hooks: Method, *args: object, **kwargs: object) -> object:
        self._guard(self._timeline.idle)
        return call_hooks(*args, **kwargs)

    def _update(self, call_hooks: Method, *args: object, **kwargs: object) -> object:
        self._enter(OTHER)
        control = call_hooks(*args, **kwargs)
        self._enter(OPTIMIZER)
        return control

    def _updated(self, call_hooks: Method, *args: object, **kwargs: object) -> object:
        self._enter(OTHER)
        return call_hooks(*args, **kwargs)

    def _step_ended(self, call_hooks: Method, *args: object, **kwargs: object) -> object:
        if self._is_blind:
            self._guard(self._end_unseen_step)
        else:
            self._guard(self._timeline.complete_step, self._trainer.state.global_step)
        return call_hooks(*args, **kwargs)

    def _end_unseen_step(self) -> None:
        self._timeline.work(OTHER)
        self._timeline.entry.count(None, None, None)
        self._recording.counter.why_uncounted |= dict.fromkeys(("samples", "tokens"), _OWN_BATCHES)
        self._timeline.complete_step(self._trainer.state.global_step)
        self._timeline.work(OTHER)

    def _logged(self, call_hooks: Method, *args: Any, **kwargs: Any) -> object:
        self._guard(self._recording.record.add_metrics, kwargs.get("logs") or args[-1])
        return call_hooks(*args, **kwargs)

    def _span(self, name: str, method: Method, *args: object, **kwargs: object) -> object:
        self._guard(close_abandoned, None)
        # A dict of evaluation sets calls evaluate() again for each.
        outermost = self._timeline.entry.span != name
        if outermost:
            self._guard(self._timeline.begin_span, name)
        result = method(*args, **kwargs)
        if outermost:
            self._guard(self._timeline.end_span)
        return result

    def _end(self, call_hooks: Method, *args: Any, **kwargs: Any) -> object:
        """Before the callbacks' hooks, in which the loggers close. The table follows them, below the progress bar."""
        if self._recording.job.stage != "fit":
            self._guard(self._recording.record.add_metrics, kwargs.get("metrics") or args[-1])
        if not self._recording.active:
            return call_hooks(*args, **kwargs)
        self._recording.close()
        control = call_hooks(*args, **kwargs)
        print_table(self._recording)
        return control
