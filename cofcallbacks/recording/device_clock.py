"""The device's side of the time line: one pooled event at each boundary, read once it is done."""

import threading
import time
from collections.abc import Callable

from cofcallbacks.devices.base import Events
from cofcallbacks.devices.event_chain import EventChain
from cofcallbacks.recording.entry import Entry
from cofcallbacks.schema import BACKWARD, FORWARD

EVENTS_MOST = 4096
# Events are read when a step closes. Long steps read in between too, so that a killed run loses little.
_READ_INTERVAL_S = 0.25
_FAILED_DEVICE_WAIT_S = 1.0


class DeviceClock:
    def __init__(self, events: Events, now_s: Callable[[], float], deliver: Callable[[Entry], None]) -> None:
        self._now_s = now_s
        self._deliver, self._admit_thread = deliver, events.admit_thread
        # The watchdog reads while the training thread is stuck, which may go on at any moment.
        self._reading = threading.RLock()
        # The entry and phase that an event ends, and the host's time. No entry: it only begins a stretch.
        self._chain: EventChain[tuple[Entry | None, str, float]] = EventChain(events, EVENTS_MOST)
        self._previous_host_s = 0.0
        self._lag_s = self._forward_lag_s = 0.0
        self._read_due_s = 0.0

    def mark(self, entry: Entry | None, phase: str, host_s: float) -> None:
        """End a stretch of `phase` in `entry`."""
        if host_s > self._read_due_s or self._chain.is_full:
            self.read()
        is_timed = self._chain.mark((entry, phase, host_s), entry is not None)
        if entry is None:
            return
        if is_timed:
            entry.unread_events += 1
        else:
            entry.lost = True

    def close(self, entry: Entry) -> None:
        with self._reading:
            entry.closed = True
            if not entry.unread_events:
                self._deliver(entry)
            self.read()

    def read(self) -> None:
        with self._reading:
            self._read_due_s = self._now_s() + _READ_INTERVAL_S
            for (entry, phase, host_s), device_s in self._chain.read():
                if entry is not None and device_s is not None:
                    self._add(entry, phase, device_s, host_s)
                    self._event_done(entry)
                self._previous_host_s = host_s

    def read_from_aside(self) -> None:
        if not self._chain.is_empty:
            self._admit_thread()
            self.read()

    def unread_entries(self) -> list[Entry | None]:
        return [entry for entry, _, _ in self._chain.unread_tags()]

    def wait(self, healthy: bool) -> None:
        """The one wait, when the trainer ends. After an error the device may never answer, so that wait is short."""
        if self._chain.capturing():
            return
        if healthy:
            self._chain.wait()
        deadline_s = time.monotonic() + _FAILED_DEVICE_WAIT_S
        while not self._chain.is_done() and time.monotonic() < deadline_s:
            time.sleep(0.01)
        self.read()

    def drop_unread(self) -> None:
        with self._reading:
            for entry, _, _ in self._chain.abandon():
                if entry is not None:
                    entry.lost = True
                    self._event_done(entry)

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
