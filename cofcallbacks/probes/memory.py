"""CofMem's part: samples memory at boundaries, as often as the budget allows."""

import pickle
from typing import Any

from cofcallbacks.devices.cuda import CudaMemory
from cofcallbacks.devices.host_memory import host_limit_bytes
from cofcallbacks.devices.memory import MemoryReading
from cofcallbacks.errors import Unavailable
from cofcallbacks.probes import memory_split
from cofcallbacks.probes.memory_peak import Peak
from cofcallbacks.recording.budget import MEMORY, SPLIT
from cofcallbacks.recording.probe import Probe
from cofcallbacks.recording.recording import Recorder
from cofcallbacks.recording.scalars import Scalars, Window
from cofcallbacks.schema import BACKWARD, FORWARD, GIB, OPTIMIZER, OTHER
from cofcallbacks.store.writer import Place

# The first steps, and then one in so many, are sampled at every boundary.
FIRST_STEPS = 3
FULL_INTERVAL_STEPS = 100
# Between them, one sample at the start of a step shows the trend.
RESTING_INTERVAL_STEPS = 10
# A sample costs some hundred µs. After the first full interval, steps this fast get these two intervals instead.
_FAST_STEP_S = 0.01
_FAST_INTERVALS_STEPS = (5000, 100)
_SAMPLES_A_FULL_STEP = 10
_SNAPSHOT = "memory_snapshot.pickle"


def memory_row(recorder: Recorder, phase: str, source: str, reading: MemoryReading, mm_bytes: int) -> dict[str, Any]:
    return {
        "step": recorder.timeline.step_number,
        "start_s": recorder.epoch_s(),
        "phase": phase,
        "source": source,
        "ma_bytes": reading.ma_bytes,
        "mm_bytes": mm_bytes,
        "mr_bytes": reading.mr_bytes,
        "rss_bytes": reading.rss_bytes,
    }


