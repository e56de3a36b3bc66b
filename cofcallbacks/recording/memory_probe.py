"""CofMem's part: samples memory at boundaries, and follows the peak without resetting it."""

from typing import Any

from cofcallbacks.devices.cuda import CudaMemory
from cofcallbacks.devices.host_memory import host_limit_bytes
from cofcallbacks.devices.memory import MemoryReading
from cofcallbacks.errors import Unavailable
from cofcallbacks.recording.memory_split import static_split
from cofcallbacks.recording.probe import Probe
from cofcallbacks.recording.recorder import Recorder
from cofcallbacks.recording.scalars import Scalars, Window
from cofcallbacks.schema import BACKWARD, FORWARD, GIB, MIB, OPTIMIZER, OTHER
from cofcallbacks.store import paths

# The first steps, and then one in so many, are sampled at every boundary.
FIRST_STEPS = 3
FULL_INTERVAL_STEPS = 100
# Between them, one sample at the start of a step shows the trend.
RESTING_INTERVAL_STEPS = 10
# A sample costs some hundred µs. After the first full interval, steps this fast get these two intervals instead.
_FAST_STEP_S = 0.01
_FAST_INTERVALS_STEPS = (5000, 100)
_MM_TAG = "cof_memory/MM_gib"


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
    # Peaks belong to the process. Its first segment owns the one it finds; a later one must pass it.
    _process_has_recorded = False

    def __init__(self, reset_peak: bool, snapshot_on_oom: bool) -> None:
        self._resets = reset_peak
        self._snapshots = snapshot_on_oom
        self._history: CudaMemory | None = None
        self._first_step: int | None = None
        self._woken_step, self._woken_s = 0, 0.0
        self._facts: dict[str, Any] = {}
        self._highest_ma_bytes = self._blamed_ma_bytes = 0
        self._peak_bytes: int | None = None
        self._forward_from_bytes: int | None = None
        self._latest: Scalars = {}

    def start(self) -> None:
        device = self.recorder.job.device
        if device.kind not in ("cpu", "cuda"):
            raise Unavailable(f"memory is read on CUDA and on the CPU, not on {device.kind}")
        self.memory = device.memory()
        if self._resets:
            self.memory.reset_peak()
        self._inherited_bytes = 0 if self._resets else self.memory.peak_bytes()
        self._counter_bytes = self._inherited_bytes
        if not MemoryProbe._process_has_recorded:
            self._peak_bytes = self._inherited_bytes
        MemoryProbe._process_has_recorded = True
        self._retries_before = self.memory.read().retries
        self._facts = {"source": self.memory.source, "limit_bytes": self.memory.limit_bytes()}
        self._facts["host_limit_bytes"] = host_limit_bytes()
        if self._snapshots and isinstance(self.memory, CudaMemory):
            self._history = self.memory
            self._history.start_history()
        elif self._snapshots:
            self.recorder.unmeasured["memory_snapshot"] = "torch keeps an allocation history on CUDA only"
        self.sample(self.recorder.timeline.phase)

    def wake(self, step: int) -> None:
        now_s = self.recorder.timeline.last_s
        if self._first_step is None:
            self._first_step = step
        steps = step - self._first_step
        is_fast = steps >= FULL_INTERVAL_STEPS and now_s - self._woken_s < _FAST_STEP_S * (step - self._woken_step)
        self._woken_step, self._woken_s = step, now_s
        full_steps, resting_steps = _FAST_INTERVALS_STEPS if is_fast else (FULL_INTERVAL_STEPS, RESTING_INTERVAL_STEPS)
        if self.watching and self.memory.source != "cuda":
            self._follow_counter(self.memory.peak_bytes())  # So that a killed run has a peak too.
        self.sample(OTHER, resting=True, follows_a_sample=self.watching)
        self.watching = self._resets or steps < FIRST_STEPS or step % full_steps == 0
        self.wake_step = step + 1 if self.watching else step - step % resting_steps + resting_steps

    def boundary(self, ended: str, entering: str) -> None:
        in_span = self.recorder.timeline.entry.span not in (None, OTHER)
        reading = self.sample(ended, follows_a_sample=self.watching or in_span)
        if ended == FORWARD:
            self._note_activations(reading)
        self._forward_from_bytes = reading.ma_bytes if entering == FORWARD else None
        step = self.recorder.timeline.step_number
        if ended in (BACKWARD, OPTIMIZER) and step < (self._first_step or 0) + FIRST_STEPS:
            self._note_split()

    def sample(self, phase: str, resting: bool = False, follows_a_sample: bool = True) -> MemoryReading:
        """`follows_a_sample`: the previous sample was at the start of `phase`, so a new peak is that phase's."""
        reading = self.memory.read()
        row: dict[str, Any] = {}
        if reading.peak_bytes is not None:
            if self._follow_counter(reading.peak_bytes):
                self._blame(phase if follows_a_sample else None)
            self._facts["allocator_retries"] = (reading.retries or 0) - (self._retries_before or 0)
        if self._resets:
            row["phase_peak_bytes"] = self.memory.peak_bytes()
            self._follow_counter(row["phase_peak_bytes"])
            self.memory.reset_peak()
        if resting:
            row["resting"] = True
        self._write(phase, reading, row)
        return reading

    def most_bytes(self, reading: MemoryReading, phase: str) -> int:
        """MM, with this reading taken in."""
        if reading.peak_bytes is not None:
            # Our own running maximum, so that somebody else's reset does not lower it.
            return max(reading.peak_bytes, self._peak_bytes or 0, self._inherited_bytes)
        # Python's own small objects move the heap in every phase, so it takes a real rise to name one.
        if reading.ma_bytes > self._blamed_ma_bytes + MIB:
            self._blamed_ma_bytes = reading.ma_bytes
            self._blame(phase)
        self._highest_ma_bytes = max(self._highest_ma_bytes, reading.ma_bytes)
        return self._highest_ma_bytes

    def scalars(self, window: Window) -> Scalars:
        return self._latest

    def finish(self, status: str) -> None:
        timeline, in_training = self.recorder.timeline, self._latest
        reading = self.sample(timeline.phase, follows_a_sample=self.watching or timeline.entry.span != OTHER)
        if (
            self._first_step is not None
        ):  # The trainer may have emptied the device by now, which is no part of the curve.
            self._latest = in_training | {_MM_TAG: self._latest[_MM_TAG]}
        if self._follow_counter(self.memory.peak_bytes()) and reading.peak_bytes is not None:
            self._blame(None)
        if status == "oom":
            if timeline.phase == FORWARD:
                self._note_activations(reading)
            self._note_split()
            self._save_snapshot()
        self._publish()

    def release(self) -> None:
        if self._history:
            self._history.stop_history()
            self._history = None

    def _follow_counter(self, counter_bytes: int) -> bool:
        """Whether this segment has a new peak. Any change of the shared counter happened in this segment."""
        changed = self._resets or counter_bytes != self._counter_bytes
        self._counter_bytes = counter_bytes
        if not changed or counter_bytes <= (self._peak_bytes or 0):
            return False
        self._peak_bytes = counter_bytes
        return True

    def _blame(self, phase: str | None) -> None:
        self._facts |= {"peak_phase": phase, "peak_step": self.recorder.timeline.step_number}

    def _write(self, phase: str, reading: MemoryReading, extra: dict[str, Any]) -> None:
        mm_bytes = self.most_bytes(reading, phase)
        self.recorder.add_row("memory", memory_row(self.recorder, phase, self.memory.source, reading, mm_bytes) | extra)
        if phase not in (FORWARD, BACKWARD, OPTIMIZER):  # The curve is of one point in the step, or it would zigzag.
            self._latest = {
                "cof_memory/MA_gib": reading.ma_bytes / GIB,
                _MM_TAG: mm_bytes / GIB,
                "cof_memory/MR_gib": reading.mr_bytes / GIB,
            }
        self._publish()

    def _publish(self) -> None:
        self.recorder.facts["memory"] = {
            **self._facts,
            "peak_bytes": self._peak_bytes,
            "inherited_peak_bytes": self._inherited_bytes,
        }

    def _note_activations(self, reading: MemoryReading) -> None:
        if self._forward_from_bytes is not None:
            self._note_most({"activations_bytes": max(0, reading.ma_bytes - self._forward_from_bytes)})

    def _note_split(self) -> None:
        job = self.recorder.job
        model = job.model()
        if model is not None:
            self._note_most(static_split(job.tensor_kind, model, job.optimizers()))

    def _note_most(self, sizes: dict[str, int]) -> None:
        self._facts |= {name: max(size, self._facts.get(name, 0)) for name, size in sizes.items()}

    def _save_snapshot(self) -> None:
        recorder = self.recorder
        if self._history and recorder.record:
            path = paths.rank_dir(paths.segment_dir(recorder.record, recorder.segment), recorder.job.rank)
            path.mkdir(parents=True, exist_ok=True)
            self._history.dump_history(path / "memory_snapshot.pickle")
            self._facts["snapshot"] = str((path / "memory_snapshot.pickle").relative_to(recorder.record))
