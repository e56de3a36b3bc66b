"""A stretch of the time line with one owner, a step or a span outside steps, and the row that it becomes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import SupportsInt

from cofcallbacks.counting.batches import Counts
from cofcallbacks.schema import BACKWARD, DATA, FORWARD, FORWARD_BACKWARD, LOADER, MODEL, PARTS, SPAN_PHASES
from cofcallbacks.schema.tables import LAG_PHASES, SpanRow

Cell = bool | int | float | str
# Counting a batch takes less, and a column in every row would only lengthen the record.
_OWN_NOTED_FROM_S = 1e-4
# Beside the phases in a span's times. No phase has such a name.
PART_KEYS = {part: f"\0{part}" for part in PARTS}


@dataclass(slots=True, eq=False)
class Entry:
    span: str | None
    step: int
    start_s: float
    host_s: dict[str, float] = field(default_factory=dict)
    complete: bool = False  # The step's update is done. Its logging and callbacks may still follow.
    closed: bool = False
    merged: bool = False  # Forward and backward could not be told apart.
    axis: int = 0  # Where the trainer's loggers put this step.
    micro_batches: int = 0
    samples: int | None = 0
    tokens: int | None = 0
    padded_tokens: int | None = 0
    elements: int = 0  # Of each batch's largest tensor. Without tokens, that tells a long batch from a stall.
    counts_on_device: list[Counts] | None = None
    # What was passed to backward, in the steps in which we looked.
    losses: tuple[float, ...] = ()
    # What the script itself counted, by column. It takes the place of what the batches showed.
    given: tuple[tuple[str, SupportsInt | None], ...] = ()
    notes: dict[str, Cell] = field(default_factory=dict)  # Further columns of its row.
    # In a span, these get rows of their own, as the phases do that the user held in it.
    kept_phases: frozenset[str] = frozenset()
    # Called once the device has got to its end, with whether that is certain.
    on_settled: tuple[Callable[[bool], None], ...] = ()
    # The first part of the same step, which ended with another optimizer's update.
    earlier: "Entry | None" = None
    own_s: float = 0.0  # The part of the host's time that was our own work.

    device_s: dict[str, float] | None = None
    lag_s: dict[str, float] | None = None
    lost: bool = False  # One of its boundaries got no event.
    unread_events: int = 0

    @property
    def duration_s(self) -> float:
        return sum((self.device_s or self.host_s).values())

    @property
    def loss(self) -> float | None:
        """None for a step with several for one batch, as in a GAN or under LBFGS. Their sum is nobody's loss."""
        return sum(self.losses) if self.losses and len(self.losses) == self.micro_batches else None

    def owner(self, phase: str) -> str:
        """The phase under which the record has this entry's time in `phase`."""
        if self.span is None:
            return FORWARD_BACKWARD if self.merged and phase in (FORWARD, BACKWARD) else phase
        return phase if phase in self.kept_phases else self.span

    def count(self, samples: int | None, tokens: int | None, padded: int | None) -> None:
        self.samples = None if samples is None or self.samples is None else self.samples + samples
        self.tokens = None if tokens is None or self.tokens is None else self.tokens + tokens
        self.padded_tokens = None if padded is None or self.padded_tokens is None else self.padded_tokens + padded

    def settle(self) -> None:
        """Take in what the device had still to deliver. Called once all the entry's events are read."""
        if self.earlier:
            self._take_in(self.earlier)
        if self.lost:
            self.device_s = self.lag_s = None
        for counts in self.counts_on_device or ():
            self.count(*map(self._arrived, counts))
        self.counts_on_device = None
        for column in dict(self.given):
            given = [self._arrived(count) for name, count in self.given if name == column]
            setattr(self, column, None if None in given else sum(filter(None, given)))
            self.padded_tokens = None if column == "tokens" else self.padded_tokens
        for call in self.on_settled:
            call(not self.lost)
        if self.merged:
            for times_s in (self.host_s, self.device_s):
                if times_s:
                    times_s[FORWARD_BACKWARD] = times_s.pop(FORWARD, 0.0) + times_s.pop(BACKWARD, 0.0)

    def _take_in(self, earlier: "Entry") -> None:
        if earlier.earlier:
            earlier._take_in(earlier.earlier)
        self.earlier, self.start_s, self.lost = None, earlier.start_s, self.lost or earlier.lost
        for times_s, more_s in ((self.host_s, earlier.host_s), (self.device_s, earlier.device_s)):
            if times_s is not None and more_s:
                times_s |= {phase: times_s.get(phase, 0.0) + time_s for phase, time_s in more_s.items()}
        self.count(earlier.samples, earlier.tokens, earlier.padded_tokens)
        self.elements, self.losses = self.elements + earlier.elements, earlier.losses + self.losses
        self.micro_batches, self.counts_on_device = earlier.micro_batches, earlier.counts_on_device
        self.given, self.on_settled = earlier.given + self.given, earlier.on_settled + self.on_settled
        self.notes, self.own_s = earlier.notes | self.notes, earlier.own_s + self.own_s

    def _arrived(self, count: SupportsInt | None) -> int | None:
        """Without a finished event, nothing says that a tensor's copy has arrived."""
        return count if count is None or isinstance(count, int) else None if self.lost else int(count)

    def step_row(self, epoch_offset_s: float, has_device: bool) -> dict[str, Cell]:
        start_s = round(self.start_s + epoch_offset_s, 6)
        row: dict[str, Cell] = {"step": self.step, "start_s": start_s, "micro_batches": self.micro_batches}
        for name, count in (("samples", self.samples), ("tokens", self.tokens), ("padded_tokens", self.padded_tokens)):
            if count is not None:
                row[name] = count
        if self.elements and self.padded_tokens is None:
            row["elements"] = self.elements
        for clock, times_s in (("host_" if has_device else "", self.host_s), ("", self.device_s)):
            if times_s:
                row[f"{clock}step_s"] = round(sum(times_s.values()), 7)
                for phase, time_s in times_s.items():
                    row[f"{clock}{phase}_s"] = round(time_s, 7)
        if self.lag_s:
            row |= {f"lag_{phase}_s": round(self.lag_s[phase], 6) for phase in LAG_PHASES if phase in self.lag_s}
        if (loss := self.loss) is not None:
            row["loss"] = loss
        if self.own_s > _OWN_NOTED_FROM_S:
            row["own_s"] = round(self.own_s, 6)
        return row | self.notes

    def span_times_s(self, times_s: dict[str, float]) -> dict[str, float]:
        rest_s = sum(time_s for phase, time_s in times_s.items() if phase not in self.kept_phases)
        own = {phase: time_s for phase, time_s in times_s.items() if phase in self.kept_phases}
        return own | {str(self.span): rest_s + own.get(str(self.span), 0.0)}

    def _parts_s(self, times_s: dict[str, float]) -> dict[str, float]:
        """A loop's validation may have begun as what looked like a step."""
        keys = [*PART_KEYS.items(), (LOADER, DATA), (MODEL, FORWARD)]
        parts_s: dict[str, float] = {}
        for part, key in keys:
            if key in times_s and key not in self.kept_phases and key != self.span:
                parts_s[part] = parts_s.get(part, 0.0) + times_s[key]
        return parts_s

    def span_rows(self, epoch_offset_s: float, has_device: bool) -> Iterator[SpanRow]:
        """Where the user held phases in it, their rows come first, end to end."""
        start_s, device_s = self.start_s + epoch_offset_s, self.device_s and self.span_times_s(self.device_s)
        for name, host_s in self.span_times_s(self.host_s).items():
            duration_s = (round(device_s.get(name, 0.0), 7) if device_s else None) if has_device else round(host_s, 7)
            row = SpanRow(self.step, "phase", name, round(start_s, 6), duration_s)
            row.host_duration_s = round(host_s, 7) if has_device else None
            row.own_s = round(self.own_s, 6) if self.own_s > _OWN_NOTED_FROM_S and name == self.span else None
            row.compiled = (name == self.span and "compiled" in self.notes) or None
            if name == self.span and name in SPAN_PHASES:
                for part, part_s in self._parts_s((self.device_s or {}) if has_device else self.host_s).items():
                    setattr(row, f"{part}_s", round(part_s, 7))
            yield row
            start_s += host_s
