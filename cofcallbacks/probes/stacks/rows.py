"""Turns sampled stacks into the rows of `stacks` and `frames`."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from functools import cache, lru_cache
from typing import NamedTuple

from cofcallbacks.masking import known_secrets, mask_text
from cofcallbacks.recording.probe import Output
from cofcallbacks.sampling.frame import Frame, Stack
from cofcallbacks.sampling.places import Reader, is_sound
from cofcallbacks.schema.code import TRAINER, WAIT, WORKER, FrameRow, StackRow

# Past this many, a new stack ends at its last known frame. The user's line is kept all the same.
_FRAMES_MOST = 20_000
_WORKERS_LOOP, _WORKERS_FETCH = "_worker_loop", "_utils/fetch.py"


class Sample(NamedTuple):
    stack: Stack
    seconds: float
    phase: str
    step: int
    # Its step gets rows of its own.
    stands_out: bool = False


def in_a_worker(stack: Stack) -> Stack:
    """A forked worker's stack begins with its parent's, which does not run there."""
    return stack[next((at for at, frame in enumerate(stack) if frame.function == _WORKERS_LOOP), 0) :]


def _is_whole(stack: Stack) -> bool:
    return bool(stack) and all(map(is_sound, stack))


class StackRows:
    def __init__(self, out: Output, reader: Reader) -> None:
        self._out, self._read = out, lru_cache(maxsize=2048)(reader.read)
        self._module_of = reader.module
        self._frames: dict[tuple[int | None, Frame], int] = {}
        secrets = known_secrets()
        self._masked = cache(lambda file: mask_text(file, secrets))

    def write(
        self,
        process: str,
        samples: Iterable[Sample],
        with_gil_s: Mapping[Stack, float] | None = None,
        last_step: int = 0,
    ) -> None:
        """`with_gil_s`: for how long each stack held the GIL in the same time, where that is known.

        `last_step`: a worker's samples are known only to lie between their step and this one.
        """
        read = self._read
        rows: dict[tuple[object, ...], StackRow] = {}
        lines_s: dict[Frame | None, float] = defaultdict(float)
        for stack, seconds, phase, step, stands_out in (sample for sample in samples if _is_whole(sample.stack)):
            stack, own, call, work = read(stack)
            if process == WORKER and own is None and not any(each.file.endswith(_WORKERS_FETCH) for each in stack):
                work = WAIT
            key = own, stack, phase, stands_out and step
            if (row := rows.get(key)) is None:
                row = rows[key] = StackRow(
                    step, step, phase, process, self._number(stack), 0, 0.0, call=call, work=work
                )
                if own:
                    row.file, row.line, row.function = self._masked(own.file), own.line, own.function
            row.last_step, row.samples, row.seconds = max(step, last_step), row.samples + 1, row.seconds + seconds
            lines_s[own] += seconds
        python_s: dict[object, float] = defaultdict(float)
        for stack, seconds in (with_gil_s or {}).items():
            python_s[read(stack).own] += seconds
        shares: dict[object, float] = {own: min(1.0, python_s[own] / all_s) for own, all_s in lines_s.items() if all_s}
        for (line, *_), row in rows.items():
            row.seconds = round(row.seconds, 6)
            row.python_s = None if with_gil_s is None else round(row.seconds * shares.get(line, 0.0), 6)
            self._out.add_row(row)

    def place_of(self, stack: Stack) -> Hashable:
        """The user's frames, and what the last one calls. One place is almost always in one phase."""
        stack, own, call, work = self._read(stack)
        return (
            stack
            if own is None or work == TRAINER
            else (tuple(frame for frame in stack if self._module_of(frame.file) is None), call)
        )

    def _number(self, stack: Stack) -> int:
        number = None
        for frame in stack:
            if (number, frame) not in self._frames:
                if len(self._frames) >= _FRAMES_MOST and number is not None:
                    break
                new = self._frames[number, frame] = len(self._frames)
                self._out.add_row(FrameRow(new, frame.function, self._masked(frame.file), frame.line, number))
            number = self._frames[number, frame]
        return number or 0
