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
    is_stopped: bool = False

    @property
    def is_overdue(self) -> bool:
        beat = self.beat
        if beat.wait is not None:
            return True
        if self.is_stopped:
            return self.silent_s > beat.least_s
        return self.is_silent and beat.limit_s is not None and beat.idle_s + self.silent_s > beat.limit_s


def _may_hold_up(other: Standing, rank: Standing) -> bool:
    """Not one that has gone on to later steps. Nor a silent one whose limit is that of an earlier step."""
    is_outdated = other.is_silent and other.step < rank.step - 1
    return not (other.is_overdue or other.is_stopped or is_outdated or other.step > rank.step + 1)


def is_stuck(rank: Standing, others: Iterable[Standing]) -> bool:
    if not rank.is_overdue:
        return False
    return rank.beat.doing == LOADER or not any(_may_hold_up(other, rank) for other in others)
