"""Takes the ranks' steps as they are read, and condenses the earlier ones once they are too many to hold."""

import math

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cofcallbacks.analysis.condensed import Condensed, condense
from cofcallbacks.analysis.held_up import can_wait
from cofcallbacks.analysis.steps import Layout, Numbers, Steps, all_of, in_full, marked, without_waits

# So many are held before any is condensed. The sample has between half as many rows and as many.
ROWS_MOST = 250_000
# So much of that is never condensed for good, since the spans that go with the newest steps may be yet to come.
_NEWEST_SHARE = 0.05
# A row with this number is passed over.
NO_STEP = -(2**62)


def _take(batches: list[Numbers], until_step: float, from_step: float = NO_STEP + 1) -> Numbers:
    """Always a copy."""
    masks = [(each["step"] >= from_step) & (each["step"] < until_step) for each in batches]
    ends = np.cumsum([0, *(mask.sum() for mask in masks)])
    kinds = {name: column.dtype for batch in batches for name, column in batch.items()}
    taken = {name: np.empty(ends[-1], kind) for name, kind in kinds.items()}
    for batch, mask, start, end in zip(batches, masks, ends, ends[1:], strict=False):
        rows = np.flatnonzero(mask)
        for name, column in taken.items():
            if name in batch:
                batch[name].take(rows, out=column[start:end], mode="clip")
            else:
                column[start:end] = np.nan
    return taken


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
        if sum(np.count_nonzero(each["step"] != NO_STEP) for each in self._held) > ROWS_MOST:
            self._settle(spans, unread_from_step)

    def steps(self, spans: pd.DataFrame) -> Steps:
        """Of all that was added. More may be added afterwards."""
        held = self._held_steps()
        if self._condensed is None and len(held) <= ROWS_MOST:
            return all_of(_take(self._held, math.inf), spans, self.layout)
        if len(held) > 4 * _NEWEST_SHARE * ROWS_MOST:
            self._settle(spans, math.inf)
        return self._with_held(spans, math.inf).finished()

    def _held_steps(self) -> NDArray[np.int64]:
        return np.concatenate([each["step"][each["step"] != NO_STEP] for each in self._held])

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
        self._before = [_take(self._held, cut_step, cut_step - 1)]
        self._held = [_take(self._held, math.inf, cut_step)]
        self._cut_step, self._cut_spans = cut_step, int((spans["step"] < cut_step).sum())

    def _with_held(self, spans: pd.DataFrame, until_step: float) -> Condensed:
        """A wait for another rank reaches into the next step, so one more step is looked at on either side."""
        held = self._held_steps()
        if self._condensed is None:
            self._first_step = int(held.min())
        steps = marked(_take(self._held, until_step), self.layout, self._first_step, int(held.max()))
        spans = spans[spans["step"].between(self._cut_step - 1, until_step)]
        if can_wait(steps, spans):
            after = _take(self._held, until_step + 1, until_step)
            names = ["rank", "step", *self.layout.times]
            around = (pd.DataFrame(each).reindex(columns=names) for each in (*self._before, after))
            both = pd.concat([steps[names], *around], ignore_index=True)
            spans = without_waits(both, spans, self.layout)
            steps[self.layout.times] = both[self.layout.times].iloc[: len(steps)]
        else:
            spans = without_waits(steps, spans, self.layout)
        spans = spans[spans["step"].between(self._cut_step, until_step - 1)]
        return condense(self._condensed, in_full(steps, spans, self.layout), self.layout, ROWS_MOST)
