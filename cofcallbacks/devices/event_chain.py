"""The one reader of a device's timing events: pooled, read in order once they are done, and never waited for."""

from collections import deque
from collections.abc import Iterator
from typing import Generic, TypeVar

from cofcallbacks.devices.base import Event, Events

Tag = TypeVar("Tag")


class EventChain(Generic[Tag]):
    """An event may end the stretch that the one before it began. One thread marks.

    Another may read only after `admit_thread`, or its query could break a graph capture on the first.
    """

    def __init__(self, events: Events, most: float, across_streams: bool = False) -> None:
        """`most`: events in the pool. Without `across_streams`, a change of stream loses the stretch."""
        self.capturing = events.capturing
        self._events, self._most, self._across_streams = events, most, across_streams
        self._free: list[Event] = []
        self._made = 0
        # Each with whether it ends a stretch.
        self._unread: deque[tuple[Event, Tag, bool]] = deque()
        self._has_beginning = False
        self._previous: Event | None = None

    @property
    def is_full(self) -> bool:
        return not self._free and self._made >= self._most

    @property
    def is_empty(self) -> bool:
        return not self._unread

    def unread_tags(self) -> list[Tag]:
        return [tag for _, tag, _ in list(self._unread)]

    def mark(self, tag: Tag, ends_stretch: bool) -> bool:
        """Says whether `read` will give a time for the stretch."""
        if self.capturing() or not (self._free or self._made < self._most):
            self._has_beginning = False
            return False
        event = self._free.pop() if self._free else self._create()
        is_timed = (self._events.record(event) or self._across_streams) and self._has_beginning and ends_stretch
        self._has_beginning = True
        self._unread.append((event, tag, is_timed))
        return is_timed

    def read(self) -> Iterator[tuple[Tag, float | None]]:
        """The tag of each event that is done, with the seconds of the stretch that it ends."""
        unread = self._unread
        if not unread or self.capturing():
            return
        while unread and unread[0][0].query():
            event, tag, is_timed = unread[0]
            previous, duration_s = self._previous, None
            if previous is not None:
                # Always from the neighbour: a float32 of milliseconds since the start would be 8 ms coarse in a day.
                duration_s = previous.elapsed_time(event) / 1000 if is_timed else None
                self._free.append(previous)
            unread.popleft()
            self._previous = event
            yield tag, duration_s

    def is_done(self) -> bool:
        return not self._unread or self._unread[-1][0].query()

    def wait(self) -> None:
        for event, _, _ in reversed(self._unread):  # They may be on different streams.
            if not event.query():
                event.synchronize()

    def abandon(self) -> list[Tag]:
        """Of the stretches whose time `read` has still to give, and now never will."""
        tags = [tag for _, tag, is_timed in self._unread if is_timed]
        self._unread.clear()
        self._has_beginning = False
        return tags

    def _create(self) -> Event:
        self._made += 1
        return self._events.create()
