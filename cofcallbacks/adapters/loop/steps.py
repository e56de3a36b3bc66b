"""Where a loop stands in its step, and which update ends one."""

import weakref
from typing import NamedTuple

from torch import Tensor

from cofcallbacks.adapters.loop import private
from cofcallbacks.adapters.loop.feeds import Feed
from cofcallbacks.adapters.loop.models import Models, Role
from cofcallbacks.adapters.loop.passes import Passes
from cofcallbacks.adapters.loop.tally import Tally
from cofcallbacks.recording.recording import Recording
from cofcallbacks.schema import DATA, FORWARD, OPTIMIZER, OTHER, STARTUP, VALIDATION

# Before the first batch is trained on, what is followed by a pause this long was part of the set-up.
_SET_UP_PAUSE_S = 0.5
# What follows an update is the step's logging, unless it is longer than this and than the step.
_TAIL_S = 0.1


class _Round(NamedTuple):
    """Of one step: the id of the first weight of each optimizer that updated, and the models that ran."""

    optimizers: set[int]
    roles: set[Role]


class Steps:
    def __init__(self, recording: Recording, tally: Tally, models: Models) -> None:
        self.line, self.tally, self._models = recording.timeline, tally, models
        self._resume = recording.resume
        self.line.holds_steps_back = True
        self.passes = Passes(recording.job)
        # Since the last backward pass: the last loader, and the models that have run without learning.
        self.fed: Feed | None = None
        self.doubted: list[Role] = []
        # A forward pass that learns is under way.
        self.is_passing = False
        self._has_taken = False
        # Since the last update.
        self.has_backward = self.has_worked = self.has_generated = False
        self._last_generated = False
        self.roles: set[Role] = set()
        self.updates = self.updates_under_way = 0
        self._last = _Round(set(), set())
        self._repeats = False
        self._first_weights: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()

    @property
    def is_open(self) -> bool:
        return self.line.entry is self.line.step and not self.line.entry.complete

    @property
    def is_fresh(self) -> bool:
        """The step under way has not yet shown that it is one."""
        return self.is_open and not (self.has_backward or self.is_passing)

    def passes_through(self, role: Role) -> bool:
        """Of a call that does not learn. A pass may be given up, or wait, while another loader is evaluated on."""
        fed = self.fed
        is_held_out = fed and not fed.pass_trains and (role.is_trained or fed.was_without_gradients)
        return self.is_passing and not (is_held_out and role.was_in_eval_mode and not role.had_gradients)

    def work(self, phase: str) -> None:
        """Probes hear of a boundary only within a step, so a new one begins in `other`."""
        if not self.is_open:
            self.line.work(DATA if phase == DATA else OTHER)
        self.line.enter(phase)

    def resume(self, *outcome: object) -> None:
        self.line.enter(FORWARD if self.is_passing else OPTIMIZER if self.updates_under_way else OTHER)

    def fetched(self, feed: Feed) -> None:
        self.fed, self._has_taken = feed, self._has_taken and self.is_passing

    def learn(self, role: Role, inputs: list[Tensor]) -> None:
        role.is_trained = role.is_in_steps = self.is_passing = True
        if not self._has_taken or self.fed:
            self.tally.take(inputs)
            self._has_taken, self.fed = True, None

    def confirm(self, is_new_backward: bool = True) -> None:
        """What has run since the last backward pass was training."""
        if not self._has_taken:
            self.tally.take([])
        self.tally.confirm(is_new_backward and not (self.updates_under_way and self.has_backward))
        for role in self.doubted:
            role.helped(self.line.steps_done + 1)
            # The backward pass is that of a model in eval mode, as one is after from_pretrained.
            if role.had_gradients and not self.is_passing and role.has_weights_to_train():
                role.is_trained = role.trains_in_eval_mode = True
        self.doubted.clear()
        self.is_passing = self._has_taken = False
        self.fed = None

    def forget(self, span: str) -> None:
        """What has run since the last backward pass was no training."""
        self.tally.drop_taken()
        self.doubted.clear()
        self.is_passing = self._has_taken = False
        if self.is_fresh or self.line.entry.span == DATA:
            self.recast(span)

    def recast(self, span: str) -> None:
        if self.is_open:
            self.passes.forget()
            self.roles, self.has_generated = set(), False
        self.line.recast(span)

    def skip_set_up(self) -> None:
        line = self.line
        is_first = not (line.steps_done or self.has_backward or self.tally.has_batch or self.updates_under_way)
        if is_first and self.is_open and not line.holds and line.now_s() - line.last_s > _SET_UP_PAUSE_S:
            self.forget(STARTUP)

    def skip_sample(self, feed: Feed) -> None:
        """Before a fetch. Rollouts come in every step, or get a new loader. Other generated text is a sample."""
        is_sample = self.has_generated and not self._last_generated and feed.trains and not self.fed
        if is_sample and self.is_fresh and not self.line.holds:
            for role in self.roles:
                role.rolls_out = False
            self.forget(VALIDATION)
            self.line.idle()

    def drop_long_tail(self) -> None:
        line = self.line
        if line.entry.complete and line.now_s() - line.last_s > max(_TAIL_S, line.last_s - line.entry.start_s):
            line.disown()

    def enter_optimizer(self, optimizer: object, has_closure: bool) -> None:
        self._models.add_optimizer(optimizer)
        if self.updates_under_way:
            # Counted afresh, since torch tells nobody of a step that raised.
            self.updates_under_way = private.optimizer_steps_under_way()
            if self.updates_under_way > 1:
                return
        self.updates_under_way = int(self.begin_update(optimizer, has_closure))

    def leave_optimizer(self, optimizer: object) -> None:
        if self.updates_under_way:
            self.updates_under_way -= 1
            if not self.updates_under_way:
                self.end_update(optimizer)

    def begin_update(self, optimizer: object, has_closure: bool = False) -> bool:
        """False for a step on nothing, with which libraries have an optimizer make its state."""
        if self.has_worked or has_closure:
            self.work(OPTIMIZER)
            if not self.updates:
                self._resume.note_optimizer(optimizer, self.line.entry)
        elif self.line.entry.complete and self._name(optimizer) not in self._last.optimizers:
            self.line.enter(OPTIMIZER)
        else:
            return False
        return True

    def end_update(self, optimizer: object) -> None:
        line, name = self.line, self._name(optimizer)
        self._models.add_optimizer(optimizer)
        self.updates += 1
        line.enter(OTHER)
        if (step := line.step) is None or step.complete:
            self._last.optimizers.add(name)
            return
        if not self.has_backward:  # The gradients came from autograd.grad, or from no backward at all.
            self.confirm(is_new_backward=False)
        if self._goes_on_with_the_last_step(name) and not step.micro_batches and line.join_last_step():
            self._last.optimizers.add(name)
            self._last.roles.update(self.roles)
        else:
            line.deliver_last_step()
            self._repeats = self._last.optimizers == {name} and not step.micro_batches
            self._last = _Round({name}, self.roles)
        samples = step.samples
        self.tally.end_step(step)
        self.passes.end_step(step, samples)
        line.complete_step(step.step)
        self.has_backward = self.has_worked = self.is_passing = False
        self._last_generated, self.has_generated = self.has_generated, False
        self.roles = set()

    def _goes_on_with_the_last_step(self, name: int) -> bool:
        """As a generator's update does after its critic's. Not the first of another model's many, as in a new fold."""
        return name not in self._last.optimizers and not (self._repeats and self.roles.isdisjoint(self._last.roles))

    def _name(self, optimizer: object) -> int:
        """The same for a wrapper and the optimizer in it, and for a new optimizer of the same model."""
        if (name := self._first_weights.get(optimizer)) is None:
            weights = (each for group in getattr(optimizer, "param_groups", ()) for each in group["params"])
            name = self._first_weights[optimizer] = id(next(weights, optimizer))
        return name
