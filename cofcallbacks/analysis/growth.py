"""Tells apart the shapes of a series of memory levels: growth that keeps on, and growth that is freed again."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cofcallbacks.schema import MIB

Series = NDArray[np.float64]

_GROWTH_LEAST_BYTES = 64 * MIB
_GROWTH_LEAST_SHARE = 0.05
_MARKS = 20
# So much of a rise must go for it to count as freed.
_FREED_SHARE = 0.6


class Rise(NamedTuple):
    from_step: int
    to_step: int
    step_bytes: float
    grown_bytes: float


def is_much(grown_bytes: float, from_bytes: float) -> bool:
    return grown_bytes >= max(_GROWTH_LEAST_BYTES, _GROWTH_LEAST_SHARE * from_bytes)


def lasting_rise(steps: Series, levels_bytes: Series, points_least: int) -> Rise | None:
    """Growth that goes on to the end, step by step or in stairs, from any step on. A cache fills, and then rests."""
    if len(steps) < points_least:
        return None
    # A jump early on would dwarf a leak that follows it.
    for share in (0, 0.25, 0.5, 0.75):
        start = int(np.searchsorted(steps, steps[0] + share * (steps[-1] - steps[0])))
        if rise := _rise_from(start, steps, levels_bytes, points_least):
            return rise
    return None


def _rise_from(start: int, steps: Series, levels_bytes: Series, points_least: int) -> Rise | None:
    kept_bytes = np.minimum.accumulate(levels_bytes[::-1])[::-1]  # What is never freed again.
    grown_bytes = kept_bytes[-1] - kept_bytes[start]
    if not is_much(grown_bytes, kept_bytes[start]):
        return None
    marks_bytes = kept_bytes[start] + grown_bytes * (np.arange(_MARKS) + 0.5) / _MARKS
    points = np.unique(np.searchsorted(kept_bytes, marks_bytes))
    onset = points[0] - 1
    # Levels that only wander fall as far as they rise, before the rise too.
    near = slice(start * 2 // 3, None)
    if np.quantile(levels_bytes[near] - kept_bytes[near], 0.85) > grown_bytes / 3:
        return None
    if len(points) == len(steps) - 1:  # Each sample is above the one before.
        points = np.arange(len(steps))
    if len(points) < points_least or steps[-1] - steps[onset] < (steps[-1] - steps[0]) / 10:
        return None
    gaps = np.diff(steps[points])
    slopes = np.diff(kept_bytes[points]) / gaps
    slope = float(np.median(slopes))
    is_even = (slopes > slope / 4).mean() >= 0.8 and slopes[-2:].mean() > slope / 4
    # A few levels may rise by chance, but not by the same amount.
    is_even = is_even and (len(points) > 4 or slopes.min() > 0.7 * slopes.max())
    is_most_of_it = slope * (steps[points[-1]] - steps[points[0]]) >= grown_bytes / 3
    keeps_on = steps[-1] - steps[points[-1]] <= 1.25 * np.median(gaps)
    if not (is_even and is_most_of_it and keeps_on):
        return None
    return Rise(int(steps[onset]), int(steps[-1]), slope, float(grown_bytes))


def falls(levels_bytes: Series) -> list[int]:
    """The samples at which most of a large rise has just been freed."""
    if not len(levels_bytes) or np.ptp(levels_bytes) < _GROWTH_LEAST_BYTES:
        return []
    found, low_bytes = [], float(levels_bytes[0])
    for at, (before_bytes, level_bytes) in enumerate(pairwise(levels_bytes.tolist()), 1):
        risen_bytes = before_bytes - low_bytes
        if before_bytes - level_bytes >= _FREED_SHARE * risen_bytes and is_much(risen_bytes, low_bytes):
            found.append(at)
            low_bytes = level_bytes
        low_bytes = min(low_bytes, level_bytes)
    return found


def freed_rises(steps: Series, levels_bytes: Series, points_least: int) -> list[tuple[Rise, int]]:
    """Each steady rise that ended in a fall, with the step by which it was freed."""
    return [
        (rise, int(steps[end]))
        for start, end in pairwise([0, *falls(levels_bytes)])
        if (rise := lasting_rise(steps[start:end], levels_bytes[start:end], points_least))
    ]
