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
from cofcallbacks.adapters.hf import private
from cofcallbacks.adapters.hf.abandoned import close_abandoned
from cofcallbacks.patching import Method, Patches
from cofcallbacks.recording.recording import Recording
from cofcallbacks.schema import BACKWARD, CHECKPOINT, DATA, FORWARD, OPTIMIZER, OTHER, PREDICT, VALIDATION


def _undo(ref: "weakref.ref[Patches]") -> None:
    if patches := ref():
        patches.undo()


class HfAdapter:
    """Only the Trainer's patches refer to an adapter, so both can be collected when a script drops the Trainer."""

    def __init__(self, recording: Recording, trainer: Any) -> None:
        self._recording, self._timeline, self._guard = recording, recording.timeline, recording.guard
        self.patches = Patches()
        self._trainer = trainer
        self._saw_backward = self._new_epoch = False

    def attach(self) -> None:
        trainer, handler = self._trainer, self._trainer.callback_handler
        # Weakly, and so not through the recording's own patches: it stays under way after an error that we never saw.
        self._recording.patches.on_undo(partial(_undo, weakref.ref(self.patches)))
        if self._recording.job.stage != "fit":
            self.patches.wrap(handler, f"on_{self._recording.job.stage}", self._end)
            return
        self._recording.begin_training(trainer.state.global_step)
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

    def _enter(self, phase: str) -> None:
        self._guard(self._timeline.enter, phase)

    def _noting_errors(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except BaseException as error:
            self._recording.close(error)
            raise

    def _fetch(self, get_batch_samples: Method, batches: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        # Not a generator: closing one that is unfinished raises inside it, which costs more than all our marks.
        result = self._noting_errors(get_batch_samples, map(self._next_batch, repeat(batches)), *args, **kwargs)
        self._enter(OTHER)
        return result

    def _next_batch(self, batches: Iterator[Any]) -> Any:
        self._guard(self._timeline.work, DATA)
        if self._new_epoch:
            self._new_epoch = False
            self._timeline.entry.notes["epoch_start"] = True
        batch = next(batches)
        # Next comes the loss's token count, gathered over the ranks. Waiting for them is no wait for data.
        self._enter(FORWARD)
        return batch

    def _compute(self, training_step: Method, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self._guard(self._count, inputs)
        self._saw_backward = False
        loss = self._noting_errors(training_step, model, inputs, *args, **kwargs)
        if not self._saw_backward:
            self._timeline.entry.merged = True  # A subclass called loss.backward() itself.
        self._enter(OTHER)
        return loss

    def _count(self, inputs: object) -> None:
        self._timeline.work(OTHER)
        self._timeline.add_batch(*self._recording.count(inputs))
        self._timeline.enter(FORWARD)

    def _backward(self, backward: Method, *args: Any, **kwargs: Any) -> Any:
        self._saw_backward = True
        self._enter(BACKWARD)
        result = backward(*args, **kwargs)
        self._enter(FORWARD)  # Some trainers run another forward pass in the same training_step.
        return result

    def _clip(self, clip: Method, *args: Any, **kwargs: Any) -> Any:
        self._enter(OPTIMIZER)
        return clip(*args, **kwargs)

    def _epoch_began(self, call_hooks: Method, *args: Any, **kwargs: Any) -> Any:
        self._new_epoch = True
        return call_hooks(*args, **kwargs)

    def _epoch_ended(self, call_hooks: Method, *args: Any, **kwargs: Any) -> Any:
        self._guard(self._timeline.idle)
        return call_hooks(*args, **kwargs)

    def _update(self, call_hooks: Method, *args: Any, **kwargs: Any) -> Any:
        self._enter(OTHER)
        control = call_hooks(*args, **kwargs)
        self._enter(OPTIMIZER)
        return control

    def _updated(self, call_hooks: Method, *args: Any, **kwargs: Any) -> Any:
        self._enter(OTHER)
        return call_hooks(*args, **kwargs)

    def _step_ended(self, call_hooks: Method, *args: Any, **kwargs: Any) -> Any:
        self._guard(self._timeline.complete_step, self._trainer.state.global_step)
        return call_hooks(*args, **kwargs)

    def _logged(self, call_hooks: Method, *args: Any, **kwargs: Any) -> Any:
        self._guard(self._recording.record.add_metrics, kwargs.get("logs") or args[-1])
        return call_hooks(*args, **kwargs)

    def _span(self, name: str, method: Method, *args: Any, **kwargs: Any) -> Any:
        self._guard(close_abandoned, None)
        # A dict of evaluation sets calls evaluate() again for each.
        outermost = self._timeline.entry.span != name
        if outermost:
            self._guard(self._timeline.begin_span, name)
        result = method(*args, **kwargs)
        if outermost:
            self._guard(self._timeline.end_span)
        return result

    def _end(self, call_hooks: Method, *args: Any, **kwargs: Any) -> Any:
        """Before the callbacks' hooks, in which the loggers close. The table follows them, below the progress bar."""
        if self._recording.job.stage != "fit":
            self._guard(self._recording.record.add_metrics, kwargs.get("metrics") or args[-1])
        if not self._recording.active:
            return call_hooks(*args, **kwargs)
        self._recording.close()
        control = call_hooks(*args, **kwargs)
        print_table(self._recording)
        return control
