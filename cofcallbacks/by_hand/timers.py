"""`coftimer`: named timers around any code."""

import functools
import math
import os
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any, ParamSpec, TypeVar, cast

import torch
from torch.compiler import is_dynamo_compiling

from cofcallbacks.by_hand import compiled
from cofcallbacks.by_hand.logger import coflogger
from cofcallbacks.by_hand.names import printable
from cofcallbacks.by_hand.outlets import Outlets
from cofcallbacks.errors import InputError, log
from cofcallbacks.recording.recording import under_way
from cofcallbacks.schema.tables import SpanRow

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class Timer:
    """Intervals add up. Where a timer is started again inside itself, the outermost interval counts."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._depth = 0
        self._started_s = 0.0
        self._total_s = 0.0
        self._complained = False

    def start(self) -> "Timer":
        if is_dynamo_compiling():
            compiled.note_traced(self.name)
            return self
        self._depth += 1
        if self._depth == 1:
            self._begin()
        return self

    def stop(self) -> None:
        if is_dynamo_compiling():
            compiled.note_traced(self.name)
        elif self._depth:
            self._depth -= 1
            if not self._depth:
                self._end()
        elif not self._complained and self.name not in compiled.traced_timers:
            self._complained = True
            coflogger.warning(f"The timer {self.name!r} was stopped, but not started. That interval is left out.")

    def __enter__(self) -> "Timer":
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def __call__(self, function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        @functools.wraps(function)
        def timed(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            self.start()
            try:
                return function(*args, **kwargs)
            finally:
                self.stop()

        return timed

    def take_s(self) -> float:
        """The sum of the finished intervals, which then starts again from zero."""
        total_s, self._total_s = self._total_s, 0.0
        return total_s

    def _begin(self) -> None:
        self._started_s = perf_counter()

    def _end(self) -> None:
        duration_s = perf_counter() - self._started_s
        self._total_s += duration_s
        if under_way:
            self._record(self._place(duration_s), duration_s)

    def _place(self, host_s: float) -> SpanRow | None:
        if not under_way:
            return None
        at = under_way[-1].timeline
        return SpanRow(
            at.step_number, "timer", printable(self.name), round(at.epoch_s() - host_s, 6), None, round(host_s, 7)
        )

    def _record(self, place: SpanRow | None, duration_s: float) -> None:
        if place and under_way:
            place.duration_s = duration_s
            under_way[-1].record.add_row(place)
            if self.name not in compiled.traced_timers:
                under_way[-1].curves.window.sums[f"cof_timer/{self.name}_ms"] += 1000 * duration_s


class CudaTimer(Timer):
    """Two events an interval, read once they are done. Only `take_s` waits for the device."""

    def __init__(self, name: str, api: Any = torch.cuda) -> None:
        super().__init__(name)
        self._api = api
        self._first: Any = None
        self._first_index: int | None = None
        self._used_indices: set[int] = set()
        self._warned = False
        self._unread: deque[tuple[Any, Any, SpanRow | None]] = deque()

    def take_s(self) -> float:
        if self._unread:
            for _, last, _ in reversed(self._unread):  # They may be on different streams.
                if not last.query():
                    last.synchronize()
            self._read()
        return super().take_s()

    def _index_in_use(self) -> int | None:
        """None where the process has not yet used its current GPU: an event would take a context's memory there."""
        if not self._api.is_initialized():
            return None
        index: int = self._api.current_device()
        if index not in self._used_indices and self._api.memory_reserved(index):
            self._used_indices.add(index)
        return index if index in self._used_indices else None

    def _mark(self) -> Any:
        if self._api.is_current_stream_capturing():
            compiled.note_traced(self.name)  # A captured event times nothing, and the replays never come here.
            return None
        event = self._api.Event(enable_timing=True)
        event.record()
        return event

    def _begin(self) -> None:
        super()._begin()
        self._first_index = self._index_in_use()
        self._first = None if self._first_index is None else self._mark()

    def _end(self) -> None:
        if self._first_index is None or self._first_index != self._index_in_use():
            if not self._warned:
                self._warned = True
                why = "no GPU was in use when it started" if self._first_index is None else "the current GPU changed"
                log.warning("cofcallbacks: an interval of the timer %r has the host's time, since %s.", self.name, why)
            super()._end()
            return
        last = self._mark()
        if self._first is None or last is None:
            return
        self._unread.append((self._first, last, self._place(perf_counter() - self._started_s)))
        self._read()
        if under_way:
            under_way[-1].drains.add(self._read)

    def _read(self) -> None:
        while self._unread and self._unread[0][1].query() and self._unread[0][0].query():
            first, last, place = self._unread.popleft()
            duration_s = first.elapsed_time(last) / 1000
            self._total_s += duration_s
            self._record(place, duration_s)


class _Untimed(Timer):
    """What compiled code gets. Older dynamo enters only an object without an `__init__` of its own."""

    __init__ = object.__init__

    def start(self) -> Timer:
        return self

    def stop(self) -> None:
        pass


class CofTimers:
    def __init__(self) -> None:
        self._timers: dict[str, Timer] = {}
        self._outlets = Outlets("time")

    def __call__(self, name: str, cuda_timer: bool = False) -> Timer:
        """The one timer of that name. The call that first names it chooses its clock."""
        if is_dynamo_compiling():
            compiled.note_traced(name)
            return cast(Timer, _Untimed())
        timer = self._timers.get(name)
        if timer is None:
            if not isinstance(name, str):
                raise InputError(f'The name must be text, not {name!r}. Decorate with @coftimer("name").')
            timer = self._timers[name] = CudaTimer(name) if cuda_timer and torch.cuda.is_available() else Timer(name)
        return timer

    def set_writer(self, writer: str | None, name: str | None = None) -> None:
        """`writer` is a comma list of csv, tb, debug, info, warn and error. `name` names the files."""
        self._outlets.choose(writer, name)

    def log(self, normalizer: float = 1.0, timedict: bool = False) -> dict[str, float] | None:
        """Write each timer's sum in ms over `normalizer`, and reset it. `timedict` returns it in place of the line."""
        if not 0 < normalizer < math.inf:
            raise InputError(f"normalizer must be a positive number, not {normalizer!r}.")
        if is_dynamo_compiling():
            return {} if timedict else None
        times_ms = {name: 1000 * timer.take_s() / normalizer for name, timer in self._timers.items()}
        times_ms = {name: time_ms for name, time_ms in times_ms.items() if name not in compiled.traced_timers}
        line = " | ".join(["time (ms)", *(f"{name}: {time_ms:.2f}" for name, time_ms in times_ms.items())])
        self._outlets.send(None if timedict else line, times_ms, times_ms)
        return times_ms if timedict else None

    def save(self, root_dir: str | os.PathLike[str] = ".") -> None:
        self._outlets.save(root_dir)


coftimer = CofTimers()
