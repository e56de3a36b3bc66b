"""What our own work has cost the training thread, and whether more of it can be afforded."""

import gc
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from cofcallbacks.recording.timeline import Timeline


class Account(NamedTuple):
    """Each kind of work has its own, so that a costly one does not starve the others.

    All the shares together stay under 0.95 %. The rest of the 1 % is for counting batches, which is never left out.
    """

    name: str
    # Of the wall time.
    share: float
    # On top, so that a short run is measured in full.
    advance_s: float


class OwnCost:
    timeline: Timeline

    def __init__(self) -> None:
        self.total_s = 0.0
        self._spent_s: dict[Account, float] = defaultdict(float)
        self._last_s: dict[Account, float] = defaultdict(float)
        self._is_timing = False

    @contextmanager
    def timed(self, account: Account | None = None) -> Iterator[None]:
        """Times work of ours, so that no finding blames the user for it."""
        timeline, is_outermost, self._is_timing = self.timeline, not self._is_timing, True
        entry, collections, start_s = timeline.entry, gc.get_stats()[-1]["collections"], timeline.now_s()
        try:
            yield
        finally:
            cost_s = timeline.now_s() - start_s
            # A full garbage collection walks the whole process, and would have come a moment later without us.
            if account and collections == gc.get_stats()[-1]["collections"]:
                self._spent_s[account] += cost_s
                self._last_s[account] = cost_s
            if is_outermost:
                self._is_timing = False
                self.total_s += cost_s
                entry.own_s += 0.0 if entry.closed else cost_s

    def allows(self, account: Account, times: int = 1) -> bool:
        """Whether the work fits so many times more, at what it cost the last time."""
        wanted_s = self._spent_s[account] + times * self._last_s[account]
        return wanted_s <= account.advance_s + account.share * self.timeline.elapsed_s
