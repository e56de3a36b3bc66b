"""A loop's calls of torch as marks on the time line.

Nothing announces what a batch is for. So a fetch begins a step, and that step is recast once it shows itself to be a
validation, or a look at the data before the training.
"""

import io
from functools import partial
from typing import Any

import torch
from torch.nn import Module

from cofcallbacks.adapters import deepspeed
from cofcallbacks.adapters.generation import Generating, of_rows
from cofcallbacks.adapters.loop import private
from cofcallbacks.adapters.loop.feeds import Feed, Feeds
from cofcallbacks.adapters.loop.hooks import End
from cofcallbacks.adapters.loop.models import Models, Role
from cofcallbacks.adapters.loop.rounds import Rounds
from cofcallbacks.adapters.loop.tally import Tally
from cofcallbacks.counting.texts import Conventions
from cofcallbacks.recording.recording import Recording
from cofcallbacks.schema import (
    BACKWARD,
    CHECKPOINT,
    DATA,
    FORWARD,
    GENERATION,
    H2D,
    OPTIMIZER,
    OTHER,
    REWARD,
    STARTUP,
    VALIDATION,
)

# Before the first backward pass, what is followed by a pause this long was part of the set-up.
_SET_UP_PAUSE_S = 0.5
# What follows an update is the step's logging, unless it is longer than this and than the step.
_TAIL_S = 0.1


