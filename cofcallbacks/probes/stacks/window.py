"""A few seconds in which py-spy samples the training thread, each sample placed on the time line."""

import os
import signal
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator

from cofcallbacks.recording.entry import Entry
from cofcallbacks.recording.probe import Position
from cofcallbacks.sampling.frame import Stack
from cofcallbacks.sampling.marker import Marker
from cofcallbacks.sampling.spy import NewSpy

# It only tells Python from compiled code, for the lines that take much of a step.
_GIL_RATE_HZ = 40
_STRETCHES_AHEAD = 3

# A stack, the seconds that it stands for, and the entry and the phase in which it was seen.
Placed = tuple[Stack, float, Entry, str]


class StackWindow:
    def __init__(
        self,
        new_spy: NewSpy,
        rate_hz: int,
        at: Position,
        marker: Marker,
        thread: int,
        place_of: Callable[[Stack], Hashable],
    ) -> None:
        """`thread`: the kernel's id of the training thread."""
        self._at, self._marker, self._thread, self._place_of = at, marker, thread, place_of
        # Of each stretch between two boundaries. Flat lists, since tuples would bring on garbage collections.
        self._entries: list[Entry] = []
        self._phases: list[str] = []
        # py-spy may be reading a number as the next is shown, so none is freed meanwhile.
        self._numbers: list[str] = []
        marker.show("0")
        self._all = new_spy(os.getpid(), rate_hz, False)
        self._with_gil = new_spy(os.getpid(), _GIL_RATE_HZ, True)
        at.on_boundary = self._stretch_ended

    def has_ended(self) -> bool:
        return self._all.has_ended()

    def hurry(self) -> None:
        self._all.hurry()

    def close(self, drop: bool = False) -> tuple[list[Placed], dict[Stack, float]]:
        """The samples, and for how long each stack held the GIL."""
        for spy in (self._all, self._with_gil):
            spy.stop(signal.SIGKILL if drop else signal.SIGINT)
        try:
            threads, duration_s = self._all.result()
        finally:
            self._at.on_boundary = None
            with_gil = self._with_gil.result().threads.get(self._thread, [])
        self._stretch_ended(self._at.entry, self._at.phase)
        placed = self._placed(threads.get(self._thread, []), threads.get(self._marker.native_id or 0, []), duration_s)
        return list(placed), {stack: count / _GIL_RATE_HZ for stack, count in Counter(with_gil).items()}

    def _stretch_ended(self, entry: Entry, phase: str) -> None:
        """On the training thread. Only now is it known whose time that was."""
        self._entries.append(entry)
        self._phases.append(phase)
        self._numbers.append(number := str(len(self._phases)))
        self._marker.show(number)

    def _placed(self, stacks: list[Stack], marks: list[Stack], duration_s: float) -> Iterator[Placed]:
        if len(stacks) != len(marks):  # They cannot be paired.
            return
        owners = [entry.owner(phase) for entry, phase in zip(self._entries, self._phases, strict=True)]
        numbers = (int(mark[-1].file) if mark and mark[-1].file.isdecimal() else len(owners) for mark in marks)
        seen = [(stack, number) for stack, number in zip(stacks, numbers, strict=True) if number < len(owners)]
        places = {stack: self._place_of(stack) for stack in set(stacks)}
        indices = caught_up([(places[stack], number) for stack, number in seen], owners)
        for (stack, _), index in zip(seen, indices, strict=True):
            yield stack, duration_s / len(stacks), self._entries[index], self._phases[index]


def caught_up(seen: list[tuple[Hashable, int]], phases: list[str]) -> list[int]:
    """Each sample's stretch, from its place in the code and the stretch that its marker showed.

    py-spy reads the marker a little before the training thread, which may have moved on by then. So where a place is
    mostly seen in a phase that begins next, it was in that one.
    """
    counts: dict[Hashable, Counter[str]] = defaultdict(Counter)
    for place, index in seen:
        counts[place][phases[index]] += 1
    return [
        max(range(index, min(index + _STRETCHES_AHEAD + 1, len(phases))), key=lambda at: counts[place][phases[at]])
        for place, index in seen
    ]
