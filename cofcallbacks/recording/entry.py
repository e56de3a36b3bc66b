"""A stretch of the time line with one owner, a step or a span outside steps, and the row that it becomes."""

import functools
from dataclasses import dataclass, field
from typing import Any

from cofcallbacks.schema import BACKWARD, DATA, FORWARD, FORWARD_BACKWARD, OPTIMIZER

# Samples, tokens, and tokens with their padding. Each is None if unknown, and a tensor while the device computes it.
Counts = tuple[Any, Any, Any]

_LAG_PHASES = (DATA, FORWARD, BACKWARD, OPTIMIZER)
# Counting a batch takes less, and a column in every row would only lengthen the record.
_OWN_NOTED_FROM_S = 1e-4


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
    counts_on_device: list[Counts] | None = None
    notes: dict[str, Any] | None = None
    own_s: float = 0.0  # The part of the host's time that was our own work.

    device_s: dict[str, float] | None = None
    lag_s: dict[str, float] | None = None
    lost: bool = False  # One of its boundaries got no event.
    unread_events: int = 0

    @property
    def duration_s(self) -> float:
        return sum((self.device_s or self.host_s).values())

    def count(self, samples: int | None, tokens: int | None, padded: int | None) -> None:
        self.samples = None if samples is None or self.samples is None else self.samples + samples
        self.tokens = None if tokens is None or self.tokens is None else self.tokens + tokens
        self.padded_tokens = None if padded is None or self.padded_tokens is None else self.padded_tokens + padded

    def note(self, column: str, value: Any) -> None:
        self.notes = {**(self.notes or {}), column: value}

    def settle(self) -> None:
        """Take in what the device had still to deliver. Called once all the entry's events are read."""
        if self.lost:
            self.device_s = self.lag_s = None
        for counts in self.counts_on_device or ():
            # Without a finished event, nothing says that a tensor's copy has arrived.
            self.count(*(c if c is None or isinstance(c, int) else None if self.lost else int(c) for c in counts))
        self.counts_on_device = None
        if self.merged:
            for times_s in (self.host_s, self.device_s):
                if times_s:
                    times_s[FORWARD_BACKWARD] = times_s.pop(FORWARD, 0.0) + times_s.pop(BACKWARD, 0.0)

    def step_line(self, epoch_offset_s: float, has_device: bool) -> str:
        """The step as a line of JSON. Filling a template costs a third of what `json.dumps` does."""
        host_s = self.host_s
        line = _HEAD % (self.step, self.start_s + epoch_offset_s, self.micro_batches)
        if self.samples is not None:
            line += f',"samples":{self.samples}'
        if self.tokens is not None:
            line += f',"tokens":{self.tokens}'
        if self.padded_tokens is not None:
            line += f',"padded_tokens":{self.padded_tokens}'
        line += _times(("host_" if has_device else ""), host_s)
        if self.device_s:
            line += _times("", self.device_s)
        if self.lag_s:
            line += "".join(f',"lag_{phase}_s":{self.lag_s[phase]:.6f}' for phase in _LAG_PHASES if phase in self.lag_s)
        if self.own_s > _OWN_NOTED_FROM_S:
            line += f',"own_s":{self.own_s:.6f}'
        if self.notes:
            line += "".join(f',"{column}":{str(value).lower()}' for column, value in self.notes.items())
        return line + "}\n"

    def span_row(self, epoch_offset_s: float, has_device: bool) -> dict[str, Any]:
        host_s = round(sum(self.host_s.values()), 7)
        device_s = round(sum(self.device_s.values()), 7) if self.device_s else None
        return {
            "step": self.step,
            "kind": "phase",
            "name": self.span,
            "start_s": round(self.start_s + epoch_offset_s, 6),
            **({"duration_s": device_s, "host_duration_s": host_s} if has_device else {"duration_s": host_s}),
            **({"own_s": round(self.own_s, 6)} if self.own_s > _OWN_NOTED_FROM_S else {}),
        }


_HEAD = '{"step":%d,"start_s":%.6f,"micro_batches":%d'


@functools.cache
def _template(prefix: str, *phases: str) -> str:
    return "".join(f',"{prefix}{name}_s":%.7f' for name in ("step", *phases))


def _times(prefix: str, times_s: dict[str, float]) -> str:
    values = times_s.values()
    return _template(prefix, *times_s) % (sum(values), *values)
