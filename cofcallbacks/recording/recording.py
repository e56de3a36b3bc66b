"""The measuring of one call of a trainer, or of one loop, on one rank: it starts, is guarded, and ends here."""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import ParamSpec, TypeVar

from msgspec import structs

from cofcallbacks.counting.batches import BatchCounter, Counted
from cofcallbacks.counting.tensors import elements, tensors_in
from cofcallbacks.devices.host_memory import spare_address_space
from cofcallbacks.errors import describe, give_up, log
from cofcallbacks.patching import Patches
from cofcallbacks.recording.budget import OwnCost
from cofcallbacks.recording.curves import Curves
from cofcallbacks.recording.entry import Entry
from cofcallbacks.recording.failure import failure_of, status_of
from cofcallbacks.recording.hook_times import HookTimes
from cofcallbacks.recording.job import Job, Plan
from cofcallbacks.recording.loss import Divergence, check_loss
from cofcallbacks.recording.pace import Pacer
from cofcallbacks.recording.probe import Context, Probe
from cofcallbacks.recording.probe_set import ProbeSet
from cofcallbacks.recording.rank_record import RankRecord
from cofcallbacks.recording.resume import Resume
from cofcallbacks.recording.scalars import Window
from cofcallbacks.recording.timeline import Hold, Timeline
from cofcallbacks.recording.vigil import Vigil
from cofcallbacks.recording.watchdog import Watchdog
from cofcallbacks.schema import GENERATION, OTHER, PHASES, REWARD, STARTUP, STEP_PHASES
from cofcallbacks.schema.status import (
    COUNTING,
    DEVICE_CLOCK,
    HANGS,
    LAST_STEP,
    RECORD,
    RECORDING,
    Failure,
    RankStatus,
    Status,
)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# A repeated call as short as this neither waits for the disk, nor shows as unfinished meanwhile.
_QUICK_CALL_S = 0.1
_OUR_PHASES = (*PHASES, GENERATION, REWARD)
_USERS_PHASES_MOST = 32
_PHASES = "phases"