class MemoryProbe(Probe):
    name = "memory"
    wake_step: float = 0
    watches_spans = True

    def __init__(self, reset_peak: bool, snapshot_on_oom: bool) -> None:
        self._resets = reset_peak
        self._snapshots = snapshot_on_oom
        self._history: CudaMemory | None = None
        self._first_step: int | None = None
        self._woken_step, self._woken_s = 0, 0.0
        self._facts: dict[str, Any] = {}
        self._retries_before: int | None = None
        self._forward_from_bytes: int | None = None
        self._sampled_last_boundary = False
        self._latest: Scalars = {}

    def start(self) -> None:
        if self.recorder.calls == 1:
            self._open()
        else:
            self._peak.skip_others_work()
        if self._snapshots:
            self._start_history()
        self._sample(self.recorder.timeline.phase, spans_phases=self.recorder.calls > 1)

    def wake(self, step: int) -> None:
        now_s = self.recorder.timeline.last_s
        if self._first_step is None:
            self._first_step = step
        steps = step - self._first_step
        is_fast = steps >= FULL_INTERVAL_STEPS and now_s - self._woken_s < _FAST_STEP_S * (step - self._woken_step)
        self._woken_step, self._woken_s = step, now_s
        full_steps, resting_steps = _FAST_INTERVALS_STEPS if is_fast else (FULL_INTERVAL_STEPS, RESTING_INTERVAL_STEPS)
        was_due = steps <= FIRST_STEPS or (step - 1) % full_steps == 0
        if steps and was_due:
            self._note_state(always="optimizer_bytes" not in self._facts)
        self._sample(OTHER, spans_phases=not self.watching and steps > 0, resting=True)
        is_due = steps < FIRST_STEPS or step % full_steps == 0
        self.watching = self._resets or (is_due and self.recorder.can_afford(MEMORY, _SAMPLES_A_FULL_STEP))
        self.wake_step = step + 1 if is_due or self._resets else step - step % resting_steps + resting_steps

    def boundary(self, ended: str, entering: str) -> None:
        reading = self._sample(ended, spans_phases=self._spans_phases())
        if ended == FORWARD and reading:
            self._note_activations(reading)
        self._forward_from_bytes = reading.ma_bytes if entering == FORWARD and reading else None
        # The one moment at which all the step's gradients exist, however many micro-batches it has.
        if ended == OPTIMIZER and self._woken_step < (self._first_step or 0) + FIRST_STEPS:
            self._note_gradients(always="gradients_bytes" not in self._facts)

    def most_bytes(self, reading: MemoryReading) -> int:
        """MM, with a reading taken in that was made within a phase."""
        timeline = self.recorder.timeline
        phase = timeline.phase if self._sampled_last_boundary and not self._spans_phases() else None
        return self._peak.take(reading, phase, timeline.step_number)

    def scalars(self, window: Window) -> Scalars:
        return self._latest

    def loops_ended(self) -> None:
        """The last sample is taken now: Lightning's teardown moves the model off the device."""
        is_first_call = self.recorder.calls == 1
        self._sample(self.recorder.timeline.phase, self._spans_phases(), always=is_first_call)
        if self._first_step is not None:
            self._note_state(always=not self._facts.get("optimizer_bytes"))

    def finish(self, status: str) -> None:
        phase = self.recorder.timeline.phase
        if status != "completed":
            reading = self._sample(phase, self._spans_phases(), always=True)
            if status == "oom" and reading:
                if phase == FORWARD:
                    self._note_activations(reading)
                self._note_state(always=True)
                self._note_gradients(always=True)
                self._save_snapshot()
        self._peak.follow_counter(self.memory.peak_bytes())
        self._publish()

    def release(self) -> None:
        if self._history:
            self._history.stop_history()
            self._history = None

    def _open(self) -> None:
        device = self.recorder.job.device
        if device.kind not in ("cpu", "cuda"):
            raise Unavailable(f"memory is read on CUDA and on the CPU, not on {device.kind}")
        self.memory = device.memory()
        self._peak = Peak(self.memory, self._resets)
        self._facts = {"source": self.memory.source, "limit_bytes": self.memory.limit_bytes()}
        self._facts["host_limit_bytes"] = host_limit_bytes()

    def _start_history(self) -> None:
        try:
            if not isinstance(self.memory, CudaMemory):
                raise Unavailable("torch keeps an allocation history on CUDA only")
            self.memory.start_history()
        except Unavailable as reason:
            self.recorder.unmeasured["memory_snapshot"] = str(reason)
        else:
            self._history = self.memory

    def _spans_phases(self) -> bool:
        """Whether several phases have passed since the last boundary that we were told of."""
        return not self.watching and self.recorder.timeline.entry.span in (None, OTHER)

    def _sample(
        self, phase: str, spans_phases: bool, resting: bool = False, always: bool = False
    ) -> MemoryReading | None:
        """None where it costs too much just now: glibc walks every free chunk to sum up its heap."""
        recorder, follows_a_sample = self.recorder, self._sampled_last_boundary or not self._latest
        self._sampled_last_boundary = always or self._resets or recorder.can_afford(MEMORY)
        if not self._sampled_last_boundary:
            return None
        with recorder.own_time(MEMORY):
            reading, extra = self.memory.read(), dict[str, Any]({"resting": True} if resting else {})
            known_phase = phase if follows_a_sample and not spans_phases else None
            mm_bytes = self._peak.take(reading, known_phase, recorder.timeline.step_number)
            if self._resets:
                extra["phase_peak_bytes"] = self.memory.peak_bytes()
                self.memory.reset_peak()
            recorder.add_row("memory", memory_row(recorder, phase, self.memory.source, reading, mm_bytes) | extra)
            if phase not in (
                FORWARD,
                BACKWARD,
                OPTIMIZER,
            ):  # The curve is of one point in the step, or it would zigzag.
                levels = {"MA": reading.ma_bytes, "MM": mm_bytes, "MR": reading.mr_bytes}
                self._latest = {f"cof_memory/{name}_gib": size_bytes / GIB for name, size_bytes in levels.items()}
            self._note_allocator(reading)
            self._publish()
        return reading

    def _note_allocator(self, reading: MemoryReading) -> None:
        if reading.retries is not None:
            self._retries_before = reading.retries if self._retries_before is None else self._retries_before
            self._facts["allocator_retries"] = reading.retries - self._retries_before
        if len(reading.devices) > 1:
            before_bytes = {was["index"]: was["peak_bytes"] for was in self._facts.get("devices", ())}
            self._facts["limit_bytes"] = sum(now.limit_bytes for now in reading.devices)
            self._facts["devices"] = [
                now._asdict() | {"peak_bytes": max(now.peak_bytes, before_bytes.get(now.index, 0))}
                for now in reading.devices
            ]

    def _publish(self) -> None:
        self.recorder.facts["memory"] = self._facts | self._peak.facts()

    def _note_activations(self, reading: MemoryReading) -> None:
        if self._forward_from_bytes is not None:
            self._note_most({"activations_bytes": max(0, reading.ma_bytes - self._forward_from_bytes)})

    def _note_state(self, always: bool) -> None:
        job = self.recorder.job
        if (always or self.recorder.can_afford(SPLIT)) and (model := job.model()) is not None:
            with self.recorder.own_time(SPLIT):
                self._note_most(memory_split.state_bytes(job.tensor_kind, model, job.optimizers()))

    def _note_gradients(self, always: bool) -> None:
        job = self.recorder.job
        if (always or self.recorder.can_afford(SPLIT)) and (model := job.model()) is not None:
            with self.recorder.own_time(SPLIT):
                self._note_most(memory_split.gradient_bytes(job.tensor_kind, model))

    def _note_most(self, sizes: dict[str, int]) -> None:
        self._facts |= {name: max(size, self._facts.get(name, 0)) for name, size in sizes.items()}

    def _save_snapshot(self) -> None:
        if self._history is None:
            return
        data = pickle.dumps(self._history.snapshot())

        def save(place: Place) -> None:
            (place.part / _SNAPSHOT).write_bytes(data)
            self._facts["snapshot"] = str((place.part / _SNAPSHOT).relative_to(place.record))
            self._publish()

        self.recorder.save(save)
