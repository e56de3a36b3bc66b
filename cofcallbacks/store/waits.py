"""Whether a rank that makes no progress is stuck, or only waits for one that has a right to take long.

The ranks ask this before they print, and readers before they report.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from cofcallbacks.schema.live import LOADER, STOPPED, Heartbeat, Process
from cofcallbacks.store import silence
from cofcallbacks.store.reader import Segment


class Standing(NamedTuple):
    """A rank without an ending, which is not known to have died."""

    step: int
    beat: Heartbeat
    # Since its heartbeat was written. Beyond a few flushes, its threads do not run.
    silent_s: float = 0.0
    is_silent: bool = False
    is_stopped: bool = False
    # Its process is on the machine that asks.
    is_here: bool = False

    @property
    def is_overdue(self) -> bool:
        beat = self.beat
        if beat.wait is not None:
            return True
        if self.is_stopped:
            return self.silent_s > beat.least_s
        return self.is_silent and beat.limit_s is not None and beat.idle_s + self.silent_s > beat.limit_s


def standings(
    segment: Segment, silent_s: Mapping[int, float], state_of: Callable[[Process], str | None], is_a_copy: bool
) -> tuple[dict[int, Standing], list[int]]:
    """Of the ranks in `silent_s`: how those with a heartbeat stand, and which are dead."""
    silent_from_s, dead_from_s = silence.silent_from_s(segment), silence.dead_from_s(segment)
    newest_s = min(silent_s.values(), default=0.0)
    alive, dead = {}, []
    for rank, time_s in silent_s.items():
        status = segment.statuses[rank]
        seen = status.beat and state_of(status.beat.process)
        is_here = seen is not None and not is_a_copy
        if seen == "gone" or (not is_here and time_s > dead_from_s):
            dead.append(rank)
        elif status.beat:
            # Where all are silent and out of sight, they may as well have died, or this is a copy.
            is_silent = time_s - (0.0 if is_here else newest_s) > silent_from_s
            alive[rank] = Standing(status.step, status.beat, time_s, is_silent, is_here and seen == STOPPED, is_here)
    return alive, dead


def _may_hold_up(other: Standing, rank: Standing) -> bool:
    """Not one that has gone on to later steps. Nor a silent one whose limit is that of an earlier step."""
    is_outdated = other.is_silent and other.step < rank.step - 1
    return not (other.is_overdue or other.is_stopped or is_outdated or other.step > rank.step + 1)


def is_stuck(rank: Standing, others: Iterable[Standing]) -> bool:
    if not rank.is_overdue:
        return False
    return rank.beat.doing == LOADER or not any(_may_hold_up(other, rank) for other in others)
