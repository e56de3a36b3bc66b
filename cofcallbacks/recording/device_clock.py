"""The device's side of the time line: one pooled event at each boundary, read once it is done."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

from cofcallbacks.devices.base import Events
from cofcallbacks.recording.entry import Entry
from cofcallbacks.schema import BACKWARD, FORWARD

EVENTS_MOST = 4096
# Events are read when a step closes. Long steps read in between too, so that a killed run loses little.
_READ_INTERVAL_S = 0.25
_FAILED_DEVICE_WAIT_S = 1.0


class DeviceClock:
    def __init__(self, events: Events, now_s: Callable[[], float], deliver: Callable[[Entry], None]) -> None:
        self._events = events
        self._now_s = now_s
        self._deliver = deliver
        self._free: list[Any] = []
        self._made = 0
        # The event, the entry and phase that it ends, and the host's time. No entry: it only starts a chain.
        self._unread: deque[tuple[Any, Entry | None, str, float]] = deque()
        self._chained = False
        self._previous: Any = None
        self._previous_host_s = 0.0
        self._lag_s = self._forward_lag_s = 0.0
        self._read_due_s = 0.0

    def mark(self, entry: Entry | None, phase: str, host_s: float) -> None:
        """End a stretch of `phase` in `entry`."""
        event = None
        if not self._events.capturing():
            if host_s > self._read_due_s or (not self._free and self._made == EVENTS_MOST):
                self.read()
            event = self._take()
        # Events on two streams say nothing of each other.
        is_chained = event is not None and self._events.record(event) and self._chained
        if entry is not None and not is_chained:
            entry.lost = True
            entry = None
        self._chained = event is not None
        if event is not None:
            self._unread.append((event, entry, phase, host_s))
            if entry is not None:
                entry.unread_events += 1

    def close(self, entry: Entry) -> None:
        if not entry.unread_events:
            self._deliver(entry)
        if not self._events.capturing():
            self.read()

    def read(self) -> None:
        """Never from another thread: a query there can break a graph capture on this one."""
        unread = self._unread
        self._read_due_s = self._now_s() + _READ_INTERVAL_S
        while unread and unread[0][0].query():
            event, entry, phase, host_s = unread[0]
            if entry is not None:
                # Always from the neighbour: a float32 of milliseconds since the start would be 8 ms coarse in a day.
                device_s = self._previous.elapsed_time(event) / 1000
                self._add(entry, phase, device_s, host_s)
            unread.popleft()
            if self._previous is not None:
                self._free.append(self._previous)
            self._previous, self._previous_host_s = event, host_s
            if entry is not None:
                self._event_done(entry)

    def wait(self, healthy: bool) -> None:
        """The one wait, when the trainer ends. After an error the device may never answer, so that wait is short."""
        if not self._unread or self._events.capturing():
            return
        last = self._unread[-1][0]
        if healthy:
            last.synchronize()
        deadline_s = time.monotonic() + _FAILED_DEVICE_WAIT_S
        while not last.query() and time.monotonic() < deadline_s:
            time.sleep(0.01)
        self.read()

    def drop_unread(self) -> None:
        while self._unread:
            _, entry, _, _ = self._unread.popleft()
            if entry is not None:
                entry.lost = True
                self._event_done(entry)

    def _take(self) -> Any:
        if self._free:
            return self._free.pop()
        if self._made == EVENTS_MOST:
            return None
        self._made += 1
        return self._events.create()

    def _add(self, entry: Entry, phase: str, device_s: float, host_s: float) -> None:
        if entry.device_s is None or entry.lag_s is None:
            entry.device_s, entry.lag_s = {}, {}
        entry.device_s[phase] = entry.device_s.get(phase, 0.0) + device_s
        # The clocks drift apart. An event ends after it was recorded and before it was seen done, which bounds that.
        lag_s = self._lag_s + device_s - (host_s - self._previous_host_s)
        self._lag_s = max(0.0, min(lag_s, self._now_s() - host_s))
        if phase == FORWARD:
            self._forward_lag_s = self._lag_s
            # What training_step does after backward is forward too, but the queue then holds backward's work.
            entry.lag_s.setdefault(FORWARD, self._lag_s)
            return
        entry.lag_s[phase] = self._lag_s
        if phase == BACKWARD:
            entry.lag_s[FORWARD] = self._forward_lag_s

    def _event_done(self, entry: Entry) -> None:
        entry.unread_events -= 1
        if entry.closed and not entry.unread_events:
            self._deliver(entry)
