"""What a callback adds to a recording, and all that it may touch there."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:  # Most of them load torch, which naming a callback must not.
    from cofcallbacks.counting.batches import BatchCounter
    from cofcallbacks.recording.budget import OwnCost
    from cofcallbacks.recording.entry import Entry
    from cofcallbacks.recording.job import Job
    from cofcallbacks.recording.pace import Pacer
    from cofcallbacks.recording.scalars import Scalars, Window
    from cofcallbacks.schema.facts import Facts
    from cofcallbacks.schema.tables import Row
    from cofcallbacks.store.writer import Place


class Position(Protocol):
    """Where the time line stands. A probe cannot move it."""

    on_boundary: Callable[[Entry, str], None] | None

    @property
    def phase(self) -> str: ...
    @property
    def entry(self) -> Entry: ...
    @property
    def step(self) -> Entry | None: ...
    @property
    def step_number(self) -> int: ...
    @property
    def steps_done(self) -> int: ...
    @property
    def started_s(self) -> float: ...
    @property
    def last_s(self) -> float: ...
    def step_entered(self, phase: str) -> int: ...
    def epoch_s(self) -> float: ...


class Output(Protocol):
    """Any thread may call these. None of them touches the disk."""

    def add_row(self, row: Row) -> None: ...
    def publish(self, facts: Facts) -> None: ...
    def add_settings(self, settings: Mapping[str, object]) -> None: ...
    def withdraw(self, kind: type[Facts]) -> None: ...
    def lack(self, key: str, reason: str | None) -> None: ...
    def save(self, write_file: Callable[[Place], None]) -> None: ...
    def at_each_flush(self, look: Callable[[Place], None]) -> None: ...


@dataclass(frozen=True)
class Context:
    job: Job
    at: Position
    out: Output
    cost: OwnCost
    counter: BatchCounter
    pacer: Pacer
    # False where a loop of evaluations goes on in the same segment.
    is_first_call: bool
    # The names of the probes that started with this one.
    beside: frozenset[str]
    # From any thread: has that probe woken at the next step, whatever its `wake_step`.
    rouse: Callable[[Probe], None]


class Probe:
    """These are called on the training thread. A probe that raises is switched off."""

    name: str
    # From `start` on.
    context: Context
    wake_step: float = math.inf
    # While true, `boundary` is called at every boundary. Change it in `start` or `wake`.
    watching = False
    watches_spans = False
    # Another callback brought it along. One that the user asked for takes its place.
    implied = False

    def prepare(self, job: Job) -> None:
        """Before the time line starts."""

    def start(self) -> None:
        """Once the time line runs."""

    def wake(self, step: int) -> None:
        """At the start of `wake_step`, which this must move on."""

    def boundary(self, ended: str, entering: str) -> None:
        """Between two phases."""

    def scalars(self, window: Window) -> Scalars:
        return {}

    def loops_ended(self) -> None:
        """No step follows, though the trainer has still to tidy up."""

    def finish(self, status: str) -> None:
        """After the time line has ended."""

    def release(self) -> None:
        """Stop whatever was started. Always called, also after a failure, and perhaps twice."""
