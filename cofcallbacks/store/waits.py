"""Whether a rank that makes no progress is stuck, or only waits for one that has a right to take long.

The ranks ask this before they print, and readers before they report.
"""

from collections.abc import Iterable
from typing import NamedTuple

from cofcallbacks.schema.live import LOADER, Heartbeat


class Standing(NamedTuple):
    """A rank without an ending, which is not known to have died."""

    step: int
    beat: Heartbeat
    # Since its heartbeat was written. Beyond a few flushes, its threads do not run.
    silent_s: float = 0.0
    is_silent: bool = False

    @property
    def is_overdue(self) -> bool:
        beat = self.beat
        if beat.wait is not None:
            return True
        return self.is_silent and beat.limit_s is not None and beat.idle_s + self.silent_s > beat.limit_s


def is_stuck(rank: Standing, others: Iterable[Standing]) -> bool:
    """A rank that has gone on to later steps is none that this one waits for."""
    if not rank.is_overdue:
        return False
    return rank.beat.doing == LOADER or all(other.is_overdue or other.step > rank.step + 1 for other in others)
