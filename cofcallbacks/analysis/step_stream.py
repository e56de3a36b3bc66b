"""Takes the ranks' steps as they are read, and condenses the earlier ones once they are too many to hold."""

import math

import numpy as np
import pandas as pd

from cofcallbacks.analysis.condensed import Condensed, condense
from cofcallbacks.analysis.steps import Layout, Numbers, Steps, in_full, marked, without_waits

# Up to here a record is held in full. A longer one's sample has between half as many rows and as many.
ROWS_MOST = 250_000
# So much of that is never condensed for good, since the spans that go with the newest steps may be yet to come.
_NEWEST_SHARE = 0.1


class StepStream:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        # By rank, the step up to which it has been read.
        self.reached: dict[int | None, int] = {}
        self._held: list[Numbers] = []
        self._condensed: Condensed | None = None
        self._first_step = 0
        # The steps before this one are condensed, with so many spans. `_before` has the rows of the last of them.
        self._cut_step, self._cut_spans = -math.inf, 0
        self._before: list[Numbers] = []

    def fits(self, spans: pd.DataFrame, ranks: set[int | None]) -> bool:
        """False where a span or a rank has turned up that the condensed steps should have known of."""
        if self._condensed is None:
            return True
        return ranks <= self.reached.keys() and (spans["step"] < self._cut_step).sum() == self._cut_spans

    def add(self, numbers: Numbers, spans: pd.DataFrame, unread_from_step: float = math.inf) -> None:
        """No row that is still to be read from the files is of a step before `unread_from_step`."""
        self._held.append(numbers)
        if sum(len(each["step"]) for each in self._held) > ROWS_MOST:
            self._settle(spans, unread_from_step)

    def steps(self, spans: pd.DataFrame) -> Steps:
        """Of all that was added. More may be added afterwards."""
        held = self._held_steps()
        if self._condensed is None and len(held) <= ROWS_MOST:
            first, last = (int(held.min()), int(held.max())) if len(held) else (0, 0)
            steps = marked(self._take(self._held, math.inf), first, last)
            return in_full(steps, without_waits(steps, spans, self.layout), self.layout)
        if len(held) > 2 * _NEWEST_SHARE * ROWS_MOST:
            self._settle(spans, math.inf)
        return self._with_held(spans, math.inf).finished()

    def _held_steps(self) -> "np.typing.NDArray[np.int64]":
        return np.concatenate([each["step"] for each in self._held])

    def _settle(self, spans: pd.DataFrame, unread_from_step: float) -> None:
        held = self._held_steps()
        newest = len(held) - 1 - int(_NEWEST_SHARE * ROWS_MOST)
        # A rank that is behind is waited for, but not one that is so far behind that it must have stopped.
        overdue = max(0, len(held) - ROWS_MOST // 2)
        overdue_step, newest_step = np.partition(held, [overdue, newest])[[overdue, newest]]
        awaited_step = max(min(self.reached.values(), default=math.inf) - 1, overdue_step)
        cut_step = min(newest_step, awaited_step, unread_from_step - 1)
        if not (held < cut_step).any() or cut_step <= self._cut_step:
            return
        self._condensed = self._with_held(spans, cut_step)
        self._before = [self._take(self._held, cut_step, cut_step - 1)]
        self._held = [self._take(self._held, math.inf, cut_step)]
        self._cut_step, self._cut_spans = cut_step, int((spans["step"] < cut_step).sum())

    @staticmethod
    def _take(batches: list[Numbers], until_step: float, from_step: float = -math.inf) -> Numbers:
        """Always a copy."""
        masks = [(each["step"] >= from_step) & (each["step"] < until_step) for each in batches]
        chosen = [slice(None) if mask.all() else np.flatnonzero(mask) for mask in masks]
        return {
            name: np.concatenate([each[name][rows] for each, rows in zip(batches, chosen, strict=True)])
            for name in batches[0]
        }

    def _with_held(self, spans: pd.DataFrame, until_step: float) -> Condensed:
        """A wait for another rank reaches into the next step, so one more step is looked at on either side."""
        held = self._held_steps()
        if self._condensed is None:
            self._first_step = int(held.min())
        numbers = self._take([*self._before, *self._held], until_step + 1)
        numbers["is_new"] = numbers["step"] < until_step
        numbers["is_new"][: sum(len(each["step"]) for each in self._before)] = False
        steps = marked(numbers, self._first_step, int(held.max()))
        spans = without_waits(steps, spans[spans["step"].between(self._cut_step - 1, until_step)], self.layout)
        spans = spans[spans["step"].between(self._cut_step, until_step - 1)]
        steps = steps[steps.pop("is_new")]
        return condense(self._condensed, in_full(steps, spans, self.layout), self.layout, ROWS_MOST)
