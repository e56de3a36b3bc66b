"""What a step like each one takes, so that a slow one can be told from one that had more to do."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from cofcallbacks.analysis.steps import generates

STALL_LEAST_S = 0.1


class Typical(NamedTuple):
    """Medians. A step that generates for the next few is no stall among those."""

    generating_s: float
    other_s: float
    padded_tokens: float
    elements: float

    @classmethod
    def of(cls, steps: pd.DataFrame) -> "Typical":
        kinds, sampled = generates(steps), steps["sampled"]
        plain = sampled & ~steps["warm_up"] & ~steps["profiled"] & ~steps["compiled"]
        works = (steps[count][sampled] for count in ("padded_tokens", "elements"))
        return cls(
            *(steps["step_s"][plain & like].dropna().median() for like in (kinds, ~kinds)),
            *(work.median() if work.any() else np.nan for work in works),
        )

    def times_s(self, steps: pd.DataFrame) -> "pd.Series[float]":
        count = "elements" if np.isnan(self.padded_tokens) else "padded_tokens"
        # A long batch is no stall, and attention grows with the square of its length.
        longer: pd.Series[float] = (steps[count] / getattr(self, count)).fillna(1).clip(lower=1) ** 2
        return pd.Series(np.where(generates(steps), self.generating_s, self.other_s), index=steps.index) * longer