class Recording:
    """An adapter moves `timeline` through `guard`, and has `patches` undo what it hooked."""

    def __init__(
        self,
        job: Job,
        probes: Sequence[Probe],
        first: str = STARTUP,
        earlier_s: float = 0.0,
        previous: "Recording | None" = None,
        is_tentative: bool = False,
    ) -> None:
        """`previous`: an earlier call in a loop of evaluations. This one goes on with its segment and its probes.

        `is_tentative`: nothing is written or printed before `open` or `close`, so that `discard` leaves no trace.
        """
        self.job, self.thread = job, threading.get_ident()
        self.patches = Patches()
        # Called at the end, for timers placed by hand whose events were not yet done.
        self.drains: set[Callable[[], None]] = set()
        self.active, self._is_open, self._loops_ended = True, False, False
        self._error_id = id(sys.exc_info()[1])
        self._error_place: tuple[int, str] | None = None
        # A table's columns ignore case, so names that differ only in it are one phase.
        self._names: dict[str, str] = previous._names if previous else {name: name for name in _OUR_PHASES}
        self._phases = set(STEP_PHASES)
        self._has_device = job.device.clock != "host"
        self.record: RankRecord = previous.record if previous else RankRecord(job)
        self.cost: OwnCost = previous.cost if previous else OwnCost()
        self.probes: ProbeSet = previous.probes if previous else ProbeSet(probes, self.record, self.cost)
        self.counter: BatchCounter = previous.counter if previous else job.counter(job.device)
        self.counter.on_error = partial(self.record.note_failure, COUNTING, "counting samples and tokens")
        self.curves = Curves(job, self.record, self.probes, self.cost)
        self.is_first_call = previous is None
        self.resume = resume = Resume(job, self.record)

        if self.is_first_call:
            spare_address_space()
        self.probes.prepare(job)
        before_s = previous.timeline.elapsed_s if previous else 0.0
        self.timeline: Timeline = Timeline(job.device, self._take, first, earlier_s, before_s)
        self.hooks = HookTimes(self.timeline, self.record)
        self.pacer, self._divergence = Pacer(job, self.timeline, lambda: resume.steps_before), Divergence()
        self.vigil = Vigil(job, self.timeline, self.record, self.pacer)
        self.cost.timeline, self.record.progress = self.timeline, self._progress
        self.record.status.status = "unfinished"
        self.record.status.calls += 1
        self.record.status.launch_s += earlier_s if first == STARTUP else 0.0
        with self.cost.timed():
            parts = (job, self.timeline, self.record, self.cost, self.counter, self.pacer)
            self.probes.start(self.timeline, Context(*parts, self.is_first_call, self.probes.names, self.probes.rouse))
            if not is_tentative:
                self.open()
        under_way.append(self)
        try:
            _watchdog.start()
        except RuntimeError as error:  # Python is exiting, or is out of threads.
            self.record.lack(HANGS, f"the watch could not start after {describe(error)}")

    def open(self) -> None:
        if self._is_open:
            return
        self._is_open = True
        self.probes.begin_to_warn(self.job.rank)
        self.resume.open()
        try:
            self.record.open(self.job, self.timeline.started_s + self.timeline.epoch_offset_s)
        except Exception as error:
            self.record.note_failure(RECORD, "the run record", error)
        else:
            if self.is_first_call:
                self.curves.add_own_file(self.resume)

    def discard(self) -> None:
        self.active = False
        if self in under_way:
            under_way.remove(self)
        self.patches.undo()
        self.probes.release()
        if self._is_open:  # The watchdog has just found it stuck.
            self._close_record("completed", None)

    def look(self, paused_s: float, is_innermost: bool) -> None:
        """On the watchdog's thread."""
        if not self.active or HANGS in self.record.status.unmeasured:
            return
        try:
            if self.vigil.look(paused_s, is_innermost) and self.active:
                self.open()
                self.timeline.read_from_aside()
        except Exception as error:
            self.record.note_failure(HANGS, "the watch for hangs", error)

    def guard(self, call: Callable[Arguments, object], /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        """Run code of ours in the user's training. A fault in it ends the recording, and the training goes on."""
        if self.active:
            try:
                call(*args, **kwargs)
            except Exception as error:
                self.switch_off(error)

    def switch_off(self, error: Exception) -> None:
        if not self.active:
            return
        self.record.lack(RECORDING, f"switched off after {describe(error)}")
        try:
            self.close(status="unfinished")
        finally:
            give_up("recording", error)

    def begin_training(self, steps_done: int, checkpoint: object = None) -> None:
        """`checkpoint`: the file that it resumes from."""
        self.timeline.steps_done, self.record.status.trained = steps_done, True
        self.pacer.start_step = steps_done
        self.resume.begin(steps_done, checkpoint)

    def learn_plan(self, plan_of: Callable[[], Plan]) -> None:
        """A trainer that is unlike those we know costs only the time left."""
        try:
            self.job.plan = plan_of()
        except Exception as error:
            self.record.note_failure(LAST_STEP, "the time left", error)

    @contextmanager
    def phase(self, name: str, is_users: bool = False) -> Iterator[None]:
        """Give the time to this phase, whatever is named meanwhile."""
        if (known := self._names.get(name.casefold())) is None and (known := self._add_name(name)) is None:
            yield
            return
        hold = Hold(known, is_users)
        self.guard(self.timeline.hold, hold)
        try:
            yield
        except BaseException as error:
            self.remember_place(error)
            raise
        finally:
            self.guard(self.timeline.release, hold)

    @contextmanager
    def own_phase(self) -> Iterator[None]:
        """For work of ours in the middle of a step."""
        with self.phase(OTHER), self.cost.timed():
            yield

    def _add_name(self, name: str) -> str | None:
        if len(self._names) < len(_OUR_PHASES) + _USERS_PHASES_MOST:
            return self._names.setdefault(name.casefold(), name)
        if _PHASES not in self.record.status.unmeasured:
            reason = (
                f"a run can have {_USERS_PHASES_MOST} phases of its own, so {name!r} and later ones count in others"
            )
            self.record.lack(_PHASES, reason)
            log.warning("cofcallbacks: %s.", reason)
        return None

    def remember_place(self, error: BaseException) -> None:
        """As an error unwinds, the time line moves on. The first call says where it was raised."""
        if id(error) != self._error_id or (self._error_place and not self._place_of(error)):
            self._error_id, self._error_place = id(error), (self.timeline.step_number, self.timeline.phase)

    def count(self, batch: object) -> Counted:
        counted = self.timing(self.counter.count, batch)
        if counted[0][2] is None:  # It has no tokens to tell its size.
            self.timeline.entry.elements += elements(tensors_in(batch))
        return counted

    def note_loss(self, loss: object) -> None:
        if step := self.timeline.step:
            check_loss(loss, step, self.job.device)

    def timing(self, count: Callable[..., Result], *args: object) -> Result:
        """`cost.timed`, without its account and its generator, for counting each batch. That earns 14 µs a step."""
        timeline = self.timeline
        start_s = timeline.now_s()
        result = count(*args)
        cost_s = timeline.now_s() - start_s
        self.cost.total_s += cost_s
        timeline.entry.own_s += cost_s
        return result

    def loops_ended(self) -> None:
        if not self._loops_ended:
            self._loops_ended = self.vigil.have_loops_ended = True
            with self.cost.timed():
                self.probes.each(lambda probe: probe.loops_ended())

    def close(
        self,
        error: BaseException | None = None,
        place: tuple[int, str] | None = None,
        abandoned: bool = False,
        status: Status | None = None,
    ) -> None:
        """`place`: the step and phase in which `error` was raised. `abandoned`: the trainer stopped some time ago."""
        if not self.active:
            return
        self.active = False
        status, failure = status or (status_of(error) if error else "completed"), None
        try:
            try:
                self.patches.undo()
                self.open()
                if error is not None and status != "completed":
                    place = place or self._place_of(error)
                    step, phase = place or (self.timeline.step_number, self.timeline.phase)
                    failure = failure_of(error, step, phase, self.job.named_values)
                self._stop_measuring(status, error, abandoned)
            finally:
                self._close_record(status, failure)
        except Exception as own_error:
            give_up("closing the record", own_error)

    def _stop_measuring(self, status: Status, error: BaseException | None, abandoned: bool) -> None:
        self.vigil.end(is_well=status == "completed")
        if status == "completed":
            self.loops_ended()
        try:
            self.timeline.finish(healthy=status == "completed", until_now=not abandoned)
        except Exception as device_error:
            if error is None:  # Otherwise it is the training's own error again, from a broken device.
                self.record.note_failure(DEVICE_CLOCK, "the device's clock", device_error)
        self.hooks.write()
        for drain in self.drains:
            drain()
        self.probes.each(lambda probe: probe.finish(status))
        # A repeated call's point would fall on the same step, and make a closed logger begin a new file.
        if self.is_first_call:
            self.curves.send(self.curves.window)

    def _close_record(self, status: Status, failure: Failure | None) -> None:
        self.record.status.failure, self.record.status.status = failure, status
        if self in under_way:
            under_way.remove(self)
        self.probes.release()
        self.pacer.end()
        self.job.let_go()
        self.curves.window = Window()
        self.record.writer.close(wait=not (status == "completed" and self._is_quick_repeat(self.timeline.last_s)))

    def _place_of(self, error: BaseException) -> tuple[int, str] | None:
        """An error that the script caught in an earlier step may have had the same id."""
        place = self._error_place
        return place if place and id(error) == self._error_id and place[0] >= self.timeline.steps_done else None

    def _is_quick_repeat(self, now_s: float) -> bool:
        return not self.is_first_call and now_s - self.timeline.started_s < _QUICK_CALL_S

    def _progress(self, status: RankStatus) -> RankStatus:
        """On the writer's thread."""
        timeline, status = self.timeline, structs.replace(status)
        running_s = timeline.now_s() - timeline.last_s if status.status == "unfinished" else 0.0
        if self.active and self._is_quick_repeat(timeline.now_s()):
            status.status = "completed"
        status.step, status.phase = timeline.step_number, timeline.phase
        status.elapsed_s, status.own_cost_s = timeline.elapsed_s + running_s, self.cost.total_s
        status.why_uncounted = self.counter.why_uncounted
        status.beat, status.pace = self.vigil.beat(), self.pacer.read() if self.job.stage == "fit" else None
        return status

    def _take(self, entry: Entry) -> None:
        entry.settle()
        if self.timeline.last_s > self.hooks.due_s:
            self.hooks.write()
        epoch_offset_s = self.timeline.epoch_offset_s
        if entry.span is not None:
            for row in entry.span_rows(epoch_offset_s, self._has_device):
                self.record.add_row(row)
            self.curves.window.add_span(entry)
            self.pacer.add_span(entry)
            if entry.step > self.pacer.start_step:  # A sanity check is no measure of a whole validation.
                self.vigil.limits.learn(entry)
            return
        if not self._phases.issuperset(entry.host_s):
            self._phases.update(entry.host_s)
            self.record.status.phases = tuple(sorted(self._phases.difference(STEP_PHASES)))
            self.vigil.limits.learn(entry)
        self.pacer.add_step(entry)
        if entry.losses and self.job.rank == 0:
            self._divergence.add(entry)
        # Made into a row by the writer, many at a time, while the CPU's caches are warm. That earns 14 µs a step.
        self.record.writer.add("steps", partial(entry.step_row, epoch_offset_s, self._has_device))
        if window := self.curves.add_step(entry):
            # Not now: this may be the middle of any phase, which would be charged for it.
            self.timeline.errands.append(partial(self.curves.send, window))


# For the tools placed by hand. Innermost last: a callback may run a trainer of its own.
under_way: list[Recording] = []
_watchdog = Watchdog(under_way)

# A loader's forked worker has no writer thread, so its rows would only pile up.
os.register_at_fork(after_in_child=under_way.clear)
