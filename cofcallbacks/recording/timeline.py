"""Cuts the wall time into phases. Every instant belongs to one entry and one phase, whatever the order of calls."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple, cast

from cofcallbacks.counting.batches import Counts
from cofcallbacks.devices.base import Device
from cofcallbacks.recording.device_clock import DeviceClock
from cofcallbacks.recording.entry import PART_KEYS, Entry
from cofcallbacks.schema import DATA, OTHER, SPAN_PHASES, STARTUP

# Told the phase that ended and the one that begins.
Watcher = Callable[[str, str], None]


class Hold(NamedTuple):
    phase: str
    # A user's phase keeps its time outside steps too. One of ours, such as generation, is part of a validation there.
    is_users: bool


class Timeline:
    """Finished entries go to `deliver`: at once on the host's clock, and once their events are done on a device's."""

    def __init__(
        self,
        device: Device,
        deliver: Callable[[Entry], None],
        first: str = STARTUP,
        earlier_s: float = 0.0,
        before_s: float = 0.0,
    ) -> None:
        """`earlier_s`: for how long the first span had been running, where the trainer tells us only afterwards.

        `before_s`: the time of the segment's earlier calls.
        """
        self.now_s = device.now_s
        # The phase that gets the time. It is the one that the adapter has named, unless another is held.
        self.phase = self.named = first
        self.holds: list[Hold] = []
        self.steps_done = 0
        self.step: Entry | None = None
        # At which the last validation or checkpoint began.
        self.span_step = -1
        # A loop shows only later whether its step has ended. The last one then waits here to be delivered.
        self.holds_steps_back = False
        self.held_back: Entry | None = None
        # Called at every boundary within a step, and at both ends of a named span. Their cost counts as `other`.
        self.watchers: tuple[Watcher, ...] = ()
        self.span_watchers: tuple[Watcher, ...] = ()
        # `wake` is called at the start of step `wake_step`, so that the steps between cost probes nothing.
        self.wake: Callable[[int], None] = lambda step: None
        self.wake_step: float = math.inf
        # Called once, as the next step or span begins. In a step their cost counts as `other`.
        self.errands: list[Callable[[], None]] = []
        # Told the entry and the phase of each stretch that ends. Unlike a watcher, it must cost next to nothing.
        self.on_boundary: Callable[[Entry, str], None] | None = None
        self._before_s = before_s
        self._deliver = deliver
        self._suspended: list[tuple[str | None, str]] = []
        events = device.events()
        self._clock = events and DeviceClock(events, self.now_s, deliver)
        self.last_s = self.now_s()
        self.epoch_offset_s = time.time() - self.last_s
        self.started_s = self.last_s - earlier_s
        self.entry = Entry(first, 0, self.started_s)
        self.entry.host_s[first] = earlier_s
        if self._clock:
            self.entry.device_s, self.entry.lag_s = {first: earlier_s}, {}
            self._clock.mark(None, first, self.last_s)

    @property
    def step_number(self) -> int:
        """The step under way, or else the last one done."""
        step = self.step
        return step.step if step else self.steps_done

    @property
    def elapsed_s(self) -> float:
        """Until the last boundary."""
        return self._before_s + self.last_s - self.started_s

    def epoch_s(self) -> float:
        return round(self.now_s() + self.epoch_offset_s, 6)

    def open_s(self) -> dict[str, float]:
        """From any thread: by phase, the host's time in the entries that have yet to be delivered, the latest last."""
        clock, entry, phase = self._clock, self.entry, self.phase
        entries = (*(clock.unread_entries() if clock else ()), self.held_back, self.step, entry)
        times_s: dict[str, float] = {}
        for each in filter(None, dict.fromkeys(entries)):
            for name, time_s in each.host_s.copy().items():
                times_s[each.owner(name)] = times_s.get(each.owner(name), 0.0) + time_s
        times_s[entry.owner(phase)] = times_s.pop(entry.owner(phase), 0.0) + self.now_s() - self.last_s
        return {name: round(time_s, 6) for name, time_s in times_s.items()}

    def read_from_aside(self) -> None:
        """From another thread, while the training thread is stuck: deliver what the device has finished."""
        if clock := self._clock:
            clock.read_from_aside()

    def step_entered(self, phase: str) -> int:
        """For a watcher: the step that the phase about to begin belongs to."""
        begins_a_step = phase == DATA and (self.step is None or self.step.complete)
        return self.step_number + begins_a_step

    def enter(self, phase: str) -> None:
        """Move to another phase of the step. Outside steps this does nothing: validation copies batches too."""
        entry, ended = self.entry, self.phase
        if entry is not self.step or phase is self.named:
            return
        self.named = phase
        if self.holds:
            return
        # The bodies of `_change` and `cut`, repeated. That earns 5 µs a step.
        now_s = self.now_s()
        entry.host_s[ended] = entry.host_s.get(ended, 0.0) + (now_s - self.last_s)
        self.last_s = now_s
        if self._clock:
            self._clock.mark(entry, ended, now_s)
        if told := self.on_boundary:
            told(entry, ended)
        if self.watchers:
            self._watch(self.watchers, ended, phase)
        self.phase = phase

    def hold(self, hold: Hold) -> None:
        """Until `release`, this phase gets the time, whatever the adapter names. The innermost hold wins."""
        self.holds.append(hold)
        if hold.phase in SPAN_PHASES:
            self.begin_span(hold.phase)
        else:
            self._change(self._owner(self.named))

    def release(self, hold: Hold) -> None:
        # By identity: a generator may leave its phase after a later one was entered.
        self.holds = [other for other in self.holds if other is not hold]
        if hold.phase in SPAN_PHASES and self.entry.span == hold.phase:
            self.end_span()
        else:
            self._change(self._owner(self.named))

    def work(self, phase: str) -> None:
        """Enter `phase` in the step that still lacks its update, or else in a new one."""
        step = self.step
        if self.entry is step and not step.complete:
            self.enter(phase)
            return
        self._suspended.clear()
        self._leave(phase)
        if self.step is None:
            number = self.steps_done + 1
            self.step = self.entry = Entry(None, number, self.last_s)
            if number >= self.wake_step or self.errands:
                self.phase = OTHER
                self._run_errands()
                if number >= self.wake_step:
                    self.wake(number)
                self.cut()
        else:
            self.entry = self.step
        self.named, self.phase = phase, self._owner(phase)

    def add_batch(self, counts: Counts, on_device: bool = False, is_new: bool = True) -> None:
        """Not `is_new`: another loader's part of the same micro-batch."""
        step = self.step
        if step is None:
            return
        step.micro_batches += is_new
        if not on_device:
            step.count(*cast("tuple[int | None, int | None, int | None]", counts))
        elif step.counts_on_device is None:
            step.counts_on_device = [counts]
        else:
            step.counts_on_device.append(counts)

    def complete_step(self, axis: int) -> None:
        step = self.step
        if step is not None and not step.complete:
            step.complete = True
            step.axis = axis
            self.steps_done = step.step

    def deliver_last_step(self) -> None:
        step, self.held_back = self.held_back, None
        if step is not None:
            self._close(step)

    def join_last_step(self) -> bool:
        """The step under way is the rest of the one that was held back, if there is one."""
        step, last = self.step, self.held_back
        if step is None or last is None:
            return False
        step.earlier, step.step, self.held_back = last, last.step, None
        return True

    def rename(self, phase: str) -> None:
        """The time since the last boundary was that phase's."""
        self.named = self.phase = phase

    def begin_span(self, name: str) -> None:
        """Step outside, until `end_span` or the next `work`. Spans nest: a checkpoint interrupts a validation."""
        self._suspended.append((self.entry.span, self.named))
        self.span_step = self.step_number
        self._switch(name)

    def end_span(self) -> None:
        span, phase = self._suspended.pop() if self._suspended else (OTHER, OTHER)
        if span is None and self.step is not None:
            self._leave(phase)
            self.entry = self.step
            self.named, self.phase = phase, self._owner(phase)
        else:
            self._switch(span or OTHER)

    def idle(self) -> None:
        """Leave the step or the span for `other`."""
        self._suspended.clear()
        if self.entry.span != OTHER:
            self._switch(OTHER)

    def recast(self, span: str) -> None:
        """What looked like the beginning of a step, or like another span, was this span."""
        entry, ended = self.entry, self.phase
        self.cut()
        if entry is self.step:
            self.step, entry.step = None, self.steps_done
        entry.span = self.named = span
        self._watch(self.watchers or self.span_watchers, ended, self._owner(span))
        self.phase = self._owner(span)

    def disown(self) -> None:
        """`idle`, as of the last boundary. A loop does not announce its end, or that of a validation."""
        ended = self.phase
        if self.holds or self.entry.span == OTHER:
            return
        self._suspended.clear()
        self._close_finished()
        self.entry, self.named, self.phase = Entry(OTHER, self.step_number, self.last_s), OTHER, OTHER
        self.cut()
        self._watch(self.watchers or self.span_watchers, ended, OTHER)

    def finish(self, healthy: bool = True, until_now: bool = True) -> None:
        """Deliver everything. Without `until_now` the line ends at its last boundary."""
        self.watchers = self.span_watchers = ()
        try:
            if until_now:
                self.cut()
            if self._clock:
                self._clock.wait(healthy)
                if until_now:
                    self.cut(on_device=False)  # The wait, so that the host's total equals the device's.
        finally:
            if self._clock:
                self._clock.drop_unread()
            self._clock = None
            step = self.step
            if step is not None and not step.complete:
                step.span = OTHER  # Its time has passed, but it is no step.
            for entry in dict.fromkeys((self.held_back, step, self.entry)):
                if entry is not None:
                    self._close(entry)
            self._run_errands()

    def _owner(self, named: str) -> str:
        if not self.holds or (hold := self.holds[-1]).phase in SPAN_PHASES:
            return named
        if hold.is_users:
            self.entry.kept_phases |= {hold.phase}
        return hold.phase

    def _change(self, phase: str) -> None:
        ended = self.phase
        if phase != ended:
            self.cut()
            if self.watchers:
                self._watch(self.watchers, ended, phase)
            self.phase = phase

    def _switch(self, span: str) -> None:
        self._leave(span)
        self.entry = Entry(span, self.step_number, self.last_s)
        self.named, self.phase = span, self._owner(span)
        self._run_errands()

    def _run_errands(self) -> None:
        while self.errands:
            self.errands.pop(0)()

    def _leave(self, entering: str) -> None:
        """End the current entry's turn, and close whatever is finished."""
        entry, ended = self.entry, self.phase
        self.cut()
        if self.holds and self.holds[-1].phase not in SPAN_PHASES and entering not in SPAN_PHASES:
            entering = self.holds[-1].phase
        if self.watchers:
            self._watch(self.watchers, ended, entering)
        elif self.span_watchers and (entry.span not in (None, OTHER) or entering in SPAN_PHASES):
            self._watch(self.span_watchers, ended, entering)
        self._close_finished()

    def _close_finished(self) -> None:
        entry = self.entry
        step = self.step
        if step is not None and step.complete:
            self.step = None
            self.deliver_last_step()
            self.held_back = step
            if not self.holds_steps_back:
                self.deliver_last_step()
        if entry is not step:
            self._close(entry)

    def _watch(self, watchers: tuple[Watcher, ...], ended: str, entering: str) -> None:
        for watcher in watchers:
            watcher(ended, entering)
        self.phase = self.entry.span or OTHER
        self.cut()

    def end_part(self, part: str) -> None:
        """Outside steps: the time since the last boundary was that part of the span."""
        if self.entry.span is not None:
            self.cut(owner=self.phase if self.phase in self.entry.kept_phases else PART_KEYS[part])

    def begin_part(self) -> None:
        if self.entry.span is not None:
            self.cut()

    def cut(self, on_device: bool = True, owner: str | None = None) -> None:
        """A boundary. An adapter may set one within a phase, for `disown` to go back to."""
        now_s, entry, owner = self.now_s(), self.entry, owner or self.phase
        entry.host_s[owner] = entry.host_s.get(owner, 0.0) + (now_s - self.last_s)
        self.last_s = now_s
        if self._clock and on_device:
            self._clock.mark(entry, owner, now_s)
        if told := self.on_boundary:
            told(entry, owner)

    def _close(self, entry: Entry) -> None:
        if self._clock:
            self._clock.close(entry)
        else:
            entry.closed = True
            self._deliver(entry)
