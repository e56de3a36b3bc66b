"""`coftimer`: named timers around any code."""

import functools
import math
import os
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import NamedTuple, ParamSpec, TypeVar, cast

from torch.compiler import is_dynamo_compiling

from cofcallbacks.by_hand.compiled import Traced
from cofcallbacks.by_hand.logger import CofLogger
from cofcallbacks.by_hand.names import printable
from cofcallbacks.by_hand.outlets import Outlets
from cofcallbacks.by_hand.writers import OF_THE_PROCESS, Writers
from cofcallbacks.devices.choice import VENDORS, available_vendor
from cofcallbacks.devices.event_chain import EventChain
from cofcallbacks.devices.vendor import Vendor
from cofcallbacks.errors import InputError, log
from cofcallbacks.recording.recording import under_way
from cofcallbacks.schema.tables import SpanRow

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class _Shared(NamedTuple):
    traced: Traced
    logger: CofLogger
    now_s: Callable[[], float]


class Timer:
    """Intervals add up. Where a timer is started again inside itself, the outermost interval counts."""

    def __init__(self, name: str, shared: _Shared) -> None:
        self.name = name
        self._traced, self._logger, self._now_s = shared
        self._depth = 0
        self._started_s = 0.0
        self._total_s = 0.0
        self._complained = False

    def start(self) -> "Timer":
        if is_dynamo_compiling():
            self._traced.note(self.name)
            return self
        self._depth += 1
        if self._depth == 1:
            self._begin()
        return self

    def stop(self) -> None:
        if is_dynamo_compiling():
            self._traced.note(self.name)
        elif self._depth:
            self._depth -= 1
            if not self._depth:
                self._end()
        elif not self._complained and self.name not in self._traced.names:
            self._complained = True
            self._logger.warning(f"The timer {self.name!r} was stopped, but not started. That interval is left out.")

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
        self._started_s = self._now_s()

    def _end(self) -> None:
        duration_s = self._now_s() - self._started_s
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
            if self.name not in self._traced.names:
                under_way[-1].curves.window.sums[f"cof_timer/{self.name}_ms"] += 1000 * duration_s


class DeviceTimer(Timer):
    """Two events an interval, read once they are done. Only `take_s` waits for the device."""

    def __init__(self, name: str, shared: _Shared, vendor: Vendor) -> None:
        super().__init__(name, shared)
        self._vendor = vendor
        # By the device's index, since an event belongs to the device on which it was first recorded.
        self._chains: dict[int, EventChain[SpanRow | None]] = {}
        self._begun_on: EventChain[SpanRow | None] | None = None
        self._warned = False

    def take_s(self) -> float:
        for chain in self._chains.values():
            if not chain.capturing():
                chain.wait()
        self._read()
        return super().take_s()

    def _current_chain(self) -> EventChain[SpanRow | None] | None:
        """None where the process has not yet used its current GPU: an event would take a context's memory there."""
        if (index := self._vendor.current()) is None:
            return None
        if index not in self._chains and self._vendor.has_used(index):
            events = self._vendor.device(index).events()
            if events is not None:
                self._chains[index] = EventChain(events, math.inf, across_streams=True)
        return self._chains.get(index)

    def _begin(self) -> None:
        super()._begin()
        self._begun_on = self._current_chain()
        if self._begun_on:
            self._begun_on.mark(None, ends_stretch=False)

    def _end(self) -> None:
        chain = self._begun_on
        if chain is None or chain is not self._current_chain():
            if not self._warned:
                self._warned = True
                why = "no GPU was in use when it started" if chain is None else "the current GPU changed"
                log.warning("cofcallbacks: an interval of the timer %r has the host's time, since %s.", self.name, why)
            super()._end()
        elif not chain.mark(self._place(self._now_s() - self._started_s), ends_stretch=True):
            self._traced.note(self.name)  # A captured event times nothing, and the replays never come here.
        self._read()
        if under_way:
            under_way[-1].drains.add(self._read)

    def _read(self) -> None:
        for chain in self._chains.values():
            for place, duration_s in chain.read():
                if duration_s is not None:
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
    def __init__(
        self, writers: Writers, vendors: Sequence[Vendor] = VENDORS, now_s: Callable[[], float] = perf_counter
    ) -> None:
        self._timers: dict[str, Timer] = {}
        self._outlets, self._vendors, self._traced = Outlets("time", writers), vendors, Traced()
        self._shared = _Shared(self._traced, writers.logger, now_s)

    def __call__(self, name: str, cuda_timer: bool = False) -> Timer:
        """The one timer of that name. The call that first names it chooses its clock."""
        if is_dynamo_compiling():
            self._traced.note(name)
            return cast(Timer, _Untimed())
        timer = self._timers.get(name)
        if timer is None:
            if not isinstance(name, str):
                raise InputError(f'The name must be text, not {name!r}. Decorate with @coftimer("name").')
            vendor = available_vendor(self._vendors) if cuda_timer else None
            timer = self._timers[name] = (
                DeviceTimer(name, self._shared, vendor) if vendor else Timer(name, self._shared)
            )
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
        times_ms = {name: time_ms for name, time_ms in times_ms.items() if name not in self._traced.names}
        line = " | ".join(["time (ms)", *(f"{name}: {time_ms:.2f}" for name, time_ms in times_ms.items())])
        self._outlets.send(None if timedict else line, times_ms, times_ms)
        return times_ms if timedict else None

    def save(self, root_dir: str | os.PathLike[str] = ".") -> None:
        self._outlets.save(root_dir)


coftimer = CofTimers(OF_THE_PROCESS)
