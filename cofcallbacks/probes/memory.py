"""CofMem's part: samples memory at boundaries, as often as the budget allows."""

import pickle
from collections.abc import Callable

from cofcallbacks.devices.host_memory import HostMemory, host_limit_bytes
from cofcallbacks.devices.memory import MemoryReading
from cofcallbacks.errors import Unavailable, give_up
from cofcallbacks.masking import mask_text
from cofcallbacks.probes import memory_split
from cofcallbacks.probes.holders.search import HolderSearch
from cofcallbacks.probes.memory_leak import LeakAlarm
from cofcallbacks.probes.memory_peak import Peak
from cofcallbacks.recording.budget import Account
from cofcallbacks.recording.probe import Position, Probe
from cofcallbacks.recording.scalars import Scalars, Window
from cofcallbacks.schema import BACKWARD, FORWARD, GIB, OPTIMIZER, OTHER
from cofcallbacks.schema.facts import GpuPeak, MemoryFacts
from cofcallbacks.schema.tables import MemoryRow
from cofcallbacks.store.writer import Place

# The first steps, and then one in so many, are sampled at every boundary.
FIRST_STEPS = 3
FULL_INTERVAL_STEPS = 100
# Between them, one sample at the start of a step shows the trend.
RESTING_INTERVAL_STEPS = 10
# A sample costs some hundred µs. After the first few hundred, steps this fast get these two intervals instead.
_FAST_STEP_S = 0.01
_FAST_FROM_STEPS = 200
_FAST_INTERVALS_STEPS = (5000, 100)
_SAMPLES_A_FULL_STEP = 10
# Once something is seen to grow, so many steps are each sampled, to show where a short epoch frees it.
_CLOSE_STEPS = 100
_SNAPSHOT = "memory_snapshot.pickle"
MEMORY, SPLIT = Account("memory", 0.005, 0.5), Account("split", 0.0008, 0.1)


def memory_row(at: Position, phase: str, source: str, reading: MemoryReading, mm_bytes: int) -> MemoryRow:
    levels = {"ma_bytes": reading.ma_bytes, "mr_bytes": reading.mr_bytes, "rss_bytes": reading.rss_bytes}
    return MemoryRow(at.step_number, at.epoch_s(), phase, source, None, mm_bytes=mm_bytes, resting=None, **levels)


