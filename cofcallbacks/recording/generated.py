"""A step's generated tokens, which arrive call by call, and from a device only later."""

from torch import Tensor

from cofcallbacks.counting.texts import Uncounted
from cofcallbacks.recording.entry import Entry
from cofcallbacks.recording.recording import Recording

COLUMN = "generated_tokens"


class _Tally:
    """Gives the step its column once it settles. With one call uncounted it gives none: a part is not the whole."""

    def __init__(self, entry: Entry) -> None:
        self._notes = entry.notes
        self.counts: list[int | Tensor | None] = []

    def __call__(self, has_arrived: bool) -> None:
        known = [each for each in self.counts if isinstance(each, int) or (each is not None and has_arrived)]
        if len(known) == len(self.counts):
            self._notes[COLUMN] = sum(map(int, known))


def _tally(entry: Entry) -> _Tally | None:
    return next((call for call in entry.on_settled if isinstance(call, _Tally)), None)


def calls_counted(entry: Entry) -> int:
    return len(tally.counts) if (tally := _tally(entry)) else 0


def add_generated(recording: Recording, entry: Entry, count: int | Tensor | Uncounted) -> None:
    """Before the time line's next mark, whose event then tells that the count has reached the host."""
    if (tally := _tally(entry)) is None:
        tally = _Tally(entry)
        entry.on_settled += (tally,)
    if isinstance(count, Uncounted):
        recording.record.lack(COLUMN, count)
        tally.counts.append(None)
    elif isinstance(count, Tensor) and not count.is_cpu:
        tally.counts.append(recording.job.device.read_later(count))
    else:
        tally.counts.append(int(count))
