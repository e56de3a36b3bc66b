"""Calls a recording's probes when they ask for it, and switches off one that fails."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from cofcallbacks.errors import Unavailable, is_strict, log
from cofcallbacks.recording.budget import OwnCost
from cofcallbacks.recording.job import Job
from cofcallbacks.recording.probe import Context, Probe
from cofcallbacks.recording.rank_record import RankRecord
from cofcallbacks.recording.scalars import Scalars, Window
from cofcallbacks.recording.timeline import Timeline

SomeProbe = TypeVar("SomeProbe", bound=Probe)


class ProbeSet:
    _timeline: Timeline

    def __init__(self, probes: Sequence[Probe], record: RankRecord, cost: OwnCost) -> None:
        self.names = frozenset(probe.name for probe in probes)
        self._probes, self._record, self._cost = list(probes), record, cost
        self._unsaid: list[str] = []
        self._warns = False

    def begin_to_warn(self, rank: int) -> None:
        """Of what this machine cannot measure. One rank is enough."""
        self._warns = rank == 0
        while self._warns and self._unsaid:
            log.warning(self._unsaid.pop(0))

    def find(self, kind: type[SomeProbe]) -> SomeProbe | None:
        return next((probe for probe in self._probes if isinstance(probe, kind)), None)

    def prepare(self, job: Job) -> None:
        for probe in self._probes:
            self._guarded(probe, partial(probe.prepare, job))

    def start(self, timeline: Timeline, context: Context) -> None:
        self._timeline, timeline.wake = timeline, self._wake
        for probe in self._probes:
            probe.context = context
        self.each(lambda probe: probe.start())

    def each(self, call: Callable[[Probe], None]) -> None:
        for probe in self._probes:
            self._guarded(probe, partial(call, probe))
        timeline, probes = self._timeline, self._probes
        timeline.wake_step = min([probe.wake_step for probe in probes], default=math.inf)
        timeline.watchers = tuple(partial(self._watch, probe) for probe in probes if probe.watching)
        timeline.span_watchers = tuple(partial(self._watch, probe) for probe in probes if probe.watches_spans)

    def rouse(self, sleeper: Probe) -> None:
        def errand() -> None:
            sleeper.wake_step = self._timeline.wake_step = 0

        self._timeline.errands.append(errand)

    def scalars(self, window: Window) -> Scalars:
        scalars = window.manual_scalars()
        self.each(lambda probe: scalars.update(probe.scalars(window)))
        return scalars

    def release(self) -> None:
        for probe in self._probes:
            self._release(probe)

    def _wake(self, step: int) -> None:
        with self._cost.timed():
            self.each(lambda probe: probe.wake(step) if step >= probe.wake_step else None)

    def _watch(self, probe: Probe, ended: str, entering: str) -> None:
        if probe in self._probes:
            with self._cost.timed():
                self._guarded(probe, partial(probe.boundary, ended, entering))

    def _guarded(self, probe: Probe, call: Callable[[], None]) -> None:
        try:
            call()
        except Exception as error:
            if not is_strict() or isinstance(error, Unavailable):
                # A probe may keep its error, whose traceback would keep the user's frames alive, with all their locals.
                error.__traceback__ = None
            if probe not in self._probes:
                return
            self._probes = [other for other in self._probes if other is not probe]
            self._release(probe)
            if not isinstance(error, Unavailable):
                self._record.note_failure(probe.name, probe.name, error)
                return
            self._record.lack(probe.name, str(error))
            (log.warning if self._warns else self._unsaid.append)(f"cofcallbacks: no {probe.name}: {error}")

    def _release(self, probe: Probe) -> None:
        try:
            probe.release()
        except Exception as error:
            self._record.note_failure(probe.name, probe.name, error)