class LoopAdapter:
    """Each event gets the call's arguments, and may return what is to be told of the call's end."""

    def __init__(self, recording: Recording, feeds: Feeds, models: Models, rounds: Rounds) -> None:
        self._recording, self._line = recording, recording.timeline
        self._feeds, self._models, self._rounds = feeds, models, rounds
        self.tally = Tally(recording, feeds)
        self._conventions: Conventions | None = None
        # The phases that begin a step, where the script names one after an update.
        self._leading = {DATA, H2D, FORWARD, BACKWARD, GENERATION, REWARD}
        # The last loader, and the models that have run without learning, since the last backward pass.
        self._fed: Feed | None = None
        self._doubted: list[Role] = []
        self._is_passing = self._has_taken = self._saw_call = False
        # In this step.
        self._has_backward = self._has_update = self.has_worked = False
        # Calls inside a compiled function are not seen. Forward then begins where the fetch ends.
        self._is_blind = True
        self._validated: Role | None = None
        self._validates_with_gradients = False
        self._updates_under_way = self._updates = 0
        self._model_calls = 0
        self.first_step_calls_and_batches = 0, 0
        self._in_backward: list[object] = []

    # What the loop does.

    def iterate(self, feed: Feed) -> End | None:
        if not self._line.steps_done and not self._has_backward:
            # Starting the first loader's workers is start-up, as under a trainer.
            if not self._feeds.waiting and self._line.entry is self._line.step:
                self._settle_doubt(feed)
                self._forget(STARTUP)
            return None
        self._begin_fetch(feed)
        if not feed.validates:
            self._line.entry.notes["epoch_start"] = True
        return self._resume

    def fetch(self, feed: Feed) -> End:
        if self._updates_under_way:  # In a closure.
            self._line.enter(DATA)
        else:
            self._begin_fetch(feed)
        return partial(self._fetched, feed)

    def call(self, module: Module) -> End | None:
        if (role := self._models.role_of(module)) is None or (model := role.model()) is None:
            return None
        has_gradients = role.had_gradients = torch.is_grad_enabled()
        self.has_worked = True
        if has_gradients and (model.training or role.trains_in_eval_mode):
            self._learn(role, model)
        elif self._goes_on_validating(role) or (not model.training and not has_gradients and self._is_evaluation(role)):
            self._validate()
            self._validated, self._validates_with_gradients = role, has_gradients
            if not role.is_trained or self._feeds.has_training_batch():
                role.helps_if_again = self._line.steps_done + 1
            return self._cut
        else:
            self._leave_validation()
            self._skip_set_up()
            self._line.work(FORWARD)
            self._saw_call = True
            self._model_calls += 1
            if self._is_passing or self._line.holds:
                self._note_helper(role)
            elif role not in self._doubted:
                self._doubted.append(role)
        return None if self._line.steps_done else self._cut

    def backward(self, trains: bool) -> End | None:
        if self._is_validating and self._validates_with_gradients:  # An attack on the model, or a saliency map.
            return self._cut
        self.has_worked = True
        if not trains:
            return self._aside(BACKWARD)
        self._leave_validation()
        self._line.work(BACKWARD)
        self._confirm()
        if not self._has_backward:
            self._is_blind = not self._saw_call
        self._saw_call, self._has_backward = False, True
        self._in_backward.clear()
        return self._backward_ended

    def updated_in_backward(self, optimizer: object) -> None:
        """Each weight may have an optimizer that its gradient's hook steps."""
        if self._line.named == BACKWARD:
            self._in_backward.append(optimizer)

    def _backward_ended(self, result: object, error: BaseException | None) -> None:
        self._resume()
        if self._in_backward and error is None:
            self._rounds.use(self._in_backward)
            self._has_update, self.has_worked = True, False
            self._end_step()

    def clip(self) -> End | None:
        return self._aside(OPTIMIZER)

    def update(self, optimizer: object, has_closure: bool) -> None:
        if self._updates_under_way:
            # Counted afresh, since torch tells nobody of a step that raised.
            self._updates_under_way = private.optimizer_steps_under_way()
            if self._updates_under_way > 1:
                return
        self._updates_under_way = int(self._begin_update(optimizer, has_closure))

    def updated(self, optimizer: object) -> None:
        if self._updates_under_way:
            self._updates_under_way -= 1
            if not self._updates_under_way:
                self._end_update(optimizer)

    def updated_unseen(self, optimizer: object) -> None:
        """Inside a compiled function, some time since the last event."""
        if self.has_worked:
            if not self._has_update:
                self._rounds.updated.clear()
            self._end_update(optimizer)

    def scaled_update(self, optimizer: object) -> End:
        updates, resume = self._updates, self._aside(OPTIMIZER)

        def end(result: object, error: BaseException | None) -> None:
            # After an overflow the scaler skips the optimizer. That is a step still, as under a trainer.
            if error is None and updates == self._updates and self._begin_update(optimizer, False):
                self._end_update(optimizer)
            elif error is not None and resume:
                resume(result, error)

        return end

    def engine_update(self, engine: deepspeed.Engine) -> End | None:
        if not deepspeed.will_update(engine) or not self._begin_update(engine, False):
            return None
        return lambda result, error: None if error else self._end_update(getattr(engine, "optimizer", None) or engine)

    def checkpoint(self, args: tuple[Any, ...]) -> End | None:
        if any(isinstance(target, io.BytesIO) for target in args[1:2]):  # Pickling a tensor calls torch.save too.
            return None
        self._settle_doubt(None)
        self._leave_validation()
        self._drop_long_tail()
        self._line.begin_span(CHECKPOINT)
        return lambda result, error: self._line.end_span()

    def generate(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        if (role := self._models.role_of(args[0])) is None:
            return None
        # A model that generates for the first step does so for the training, in whichever mode and however seldom.
        role.rolls_out |= not self._line.steps_done
        is_held_out = not self._fed.trains if self._fed else not (args[0].training or role.rolls_out)
        if self._is_validating or (is_held_out and self._line.steps_done and not self._line.holds):
            self._validate()
            return self._cut
        self._skip_set_up()
        self._line.work(FORWARD)
        self._model_calls, self.has_worked = self._model_calls + 1, True
        if self._fed and role not in self._doubted:
            role.had_gradients = False
            self._doubted.append(role)
        generating = Generating(self._recording)
        if not generating.begin():
            return None

        def end(result: object, error: BaseException | None) -> None:
            generating.end(error, None if error else of_rows, args, kwargs, result)
            self._resume()

        return end

    def phase(self, name: str) -> None:
        """The script is about to name a phase."""
        line = self._line
        if not line.steps_done and not self._rounds.updated and name not in self._leading:
            self._leading |= {name} - {OPTIMIZER, OTHER, STARTUP, VALIDATION, CHECKPOINT}
        elif name in self._leading and not line.holds and (torch.is_grad_enabled() or not self._is_validating):
            self._leave_validation()
            line.work(line.named if line.entry is line.step and not line.entry.complete else OTHER)

    def close(self) -> None:
        self._settle_doubt(None)
        self._end_step()
        self._leave_validation()
        self._drop_long_tail()

    # Batches.

    def _begin_fetch(self, feed: Feed) -> None:
        self._settle_doubt(feed)
        self._end_step()
        line = self._line
        if self._is_blind and line.steps_done and not feed.trains and not torch.is_grad_enabled():
            feed.validates = True
        if feed.validates and not line.holds:
            self._fed = feed
            self._validate()
            return
        self._leave_validation()
        self._skip_set_up()
        has_begun = line.steps_done and line.step and not line.step.complete and not self._is_recastable
        if has_begun and not feed.trains:
            line.begin_span(DATA)  # The step has begun its work, and this batch may not be for it.
        elif feed.trains or line.entry.span != DATA:
            line.work(DATA)

    def _fetched(self, feed: Feed, batch: object, error: BaseException | None) -> None:
        if isinstance(error, StopIteration):
            self._exhausted(feed)
        elif error is not None or self._is_validating:
            self._resume()
        else:
            self._line.enter(OTHER)
            self._recording.timing(feed.count, batch, self._recording.counter, self._conventions or Conventions())
            self._fed, self._feeds.waiting[feed], self._has_taken = feed, None, self._has_taken and self._is_passing
            self._line.enter(FORWARD if self._is_passing or self._is_blind else OTHER)

    def _exhausted(self, feed: Feed) -> None:
        line = self._line
        is_unused = not feed.pass_trains and (bool(feed.pending) or self.tally.has_taken_from(feed))
        if self._is_validating:
            self._feeds.drop(feed)
            self._fed = None
            line.idle()
        elif is_unused and not feed.trains and (self._is_blind or len(feed.pending) > 1 or self._is_passing):
            # A whole pass, and no backward: the loop read the data for its statistics, or validated unseen.
            self._feeds.drop(feed)
            self._forget((VALIDATION if self._is_blind or self._is_passing else OTHER) if line.steps_done else STARTUP)
            line.idle()
        elif self._is_passing or self._feeds.waiting:
            self._resume()
        elif self._is_fresh:
            line.entry.kept_phases |= {DATA}
            line.recast(OTHER)
        else:
            line.idle()

    # Validation.

    @property
    def _is_validating(self) -> bool:
        return self._line.entry.span == VALIDATION

    @property
    def _is_fresh(self) -> bool:
        entry = self._line.entry
        return entry is self._line.step and not (entry.complete or self._has_backward or self._is_passing)

    @property
    def _is_recastable(self) -> bool:
        return self._line.entry.span == DATA or (self._is_fresh and not self._feeds.has_training_batch())

    def _is_evaluation(self, role: Role) -> bool:
        """A model that runs in eval mode in every step is a teacher, an encoder, or the maker of its own labels."""
        line = self._line
        is_within_work = self._is_passing or self._updates_under_way or line.holds
        helps = role.helped_step >= line.steps_done or role.helps_if_again == line.steps_done
        return bool(line.steps_done and not is_within_work and not helps)

    def _goes_on_validating(self, role: Role) -> bool:
        """Without a loader, only a teacher's call shows that the next step has begun."""
        is_teacher = role.helped_step == self._line.steps_done and not role.is_trained and role is not self._validated
        return self._is_validating and not (is_teacher and self._fed is None)

    def _settle_doubt(self, next_feed: Feed | None) -> None:
        """Models have run on a batch, or on none, and no backward pass followed."""
        if self._doubted and not self._line.holds:
            fed = self._fed
            is_a_whole_batch = fed is not None and fed is next_feed and not fed.pass_trains
            if is_a_whole_batch or (next_feed is None and not self._line.steps_done and self._is_recastable):
                self._validate()
                self._doubted.clear()

    def _validate(self) -> None:
        if self._fed and not self._fed.pass_trains:
            self._fed.validates = True
        if self._is_validating:
            return
        self._saw_call = False
        if self._is_recastable:
            self._model_calls = 0
            self._line.recast(VALIDATION)
        else:
            self._end_step()
            self._drop_long_tail()
            self._line.begin_span(VALIDATION)

    def _leave_validation(self) -> None:
        if self._is_validating:
            self._validates_with_gradients = False
            self._line.disown()

    # Steps.

    def _learn(self, role: Role, model: Module) -> None:
        if role in self._doubted and self._fed is None and not self._line.steps_done and self._is_recastable:
            self._validate()  # The loop has evaluated the model before its first step.
            self._doubted.clear()
        self._leave_validation()
        self._skip_set_up()
        self._line.work(FORWARD)
        role.is_trained = role.is_in_steps = self._is_passing = self._saw_call = True
        self._model_calls += 1
        self._conventions = self._conventions or Conventions().with_model(model)
        if not self._has_taken or self._fed:
            self._take()

    def _take(self) -> None:
        self.tally.take()
        self._has_taken, self._fed = True, None

    def _confirm(self, is_new_backward: bool = True) -> None:
        if not self._has_taken:
            self._take()
        self.tally.confirm(is_new_backward and not (self._updates_under_way and self._has_backward))
        for role in self._doubted:
            self._note_helper(role)
        # The backward pass is that of a model in eval mode, as one is after from_pretrained.
        for role in () if self._is_passing else self._doubted:
            if (
                role.had_gradients
                and (model := role.model())
                and any(each.requires_grad for each in model.parameters())
            ):
                role.is_trained = role.trains_in_eval_mode = True
        self._doubted.clear()
        self._is_passing = self._has_taken = False
        self._fed = None

    def _note_helper(self, role: Role) -> None:
        role.is_in_steps, role.helped_step = True, self._line.steps_done + 1

    def _begin_update(self, optimizer: object, has_closure: bool) -> bool:
        """False for a step on nothing, with which libraries have an optimizer make its state."""
        line = self._line
        if self.has_worked or has_closure:
            if self._is_validating and self._validated and self._validates_with_gradients:
                self._validated.trains_in_eval_mode = True
            self._leave_validation()
            if not self._has_update:
                self._rounds.updated.clear()
            line.work(OPTIMIZER)
        elif line.entry is line.step and self._rounds.updated and not self._rounds.has_had_its_turn(optimizer):
            line.enter(OPTIMIZER)
        else:
            return False
        return True

    def _end_update(self, optimizer: object) -> None:
        self._updates += 1
        self._has_update = self._line.step is not None and not self._line.step.complete
        self._line.enter(OTHER)
        if self.has_worked and not self._has_backward:  # The gradients came from autograd.grad, or from no backward.
            self._confirm(is_new_backward=False)
        self.has_worked = self._is_passing = False
        if self._rounds.add(optimizer):
            self._end_step()

    def _end_step(self) -> None:
        step = self._line.step
        if step is not None and not step.complete and self._has_update:
            self.tally.end_step()
            if step.step == 1:
                self.first_step_calls_and_batches = self._model_calls, step.micro_batches
            self._line.complete_step(step.step)
            self._has_backward = self._has_update = False

    def _skip_set_up(self) -> None:
        line = self._line
        if line.steps_done or self._has_backward or line.entry is not line.step or line.holds:
            return
        if line.now_s() - line.last_s > _SET_UP_PAUSE_S and not self._updates_under_way:
            self._forget(STARTUP)

    def _forget(self, span: str) -> None:
        """What has run since the last backward pass was no training."""
        self.tally.drop_taken()
        self._doubted.clear()
        self._is_passing = self._has_taken = self._saw_call = False
        if self._is_fresh or self._line.entry.span == DATA:
            self._model_calls = 0
            self._line.recast(span)

    def _drop_long_tail(self) -> None:
        line = self._line
        if line.entry.complete and line.now_s() - line.last_s > max(_TAIL_S, line.last_s - line.entry.start_s):
            line.disown()

    def _aside(self, phase: str) -> End | None:
        line = self._line
        if line.entry is not line.step or line.entry.complete:
            return None
        before = line.named
        line.enter(phase)
        return lambda result, error: line.enter(before)

    def _resume(self, *outcome: object) -> None:
        if self._is_validating:
            self._line.cut()
        self._line.enter(FORWARD if self._is_passing else OPTIMIZER if self._updates_under_way else OTHER)

    def _cut(self, *outcome: object) -> None:
        self._line.cut()
