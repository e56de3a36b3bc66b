"""How long one run would have spent outside its steps, had it done the work of another."""

import math
from dataclasses import dataclass
from statistics import fmean

from cofcallbacks.analysis.rows import Rows

# Less is the framework's own bookkeeping, whose rhythm would blur that of a hook in the same phase.
_TURN_LEAST_S = 0.01
# Tokens a step are a mean, so two runs' places in their work agree only roughly.
_SAME_PLACE = 0.02


@dataclass(frozen=True)
class PhaseTime:
    """One phase of one run. Places count the run's steps; a turn is one validation, save or round of hooks."""

    steps: int
    before_s: float
    after_s: float
    # Both lie between the first step and the last.
    small_s: float
    between_s: dict[int, float]

    @classmethod
    def of(cls, rows: Rows, phase: str) -> "PhaseTime":
        start, last = int(rows.steps["step"].min()) - 1, int(rows.steps["step"].max())
        spans = rows.outside_spans
        by_step_s = spans[spans["name"] == phase].groupby("step")["total_s"].sum()
        inner_s = by_step_s[(by_step_s.index > start) & (by_step_s.index < last)]
        turns_s = inner_s[inner_s >= _TURN_LEAST_S]
        return cls(
            steps=last - start,
            before_s=float(by_step_s[by_step_s.index <= start].sum()),
            after_s=float(by_step_s[by_step_s.index >= last].sum()),
            small_s=float(inner_s[inner_s < _TURN_LEAST_S].sum()),
            between_s=dict(zip((turns_s.index - start).tolist(), turns_s.tolist(), strict=True)),
        )

    @property
    def turns_s(self) -> list[float]:
        """The last epoch's turn follows the last step, beside what comes only there, such as an export."""
        turns_s = list(self.between_s.values())
        return [*turns_s, min([self.after_s, *turns_s[-1:]])] if self.after_s >= _TURN_LEAST_S else turns_s

    @property
    def ending_s(self) -> float:
        """What follows the last step and is no turn."""
        return self.after_s - sum(self.turns_s[len(self.between_s) :])

    @property
    def period_steps(self) -> float:
        """Turns that stop early, as saves of the best model do, are spread over the whole run."""
        count = len(self.between_s)
        return max(max(self.between_s) / count, self.steps / (count + 1))


def _comes_once(first: PhaseTime, run: PhaseTime, stretch: float) -> bool:
    """Whether the longer run shows that the one turn between the steps does not come again."""
    if not len(first.between_s) == len(run.between_s) == 1:
        return False
    if len(first.turns_s) == len(run.turns_s) == 1:
        return True
    place = max(run.between_s)
    was_due_again = 2 * place < max(run.steps, first.steps * stretch)
    return was_due_again and math.isclose(max(first.between_s) * stretch, place, rel_tol=_SAME_PLACE)


def _repeated_s(first: PhaseTime, run: PhaseTime, steps: float) -> float:
    """The turns and the ending of `run`, had it gone on at its own rhythm for `steps`, or stopped there."""
    turns_s = run.turns_s
    expected = round(len(turns_s) + (steps - run.steps) / run.period_steps, 6)
    # Whether a part of a period has a turn depends on the loop, and `first` shows it.
    count = min(max(len(first.turns_s), math.floor(expected)), math.ceil(expected))
    # The first turn may compile, or start workers.
    return run.ending_s + (turns_s[0] + (count - 1) * fmean(turns_s[1:] or turns_s) if count > 0 else 0.0)


def _borrowed_s(first: PhaseTime, run: PhaseTime) -> float:
    """The same, for a run that ended with the first period of `first` or before it. Only its ending can differ."""
    turns_s = first.turns_s
    if not run.turns_s:
        return run.after_s + sum(turns_s)
    return (first.ending_s + sum(turns_s)) * run.after_s / (first.ending_s + turns_s[0])


def for_same_work_s(first: PhaseTime, run: PhaseTime, steps: float) -> float:
    """`steps` is how many `run` needs for the work of `first`."""
    stretch = steps / first.steps
    fixed_s = run.before_s + run.small_s * steps / run.steps
    if run.between_s and not _comes_once(first, run, stretch):
        return fixed_s + _repeated_s(first, run, steps)
    if first.between_s and not run.between_s:
        periods = run.steps / (min(first.between_s) * stretch)
        # A run that reached the place of the first turn and had none does without.
        if periods < 1 + (_SAME_PLACE if run.turns_s else -_SAME_PLACE):
            return fixed_s + _borrowed_s(first, run)
    return fixed_s + sum(run.between_s.values()) + run.after_s
