"""A segment as one leg of a job: when it ran, which steps it did, and where it saved. Rank 0 speaks for all."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import msgspec

from cofcallbacks.errors import InputError
from cofcallbacks.schema import CHECKPOINT, KIB
from cofcallbacks.schema.origin import FILE, Origin
from cofcallbacks.schema.tables import SpanRow
from cofcallbacks.store import paths, silence
from cofcallbacks.store.reader import read_segment

_END_BYTES = 64 * KIB
# A status is one interval old at a kill, and older on a busy machine.
_UNWRITTEN_FLUSHES = 4


class Save(NamedTuple):
    start_s: float
    end_s: float
    duration_s: float


class _Step(msgspec.Struct):
    step: int


_STEP, _SPAN = msgspec.json.Decoder(_Step), msgspec.json.Decoder(SpanRow)


def _first_step_in(lines: Iterable[bytes]) -> int | None:
    for line in lines:
        with suppress(ValueError, msgspec.DecodeError):  # A kill may tear a line.
            return _STEP.decode(line).step
    return None


class Leg:
    """Steps are counted as in its own rows, unless a name says that they are the job's."""

    def __init__(self, record: Path, number: int) -> None:
        self.record, self.number = record, number
        self.segment = segment = read_segment(record, number, only_rank=0)
        self.status = segment.statuses.get(0)
        self.stage = segment.manifest.stage if segment.manifest else None
        self.start_s = segment.start_s or 0.0
        ending = self.status or segment.launcher
        self.has_completed = bool(ending and ending.status == "completed")
        # Killed or still running, so it may have done more than it wrote.
        self.has_no_ending = bool(self.status and self.status.status == "unfinished")
        launcher_s = segment.launcher.duration_s if segment.launcher else None
        self.elapsed_s = self.status.elapsed_s if self.status else launcher_s or 0.0
        self.end_s = self.start_s + self.elapsed_s
        environment = segment.manifest.environment if segment.manifest else {}
        command, variables = environment.get("command"), environment.get("variables")
        self.command = [str(word) for word in command] if isinstance(command, list) else []
        self.variables = variables if isinstance(variables, dict) else {}

    @cached_property
    def origin(self) -> Origin | None:
        """None in format 1, and where only a launcher recorded."""
        with suppress(InputError, msgspec.ValidationError):
            return msgspec.convert(paths.read_json(self.segment.path / FILE), Origin)
        return None

    def file(self, table: str) -> Path:
        return paths.table_file(paths.rank_dir(self.segment.path, 0), table)

    @cached_property
    def written_steps(self) -> range:
        """From the two ends of the file, however long it is."""
        with suppress(OSError), self.file("steps").open("rb") as file:
            first = _first_step_in(file.read(_END_BYTES).splitlines())
            file.seek(max(0, file.seek(0, 2) - _END_BYTES))
            last = _first_step_in(reversed(file.read().splitlines()))
            if first is not None and last is not None:
                return range(first, last + 1)
        return range(0)

    @property
    def has_begun(self) -> bool:
        return bool(self.written_steps or (self.origin and self.origin.has_begun))

    @property
    def counted_before(self) -> int:
        if self.origin and self.origin.has_begun:
            return self.origin.counted_before
        return self.written_steps[0] - 1 if self.written_steps else 0

    @property
    def job_steps_before(self) -> int | None:
        if self.origin and self.origin.has_begun:
            return self.origin.steps_before
        return self.counted_before if self.written_steps else None

    @cached_property
    def steps(self) -> int:
        """How many it is known to have done. The status may know of more than have rows."""
        done = [self.counted_before, *self.written_steps[-1:]]
        if status := self.status:
            done += [status.step - 1, status.pace.steps_done if status.pace else 0]
        return max(done) - self.counted_before if self.has_begun else 0

    @property
    def unwritten_s(self) -> float:
        """For how long it may have gone on after its last status."""
        return _UNWRITTEN_FLUSHES * silence.flush_interval_s(self.segment) if self.has_no_ending else 0.0

    def may_have_done(self, job_step: int) -> bool:
        if (before := self.job_steps_before) is None or job_step <= before:
            return False
        if job_step <= before + self.steps or not self.has_no_ending:
            return job_step <= before + self.steps
        pace_s = self.status.pace.step_s if self.status and self.status.pace else None
        step_s = pace_s or (self.elapsed_s / self.steps if self.steps else 0.0)
        return not step_s or job_step <= before + self.steps + math.ceil(self.unwritten_s / step_s)

    def _checkpoint_spans(self) -> Iterator[SpanRow]:
        name = f'"{CHECKPOINT}"'.encode()
        with suppress(OSError), self.file("spans").open("rb") as file:
            for line in (line for line in file if name in line):
                with suppress(ValueError, msgspec.DecodeError):
                    if (span := _SPAN.decode(line)).kind == "phase" and span.name == CHECKPOINT:
                        yield span

    @cached_property
    def saves(self) -> dict[int, Save]:
        """By how many of its steps were done. One save may be several calls."""
        saves: dict[int, Save] = {}
        for span in self._checkpoint_spans():
            if (done := span.step - self.counted_before) > 0 and span.start_s is not None:
                host_s = span.host_duration_s or span.duration_s or 0.0
                so_far = saves.get(done, Save(span.start_s, 0.0, 0.0))
                duration_s = so_far.duration_s + (span.duration_s or host_s)
                saves[done] = Save(so_far.start_s, span.start_s + host_s, duration_s)
        return saves

    def by_its_clock_s(self, modified_s: float) -> float:
        """A file's time comes from the file system's clock, which its status shows beside its own."""
        if not (self.status and self.status.time_s) or silence.is_a_copy(self.segment):
            return modified_s
        return modified_s - (self.segment.written_s[0] - self.status.time_s)
