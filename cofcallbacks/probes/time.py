"""CofTimer's part: the phases and the speed for the loggers, and the causes of slow steps for the record."""

import gc
import time
from statistics import fmean

from cofcallbacks.counting.batches import CountFunction
from cofcallbacks.patching import Patches
from cofcallbacks.probes import torch_private
from cofcallbacks.recording.job import Job
from cofcallbacks.recording.probe import Probe
from cofcallbacks.recording.scalars import Scalars, Window
from cofcallbacks.recording.step_means import mean_phase_s, rate_per_s

_GC_NOTED_FROM_S = 0.001
_FROZEN_LEAST = 10_000


class TimeProbe(Probe):
    name = "time"
    wake_step: float = 0

    def __init__(
        self,
        count_samples: CountFunction | None,
        count_tokens: CountFunction | None,
        stuck_after_s: float | None = None,
    ) -> None:
        self._stuck_after_s = stuck_after_s
        self._count_samples = count_samples
        self._count_tokens = count_tokens
        self._gc_started_s = 0.0
        self._patches = Patches()

    def prepare(self, job: Job) -> None:
        job.stuck_after_s = self._stuck_after_s

    def start(self) -> None:
        self.context.counter.count_samples = self._count_samples
        self.context.counter.count_tokens = self._count_tokens
        gc.callbacks.append(self._on_gc)
        self._patches.on_undo(lambda: gc.callbacks.remove(self._on_gc) if self._on_gc in gc.callbacks else None)

    def wake(self, step: int) -> None:
        self.wake_step = float("inf")
        self._patches.on_undo(torch_private.on_compile(self._on_compile))

    def finish(self, status: str) -> None:
        if self.context.is_first_call:  # Counting them walks them all. Python freezes a few of its own.
            self.context.out.add_settings({"gc_freeze": gc.get_freeze_count() > _FROZEN_LEAST})

    def release(self) -> None:
        self._patches.undo()

    def scalars(self, window: Window) -> Scalars:
        scalars = {f"cof_time/{name}_ms": 1000 * fmean(times_s.values()) for name, times_s in window.spans_s.items()}
        if timed := [step for step in window.steps if not step.lost]:
            phase_s = mean_phase_s(timed)
            phase_s["step"] = sum(phase_s.values())
            scalars |= {f"cof_time/{name}_ms": 1000 * time_s for name, time_s in phase_s.items()}
        for count in ("samples", "tokens"):
            if (rate := rate_per_s(window.steps, count)) is not None:
                # Asking the other ranks would take a collective, so rank 0 stands for each of them.
                scalars[f"cof_speed/{count}_per_s"] = rate * self.context.job.data_ranks
        if window.steps and (eta_s := self.context.pacer.eta_s()) is not None:
            scalars["cof_speed/eta_s"] = eta_s
        return scalars

    def _on_gc(self, stage: str, info: dict[str, int]) -> None:
        if stage == "start":
            self._gc_started_s = time.perf_counter()
            return
        pause_s = time.perf_counter() - self._gc_started_s
        entry = self.context.at.entry
        if pause_s > _GC_NOTED_FROM_S and self._gc_started_s:
            entry.notes["gc_s"] = round(float(entry.notes.get("gc_s", 0.0)) + pause_s, 6)

    def _on_compile(self, *details: object) -> None:
        self.context.at.entry.notes["compiled"] = True