class MemoryProbe(Probe):
    name = "memory"
    wake_step: float = 0
    watches_spans = True

    def __init__(self, reset_peak: bool, snapshot_on_oom: bool) -> None:
        self._resets = reset_peak
        self._snapshots = snapshot_on_oom
        self._keeps_history = self._owns_unreported_peak = False
        self._first_step: int | None = None
        self._woken_step, self._woken_s = 0, 0.0
        self._facts = MemoryFacts()
        self._retries_before: int | None = None
        self._forward_from_bytes: int | None = None
        self._sampled_last_boundary = False
        self._latest: Scalars = {}
        self._holders: HolderSearch | None = None
        self._close_steps_left = _CLOSE_STEPS
        self._alarm: LeakAlarm | None = None

    def start(self) -> None:
        if self.context.is_first_call:
            self._open()
        else:
            self._peak.skip_others_work()
        if self._snapshots:
            self._start_history()
        self._sample(self.context.at.phase, spans_phases=not self.context.is_first_call)
        self._search(self._resume)

    def wake(self, step: int) -> None:
        now_s = self.context.at.last_s
        if self._first_step is None:
            self._first_step = step
        steps = step - self._first_step
        is_fast = steps >= _FAST_FROM_STEPS and now_s - self._woken_s < _FAST_STEP_S * (step - self._woken_step)
        self._woken_step, self._woken_s = step, now_s
        full_steps, resting_steps = _FAST_INTERVALS_STEPS if is_fast else (FULL_INTERVAL_STEPS, RESTING_INTERVAL_STEPS)
        was_due = steps <= FIRST_STEPS or (step - 1) % full_steps == 0
        # A loop's second model may join late, and be freed before the end.
        if steps and (was_due or (steps < FULL_INTERVAL_STEPS and not self.context.job.knows_model_at_once)):
            self._note_state(always=self._facts.optimizer_bytes is None)
        if reading := self._sample(OTHER, spans_phases=not self.watching and steps > 0, resting=True):
            self._search(lambda holders: holders.rested(reading, step, steps))
            if steps >= FIRST_STEPS:
                self._look_for_a_leak(reading, step)
        is_due = steps < FIRST_STEPS or step % full_steps == 0
        self.watching = self._resets or (is_due and self.context.cost.allows(MEMORY, _SAMPLES_A_FULL_STEP))
        self.wake_step = step + 1 if is_due or self._resets else step - step % resting_steps + resting_steps
        self._search(lambda holders: self._follow_growth(holders, step))

    def boundary(self, ended: str, entering: str) -> None:
        reading = self._sample(ended, spans_phases=self._spans_phases())
        self._search(lambda holders: holders.boundary(None if self._spans_phases() else ended, entering))
        if ended == FORWARD and reading:
            self._note_activations(reading)
        self._forward_from_bytes = reading.ma_bytes if entering == FORWARD and reading else None
        # All the step's gradients exist as its update begins, which may free them. A closure makes them only then.
        has_gradients = entering == OPTIMIZER or (ended == OPTIMIZER and not self._facts.gradients_bytes)
        if has_gradients:
            is_early = self._woken_step < (self._first_step or 0) + FIRST_STEPS
            self._note_gradients(always=is_early and not self._facts.gradients_bytes)

    def most_bytes(self, reading: MemoryReading) -> int:
        """MM, with a reading taken in that was made within a phase."""
        at = self.context.at
        phase = at.phase if self._sampled_last_boundary and not self._spans_phases() else None
        return self._peak.take(reading, phase, at.step_number)

    def scalars(self, window: Window) -> Scalars:
        return self._latest

    def loops_ended(self) -> None:
        """The last sample is taken now: Lightning's teardown moves the model off the device."""
        reading = self._sample(self.context.at.phase, self._spans_phases(), always=self.context.is_first_call)
        self._search(lambda holders: holders.finish(reading, ran_out=False))
        if self._first_step is not None:
            self._note_state(always=not self._facts.optimizer_bytes)

    def finish(self, status: str) -> None:
        self._owns_unreported_peak = False
        phase = self.context.at.phase
        if status != "completed":
            reading = self._sample(phase, self._spans_phases(), always=True)
            if status == "oom" and reading:
                if phase == FORWARD:
                    self._note_activations(reading)
                self._note_state(always=True)
                self._note_gradients(always=True)
                self._save_snapshot()
                self._search(lambda holders: holders.finish(reading, ran_out=True))
        self._peak.follow_counter(self.memory.peak_bytes())
        self._publish()

    def release(self) -> None:
        if self._holders:
            self._holders.release()
        if self._owns_unreported_peak:
            self._owns_unreported_peak = False
            self.context.job.device.peak_owner.give_back()
        if self._keeps_history:
            self._keeps_history = False
            self.memory.stop_history()

    def _open(self) -> None:
        device = self.context.job.device
        self.memory = device.memory()
        self._owns_unreported_peak = device.peak_owner.take()
        self._peak = Peak(self.memory, self._resets, self._owns_unreported_peak)
        self._facts = MemoryFacts(self.memory.source, self.memory.limit_bytes(), host_limit_bytes())
        device_kind = None if isinstance(self.memory, HostMemory) else self.context.job.tensor_kind
        self._holders = HolderSearch(self.context, self.memory, device_kind)
        self._alarm = LeakAlarm(self._facts, on_device=device_kind is not None)

    def _look_for_a_leak(self, reading: MemoryReading, step: int) -> None:
        if alarm := self._alarm:
            try:
                alarm.rested(self.context, reading, step, self._holders.between_steps if self._holders else ())
            except Exception as error:
                self._alarm = None
                self.context.out.lack("memory.leak", mask_text(give_up("the warning of a leak", error)))

    def _search(self, call: Callable[[HolderSearch], None]) -> None:
        """The look meets objects of every kind. A fault in it must not cost the samples."""
        if holders := self._holders:
            try:
                call(holders)
            except Exception as error:
                self._holders = None
                holders.release()
                self.context.out.lack("memory.holders", mask_text(give_up("the look at what holds memory", error)))

    def _resume(self, holders: HolderSearch) -> None:
        holders.context = self.context
        holders.boundary(None, self.context.at.phase)

    def _follow_growth(self, holders: HolderSearch, step: int) -> None:
        if holders.wants_boundaries(step):
            self.watching = True
            holders.boundary(None, OTHER)
        is_close = holders.has_found and self._close_steps_left > 0
        self._close_steps_left -= is_close
        if is_close or holders.wants_next_step(step):
            self.wake_step = step + 1

    def _start_history(self) -> None:
        try:
            self.memory.start_history()
        except Unavailable as reason:
            self.context.out.lack("memory.snapshot", str(reason))
        else:
            self._keeps_history = True

    def _spans_phases(self) -> bool:
        """Whether several phases have passed since the last boundary that we were told of."""
        return not self.watching and self.context.at.entry.span in (None, OTHER)

    def _sample(
        self, phase: str, spans_phases: bool, resting: bool = False, always: bool = False
    ) -> MemoryReading | None:
        """None where it costs too much just now: glibc walks every free chunk to sum up its heap."""
        at, cost, follows_a_sample = self.context.at, self.context.cost, self._sampled_last_boundary or not self._latest
        self._sampled_last_boundary = always or self._resets or cost.allows(MEMORY)
        if not self._sampled_last_boundary:
            return None
        with cost.timed(MEMORY):
            reading = self.memory.read()
            known_phase = phase if follows_a_sample and not spans_phases else None
            mm_bytes = self._peak.take(reading, known_phase, at.step_number)
            row = memory_row(at, phase, self.memory.source, reading, mm_bytes)
            row.resting = resting or None
            if self._resets:
                row.phase_peak_bytes = self.memory.peak_bytes()
                self.memory.reset_peak()
            self.context.out.add_row(row)
            # The curve is of one point in the step, or it would zigzag.
            if phase not in (FORWARD, BACKWARD, OPTIMIZER):
                levels = {"MA": reading.ma_bytes, "MM": mm_bytes, "MR": reading.mr_bytes}
                self._latest = {f"cof_memory/{name}_gib": size_bytes / GIB for name, size_bytes in levels.items()}
            self._note_allocator(reading)
            self._publish()
        return reading

    def _note_allocator(self, reading: MemoryReading) -> None:
        if reading.retries is not None:
            self._retries_before = reading.retries if self._retries_before is None else self._retries_before
            self._facts.allocator_retries = reading.retries - self._retries_before
        if len(reading.devices) > 1:
            before_bytes = {was.index: was.peak_bytes for was in self._facts.devices}
            self._facts.limit_bytes = sum(now.limit_bytes for now in reading.devices)
            self._facts.devices = tuple(
                GpuPeak(now.index, max(now.peak_bytes, before_bytes.get(now.index, 0)), now.limit_bytes)
                for now in reading.devices
            )

    def _publish(self) -> None:
        self._peak.fill(self._facts)
        self.context.out.publish(self._facts)

    def _note_activations(self, reading: MemoryReading) -> None:
        if self._forward_from_bytes is not None:
            self._note_most({"activations_bytes": max(0, reading.ma_bytes - self._forward_from_bytes)})

    def _note_state(self, always: bool) -> None:
        job = self.context.job
        if (always or self.context.cost.allows(SPLIT)) and (model := job.model()) is not None:
            with self.context.cost.timed(SPLIT):
                self._note_most(memory_split.state_bytes(job.tensor_kind, model, job.optimizers()))

    def _note_gradients(self, always: bool) -> None:
        job = self.context.job
        if (always or self.context.cost.allows(SPLIT)) and (model := job.model()) is not None:
            with self.context.cost.timed(SPLIT):
                self._note_most(memory_split.gradient_bytes(job.tensor_kind, model, job.optimizers()))

    def _note_most(self, sizes: memory_split.Split) -> None:
        for name, size_bytes in sizes.items():
            if isinstance(size_bytes, int):
                setattr(self._facts, name, max(size_bytes, getattr(self._facts, name) or 0))
                self.context.out.lack(f"memory.{name}", None)
            elif getattr(self._facts, name) is None:
                self.context.out.lack(f"memory.{name}", size_bytes)

    def _save_snapshot(self) -> None:
        if not self._keeps_history:
            return
        data = pickle.dumps(self.memory.snapshot())

        def save(place: Place) -> None:
            (place.part / _SNAPSHOT).write_bytes(data)
            self._facts.snapshot = str((place.part / _SNAPSHOT).relative_to(place.record))

        self.context.out.save(save)
