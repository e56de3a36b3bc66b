"""A loop's calls of its models, of backward and of its optimizers, as marks on the time line."""

import io
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import Module

from cofcallbacks.adapters import deepspeed
from cofcallbacks.adapters.generation import Generating, of_rows
from cofcallbacks.adapters.loop.feeds import Feeds
from cofcallbacks.adapters.loop.fetches import Fetches
from cofcallbacks.adapters.loop.hooks import End
from cofcallbacks.adapters.loop.models import Models, Role
from cofcallbacks.adapters.loop.steps import Steps
from cofcallbacks.adapters.loop.tally import Tally
from cofcallbacks.adapters.loop.validation import Validation
from cofcallbacks.counting.tensors import elements, tensors_in
from cofcallbacks.counting.texts import Conventions
from cofcallbacks.recording.recording import Recording
from cofcallbacks.schema import (
    BACKWARD,
    CHECKPOINT,
    DATA,
    FORWARD,
    GENERATION,
    H2D,
    MODEL,
    OPTIMIZER,
    OTHER,
    REWARD,
    SPAN_PHASES,
)


class LoopAdapter:
    """Each event gets the call's arguments, and may return what is to be told of the call's end."""

    def __init__(self, recording: Recording, feeds: Feeds, models: Models) -> None:
        self._recording, self._line, self._feeds, self._models = recording, recording.timeline, feeds, models
        self.tally = Tally(recording, feeds)
        self.steps = Steps(recording, self.tally, models)
        self._validation = Validation(self.steps, feeds)
        self.fetches = Fetches(recording, feeds, self.steps, self._validation)
        # The phases that begin a step, where the script names one after an update.
        self._leading = {DATA, H2D, FORWARD, BACKWARD, GENERATION, REWARD}
        # The model whose call has just ended, in a pass that no loader feeds.
        self._unfed_call: Role | None = None
        self._updated_in_backward: object = None
        # What a gradient scaler was given, until the backward pass.
        self.unscaled_loss: object = None

    def call(self, module: Module, args: tuple[object, ...], kwargs: Mapping[str, object]) -> End | None:
        if (role := self._models.role_of(module)) is None or (model := role.model()) is None:
            return None
        line, steps, validation = self._line, self.steps, self._validation
        inputs, has_gradients = tensors_in((*args, *kwargs.values())), torch.is_grad_enabled()
        learns = has_gradients and (model.training or role.trains_in_eval_mode)
        self._end_pause(role, has_gradients)
        if learns and role in steps.doubted and steps.fed is None:
            validation.settle_before_the_first_step(role)
        role.note_call(has_gradients, not model.training, inputs)
        steps.has_worked = True
        if not learns and validation.claims(role):
            validation.add_call(role)
            return self._evaluating()
        validation.hand_over_batch()
        self._begin_forward(role, inputs, kwargs)
        if learns:
            self.fetches.conventions = self.fetches.conventions or Conventions().with_model(model)
            steps.learn(role, inputs)
            line.entry.elements += elements(inputs)
        elif steps.passes_through(role) or line.holds:
            role.helped(line.steps_done + 1)
        elif role not in steps.doubted:
            steps.doubted.append(role)
        if self.tally.has_batch or self._feeds.waiting:
            return None if line.steps_done else self._cut
        # Without a batch in hand, what follows may be an environment's step as well as the loss.
        if not has_gradients:
            return steps.resume
        self._unfed_call = role
        return self._cut

    def generate(self, args: tuple[object, ...], kwargs: Mapping[str, object]) -> End | None:
        line, steps, model = self._line, self.steps, args[0]
        if not isinstance(model, Module) or (role := self._models.role_of(model)) is None:
            return None
        # A model that generates for the first step does so for the training, in whichever mode and however seldom.
        role.rolls_out |= not line.steps_done
        role.note_call(False, False, [])
        is_held_out = not steps.fed.trains if steps.fed else not (model.training or role.rolls_out)
        if self._validation.is_on or (is_held_out and line.steps_done and not line.holds):
            self._validation.begin()
            return self._evaluating()
        steps.has_worked = True
        self._begin_forward(role, [], {})
        if steps.fed and role not in steps.doubted:
            steps.doubted.append(role)
        generating = Generating(self._recording)
        if not generating.begin():
            return None
        steps.has_generated |= not model.training

        def end(result: object, error: BaseException | None) -> None:
            generating.end(error, None if error else of_rows, args, kwargs, result)
            steps.resume()

        return end

    def backward(self, trains: bool, loss: object) -> End | None:
        steps, self._unfed_call = self.steps, None
        loss, self.unscaled_loss = loss if self.unscaled_loss is None else self.unscaled_loss, None
        if self._validation.has_gradients:
            return self._cut
        steps.has_worked = True
        if not trains:
            return self._aside(BACKWARD)
        self._validation.leave()
        steps.work(BACKWARD)
        steps.confirm()
        self._recording.note_loss(loss)
        if not steps.has_backward:
            self.fetches.is_blind = not steps.roles
        steps.has_backward, self._updated_in_backward = True, None
        return self._backward_ended

    def clip(self) -> End | None:
        return self._aside(OPTIMIZER)

    def update(self, optimizer: object, has_closure: bool) -> None:
        if self._validation.has_gradients and self._validation.role:  # So that was no validation.
            self._validation.role.trains_in_eval_mode = True
        if self.steps.has_worked:
            self._validation.leave()
        self.steps.enter_optimizer(optimizer, has_closure)

    def updated_in_backward(self, optimizer: object) -> None:
        """Each weight may have an optimizer that its gradient's hook steps."""
        if self._line.named == BACKWARD:
            self._models.add_optimizer(optimizer)
            self._updated_in_backward = self._updated_in_backward or optimizer

    def updated_unseen(self, optimizer: object) -> None:
        """Inside a compiled function, some time since the last event."""
        if self.steps.has_worked:
            self.steps.end_update(optimizer)

    def scaled_update(self, optimizer: object) -> End:
        steps, updates, resume = self.steps, self.steps.updates, self._aside(OPTIMIZER)

        def end(result: object, error: BaseException | None) -> None:
            # After an overflow the scaler skips the optimizer. That is a step still, as under a trainer.
            if error is None and updates == steps.updates and steps.begin_update(optimizer):
                steps.end_update(optimizer)
            elif error is not None and resume:
                resume(result, error)

        return end

    def engine_update(self, engine: deepspeed.Engine) -> End | None:
        optimizer = getattr(engine, "optimizer", None) or engine
        if not deepspeed.will_update(engine) or not self.steps.begin_update(optimizer):
            return None
        return lambda result, error: None if error else self.steps.end_update(optimizer)

    def checkpoint(self, args: tuple[object, ...]) -> End | None:
        if any(isinstance(target, io.BytesIO) for target in args[1:2]):  # Pickling a tensor calls torch.save too.
            return None
        self.close()
        self._line.begin_span(CHECKPOINT)
        return lambda result, error: self._line.end_span()

    def phase(self, name: str) -> None:
        """The script is about to name a phase."""
        line, steps = self._line, self.steps
        if not line.steps_done and name not in self._leading:
            self._leading |= {name} - {OPTIMIZER, OTHER, *SPAN_PHASES}
        elif name in self._leading and not line.holds and (torch.is_grad_enabled() or not self._validation.is_on):
            self._validation.leave()
            if not steps.is_open:
                line.work(OTHER)

    def close(self) -> None:
        """Whatever was going on has ended."""
        self._validation.settle_doubt(None)
        self._validation.leave()
        self.steps.drop_long_tail()

    def _begin_forward(self, role: Role, inputs: list[Tensor], kwargs: Mapping[str, object]) -> None:
        self._validation.leave()
        self.steps.skip_set_up()
        self.steps.work(FORWARD)
        self.steps.roles.add(role)
        self.steps.passes.add(inputs, kwargs)

    def _end_pause(self, role: Role, has_gradients: bool) -> None:
        """Between two calls of one model, or before one without gradients, no loss was computed."""
        last, self._unfed_call = self._unfed_call, None
        if last and (last is role or not has_gradients) and self._line.phase == FORWARD and not self._line.holds:
            self._line.rename(OTHER)

    def _backward_ended(self, result: object, error: BaseException | None) -> None:
        self.steps.resume()
        optimizer, self._updated_in_backward = self._updated_in_backward, None
        if optimizer is not None and error is None:
            self.steps.end_update(optimizer)

    def _aside(self, phase: str) -> End | None:
        if not self.steps.is_open:
            return None
        line, before = self._line, self._line.named
        line.enter(phase)
        return lambda result, error: line.enter(before)

    def _evaluating(self) -> End:
        self._line.cut()
        return lambda result, error: self._line.end_part(MODEL)

    def _cut(self, *outcome: object) -> None:
        self._line.cut()
