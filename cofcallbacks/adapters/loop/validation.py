"""Tells a loop's validation from its training, in which models run without learning too."""

from cofcallbacks.adapters.loop.feeds import Feed, Feeds
from cofcallbacks.adapters.loop.models import Role
from cofcallbacks.adapters.loop.steps import Steps
from cofcallbacks.schema import DATA, VALIDATION


class Validation:
    def __init__(self, steps: Steps, feeds: Feeds) -> None:
        self._steps, self._feeds, self._line = steps, feeds, steps.line
        # The last model that ran in it.
        self.role: Role | None = None

    @property
    def is_on(self) -> bool:
        return self._line.entry.span == VALIDATION

    @property
    def has_gradients(self) -> bool:
        """As for an attack on the model, or a saliency map."""
        return self.is_on and self.role is not None and self.role.had_gradients

    @property
    def can_take_the_entry(self) -> bool:
        return self._line.entry.span == DATA or (self._steps.is_fresh and not self._feeds.has_training_batch())

    def claims(self, role: Role) -> bool:
        """A call that does not learn. A model that runs so in every step is a teacher, an encoder or an actor."""
        line, steps, fed = self._line, self._steps, self._steps.fed
        if self.is_on:
            if role.had_gradients and not fed:  # The script has left its model in eval mode, and trains on.
                return False
            # Without a loader, only a teacher's call shows that the next step has begun.
            return not (
                role.helped_step == line.steps_done and not role.is_trained and role is not self.role and not fed
            )
        if not line.steps_done or steps.updates_under_way or line.holds:
            return False
        if role.had_gradients or steps.passes_through(role):
            return False
        if role.helped_step >= line.steps_done or role.helps_if_again == line.steps_done:
            return False
        if fed and not fed.trains:
            return True
        return role.was_in_eval_mode and (role.is_trained or not (fed and fed.pass_trains))

    def add_call(self, role: Role) -> None:
        self.begin()
        self.role = role
        # Before the first step, the loop may be scoring the batches that it is about to train on.
        if (fed := self._steps.fed) and fed not in self._feeds.waiting and self._line.steps_done:
            fed.pending.clear()
        if not role.is_trained or self._feeds.has_training_batch():
            role.helps_if_again = self._line.steps_done + 1

    def hand_over_batch(self) -> None:
        """A forward pass begins. A batch that a validation has fetched and not used is for that."""
        if self.is_on and (fed := self._steps.fed) and fed.validates and fed.pending and fed.has_iterator:
            fed.validates = False
            self._feeds.waiting[fed] = None

    def settle_doubt(self, next_feed: Feed | None) -> None:
        """Models have run on a batch, and no backward pass has followed. `next_feed` is about to give another."""
        steps, fed = self._steps, self._steps.fed
        if not steps.doubted or self._line.holds:
            return
        if next_feed is None:
            self.settle_before_the_first_step(*steps.doubted)
        elif fed is not None and fed is next_feed and not fed.pass_trains:
            self.begin()
            steps.doubted.clear()

    def settle_before_the_first_step(self, *roles: Role) -> None:
        # One sample at a time, a model acts in an environment.
        evaluated = any(role.was_in_eval_mode and (self._steps.fed or not role.got_one_sample) for role in roles)
        if evaluated and not self._line.steps_done and self.can_take_the_entry:
            self.begin()
            self._steps.doubted.clear()

    def begin(self) -> None:
        if (fed := self._steps.fed) and not fed.pass_trains:
            fed.validates = True
        if self.is_on:
            return
        if fed and fed.pending and fed.was_without_gradients:  # The loop validates on its training batches.
            self._feeds.drop(fed)
        if self.can_take_the_entry:
            self._steps.recast(VALIDATION)
        else:
            self._steps.drop_long_tail()
            self._line.begin_span(VALIDATION)

    def leave(self) -> None:
        """Its last model's call or its last batch was its end."""
        if self.is_on and not self._line.holds:
            self.role = None
            self._line.disown()
