"""A loader's work as marks on the time line.

Nothing announces what a batch is for. So a fetch begins a step, which is recast if it shows itself to be a validation,
or a look at the data before the training.
"""

from functools import partial

import torch

from cofcallbacks.adapters.loop.feeds import Feed, Feeds
from cofcallbacks.adapters.loop.hooks import End
from cofcallbacks.adapters.loop.steps import Steps
from cofcallbacks.adapters.loop.validation import Validation
from cofcallbacks.counting.texts import Conventions
from cofcallbacks.recording.recording import Recording
from cofcallbacks.schema import DATA, FORWARD, LOADER, METRICS, OTHER, STARTUP, VALIDATION


class Fetches:
    def __init__(self, recording: Recording, feeds: Feeds, steps: Steps, validation: Validation) -> None:
        self._recording, self._line = recording, recording.timeline
        self._feeds, self._steps, self._validation = feeds, steps, validation
        self.conventions: Conventions | None = None
        # Calls inside a compiled function are not seen. Forward then begins where the fetch ends.
        self.is_blind = True

    def iterate(self, feed: Feed) -> End | None:
        steps = self._steps
        if self._line.steps_done or steps.has_backward or steps.updates_under_way:
            self._begin(feed)
            if not feed.validates:
                self._line.entry.notes["epoch_start"] = True
            return self._resume
        feed.validates = False
        # Starting the first loader's workers is start-up, as under a trainer. So is what came before.
        if steps.is_open and not any(other.has_iterator for other in self._feeds.waiting):
            self._validation.settle_doubt(feed)
            steps.forget(STARTUP)
        self._line.begin_part()
        return lambda result, error: self._line.end_part(LOADER)

    def fetch(self, feed: Feed) -> End:
        self._begin(feed)
        return partial(self._fetched, feed)

    def _begin(self, feed: Feed) -> None:
        line, steps, validation = self._line, self._steps, self._validation
        if steps.updates_under_way:  # In a closure.
            line.enter(DATA)
            return
        validation.settle_doubt(feed)
        has_gradients = torch.is_grad_enabled()
        if self.is_blind and line.steps_done and not feed.trains and not has_gradients:
            feed.validates = True
        elif has_gradients and feed.was_without_gradients and (feed.trains or not line.steps_done):
            feed.validates = False
        feed.was_without_gradients = not has_gradients
        if (feed.validates or (validation.is_on and feed.was_without_gradients)) and not line.holds:
            steps.fed = feed
            if validation.is_on:  # What the loop does with the model's outputs.
                line.end_part(METRICS)
            validation.begin()
            return
        validation.leave()
        steps.skip_sample(feed)
        steps.skip_set_up()
        has_begun = line.steps_done and line.step and not line.step.complete and not validation.can_take_the_entry
        if has_begun and not feed.trains:
            line.begin_span(DATA)  # The step has begun its work, and this batch may not be for it.
        elif feed.trains or line.entry.span != DATA:
            steps.work(DATA)

    def _fetched(self, feed: Feed, batch: object, error: BaseException | None) -> None:
        if isinstance(error, StopIteration):
            feed.is_exhausted = True
            self._exhausted(feed)
        elif error is not None:
            self._resume()
        elif self._validation.is_on:
            if not feed.was_without_gradients:  # The loop may begin to train on this one.
                self._feeds.drop(feed)
                self._count(feed, batch)
            self._resume()
        else:
            self._line.enter(OTHER)
            if feed.trains:  # Nothing more can belong to the last step.
                self._line.deliver_last_step()
            self._count(feed, batch)
            self._feeds.waiting[feed] = None
            self._steps.fetched(feed)
            if self.is_blind:
                self._line.enter(FORWARD)
            else:
                self._steps.resume()

    def _count(self, feed: Feed, batch: object) -> None:
        self._recording.timing(feed.add, batch, self._recording.counter, self.conventions or Conventions())

    def _exhausted(self, feed: Feed) -> None:
        line, steps = self._line, self._steps
        is_unused = not feed.trains and (bool(feed.pending) or steps.tally.has_taken_from(feed))
        if steps.updates_under_way:
            steps.resume()
        elif self._validation.is_on:
            self._feeds.drop(feed)
            steps.fed = None
            line.idle()
        elif is_unused and (self.is_blind or len(feed.pending) > 1 or steps.is_passing):
            # A whole pass, and no backward: the loop read the data for its statistics, or validated unseen.
            self._feeds.drop(feed)
            steps.forget((VALIDATION if self.is_blind or steps.is_passing else OTHER) if line.steps_done else STARTUP)
            line.idle()
        elif steps.is_passing or self._feeds.waiting:
            steps.resume()
        elif steps.is_fresh:
            line.entry.kept_phases |= {DATA}
            steps.recast(OTHER)
        else:
            line.idle()

    def _resume(self, *outcome: object) -> None:
        if self._validation.is_on:
            self._line.end_part(LOADER)
        self._steps.resume()
