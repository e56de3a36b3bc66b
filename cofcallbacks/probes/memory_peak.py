"""Follows the process's peak without resetting it, and names the phase in which it was set."""

from cofcallbacks.devices.memory import Memory, MemoryReading
from cofcallbacks.schema import MIB, SPAN_PHASES
from cofcallbacks.schema.facts import MemoryFacts
from cofcallbacks.schema.holders import EVALUATIONS

# Python's own small objects move the heap in every phase, and loading a library raises the resident size.
_HEAP_RISE_BYTES = MIB
_RESIDENT_RISE_BYTES = 16 * MIB
# From step to step the resident size also drifts, as the heap fragments.
_RESIDENT_DRIFT_BYTES = 128 * MIB


class Peak:
    """A `phase` of None says that more than one has passed since the last reading."""

    def __init__(self, memory: Memory, resets: bool, owns_inherited: bool) -> None:
        self._memory, self._resets = memory, resets
        if resets:
            memory.reset_peak()
        self._inherited_bytes = self._counter_bytes = 0 if resets else memory.peak_bytes()
        self._peak_bytes = self._inherited_bytes if owns_inherited else None
        self._place: tuple[str | None, int | None] = None, None
        self._highest_ma_bytes = self._blamed_bytes = 0
        self._resident_bytes = self._inherited_bytes
        self._last: MemoryReading | None = None
        self._training_bytes: int | None = None

    def fill(self, facts: MemoryFacts) -> None:
        facts.peak_phase, facts.peak_step = self._place
        facts.peak_bytes, facts.inherited_peak_bytes = self._peak_bytes, self._inherited_bytes
        facts.training_peak_bytes = self._training_bytes if facts.peak_phase in EVALUATIONS else None

    def take(self, reading: MemoryReading, phase: str | None, step: int) -> int:
        """MM, with this reading taken in."""
        before_bytes = self._peak_bytes
        mm_bytes = self._take(reading, phase, step)
        # An evaluation before the first step has no training to be held against.
        is_evaluation = phase in EVALUATIONS and step > 0
        if self._place[0] not in EVALUATIONS:
            self._training_bytes = None
        elif is_evaluation and self._training_bytes is None:
            self._training_bytes = before_bytes
        return mm_bytes

    def _take(self, reading: MemoryReading, phase: str | None, step: int) -> int:
        place = phase, step if phase else None
        if reading.peak_bytes is not None:
            if self.follow_counter(reading.peak_bytes):
                self._place = place
            # Our own running maximum, so that somebody else's reset does not lower it.
            return max(reading.peak_bytes, self._peak_bytes or 0, self._inherited_bytes)

        last, self._last = self._last or reading, reading
        resident_bytes = self._memory.peak_bytes()
        # The heap keeps no peak, but the resident size's tells of what came and went between two readings.
        unseen_bytes = last.ma_bytes + resident_bytes - last.rss_bytes
        # Python's small objects are not in the heap, and an evaluation may set the peak on top of unused pages.
        if phase in EVALUATIONS:
            has_risen = resident_bytes > self._counter_bytes + _RESIDENT_RISE_BYTES
        else:
            has_risen = resident_bytes > self._resident_bytes + _RESIDENT_DRIFT_BYTES
        has_risen = has_risen or unseen_bytes > self._blamed_bytes + _RESIDENT_RISE_BYTES
        if self.follow_counter(resident_bytes) and has_risen:
            self._blamed_bytes, self._place = max(unseen_bytes, self._blamed_bytes), place
            self._resident_bytes = resident_bytes
        if reading.ma_bytes > self._blamed_bytes + _HEAP_RISE_BYTES:
            self._blamed_bytes, self._place = reading.ma_bytes, place
            self._resident_bytes = resident_bytes
        elif phase in SPAN_PHASES and resident_bytes == self._inherited_bytes and step:
            self._place = None, None  # An older peak hides how much this span took.
        self._highest_ma_bytes = max(self._highest_ma_bytes, reading.ma_bytes)
        return self._highest_ma_bytes

    def follow_counter(self, counter_bytes: int) -> bool:
        """Whether this segment has a new peak. Any change of the shared counter happened in this segment."""
        changed = self._resets or counter_bytes != self._counter_bytes
        self._counter_bytes = counter_bytes
        if not changed or counter_bytes <= (self._peak_bytes or 0):
            return False
        self._peak_bytes = counter_bytes
        return True

    def skip_others_work(self) -> None:
        """Between two calls of a trainer, the counter is not ours."""
        self._counter_bytes, self._last = self._memory.peak_bytes(), None
