"""A transformers Trainer's work as marks on the time line.

Its hooks mark neither the fetch, nor backward, nor an error. So for as long as it trains, a few of the Trainer's own
methods are wrapped, on the instance. The model is never touched, so it compiles, pickles and copies as before.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat
from typing import Any

from cofcallbacks.adapters.hf import private
from cofcallbacks.adapters.hf.abandoned import close_abandoned
from cofcallbacks.callbacks.driver import Driver, numbers
from cofcallbacks.recording.recording import Recorder
from cofcallbacks.schema import BACKWARD, CHECKPOINT, DATA, FORWARD, OPTIMIZER, OTHER, PREDICT, VALIDATION

Method = Callable[..., Any]


class HfDriver(Driver):
    """Only the Trainer's patches refer to a driver, so both can be collected when a script drops the Trainer."""

    def __init__(self, recorder: Recorder, trainer: Any) -> None:
        super().__init__(recorder)
        self._trainer = trainer
        self._saw_backward = self._new_epoch = False

    def attach(self) -> None:
        trainer, handler = self._trainer, self._trainer.callback_handler
        if self.recorder.job.stage != "fit":
            self._wrap(handler, f"on_{self.recorder.job.stage}", self._end)
            return
        self.timeline.steps_done = trainer.state.global_step
        self.recorder.facts["trained"] = True
        self._wrap(trainer, "get_batch_samples", self._fetch)
        self._wrap(trainer, "training_step", self._compute)
        self._wrap(trainer.accelerator, "backward", self._backward)
        self._wrap(trainer.accelerator, "clip_grad_norm_", self._clip)
        self._wrap(trainer, "evaluate", partial(self._span, VALIDATION))
        self._wrap(trainer, "predict", partial(self._span, PREDICT))
        self._wrap(trainer, private.SAVE_CHECKPOINT, partial(self._span, CHECKPOINT))
        for name in private.LOOPS:
            if hasattr(trainer, name):
                self._wrap(trainer, name, self._noting_errors)
        # On the handler, not in our own hooks, so that the other callbacks' time is `other` in any order.
        self._wrap(handler, "on_epoch_begin", self._epoch_began)
        self._wrap(handler, "on_pre_optimizer_step", self._update)
        self._wrap(handler, "on_optimizer_step", self._updated)
        self._wrap(handler, "on_step_end", self._step_ended)
        self._wrap(handler, "on_epoch_end", self._epoch_ended)
        self._wrap(handler, "on_log", self._logged)
        self._wrap(handler, "on_train_end", self._end)

    def _wrap(self, owner: Any, name: str, wrapper: Method) -> None:
        self.patches.replace(owner, name, wrapper, getattr(owner, name))

    def _enter(self, phase: str) -> None:
        """`mark`, for the call that every step makes nine times."""
        try:
            self.timeline.enter(phase)
        except Exception as error:
            self.switch_off(error)

    def _noting_errors(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except BaseException as error:
            if self.active:
                self.close(error)
            raise

    def _fetch(self, get_batch_samples: Method, batches: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        # Not a generator: closing one that is unfinished raises inside it, which costs more than all our marks.
        result = self._noting_errors(get_batch_samples, map(self._next_batch, repeat(batches)), *args, **kwargs)
        self._enter(OTHER)
        return result

    def _next_batch(self, batches: Iterator[Any]) -> Any:
        try:
            self.timeline.work(DATA)
        except Exception as error:
            self.switch_off(error)
        if self._new_epoch:
            self._new_epoch = False
            self.timeline.entry.note("epoch_start", True)
        batch = next(batches)
        # Next comes the loss's token count, gathered over the ranks. Waiting for them is no wait for data.
        self._enter(FORWARD)
        return batch

    def _compute(self, training_step: Method, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        timeline = self.timeline
        try:
            timeline.work(OTHER)
            timeline.add_batch(*self.recorder.count(inputs))
            timeline.enter(FORWARD)
        except Exception as own_error:
            self.switch_off(own_error)
        self._saw_backward = False
        loss = self._noting_errors(training_step, model, inputs, *args, **kwargs)
        if not self._saw_backward:
            timeline.entry.merged = True  # A subclass called loss.backward() itself.
        self._enter(OTHER)
        return loss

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
        self.mark(self.timeline.idle)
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
        self.mark(self.timeline.complete_step, self._trainer.state.global_step)
        return call_hooks(*args, **kwargs)

    def _logged(self, call_hooks: Method, *args: Any, **kwargs: Any) -> Any:
        self.mark(self._keep_metrics, kwargs.get("logs") or args[-1])
        return call_hooks(*args, **kwargs)

    def _keep_metrics(self, metrics: Any) -> None:
        self.recorder.facts["metrics"] = {**self.recorder.facts.get("metrics", {}), **numbers(metrics)}

    def _span(self, name: str, method: Method, *args: Any, **kwargs: Any) -> Any:
        self.mark(close_abandoned, None)
        # A dict of evaluation sets calls evaluate() again for each.
        outermost = self.timeline.phase != name
        if outermost:
            self.mark(self.timeline.begin_span, name)
        result = method(*args, **kwargs)
        if outermost:
            self.mark(self.timeline.end_span)
        return result

    def _end(self, call_hooks: Method, *args: Any, **kwargs: Any) -> Any:
        """Before the callbacks' hooks, in which the loggers close. The table follows them, below the progress bar."""
        if self.recorder.job.stage != "fit":
            self.mark(self._keep_metrics, kwargs.get("metrics") or args[-1])
        if not self.active:
            return call_hooks(*args, **kwargs)
        self.close()
        control = call_hooks(*args, **kwargs)
        self.print_table()
        return control
