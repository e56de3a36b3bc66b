"""Means with their uncertainty, and whether two of them really differ."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

# Student's t at 97.5 %, for 1 to 10 degrees of freedom.
_T = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)
_Z = 1.96


def _t(freedom: float) -> float:
    if freedom < len(_T):
        # Welch's degrees of freedom are fractional, and log t is nearly straight in their inverse.
        whole = max(1, math.floor(freedom))
        part = (1 / whole - 1 / freedom) * whole * (whole + 1)
        return float(_T[whole - 1] * (_T[whole] / _T[whole - 1]) ** part)
    # The Cornish-Fisher series, good to three digits from here on.
    return _Z + (_Z**3 + _Z) / (4 * freedom) + (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / (96 * freedom**2)


class Estimate(NamedTuple):
    mean: float
    count: int  # type: ignore[assignment]
    variance_of_mean: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Estimate":
        variance = statistics.variance(values) / len(values) if len(values) > 1 else 0.0
        return cls(statistics.fmean(values), len(values), variance)

    @property
    def ci95(self) -> float | None:
        """Half the width of the 95 % interval; None from a single value."""
        return _t(self.count - 1) * math.sqrt(self.variance_of_mean) if self.count > 1 else None


def noise_between(first: Estimate, second: Estimate) -> float | None:
    """The largest difference of means that chance would give 19 times in 20, by Welch's test."""
    if first.count < 2 or second.count < 2:
        return None
    variance = first.variance_of_mean + second.variance_of_mean
    if variance == 0:
        return 0.0
    freedom = 1 / sum((e.variance_of_mean / variance) ** 2 / (e.count - 1) for e in (first, second))
    return _t(freedom) * math.sqrt(variance)
