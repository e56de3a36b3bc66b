"""The numerator and the denominator of MFU, each with its source."""

import math
from typing import Any, Literal

from cofcallbacks.devices.peaks import peak_of
from cofcallbacks.recording.entry import Entry
from cofcallbacks.recording.probe import Probe
from cofcallbacks.recording.scalars import Scalars, Window
from cofcallbacks.schema import BACKWARD, FORWARD, OPTIMIZER, OTHER

FlopsPerStep = float | Literal["count"] | None

_COMPUTING = (FORWARD, BACKWARD, OPTIMIZER, OTHER)


class FlopsProbe(Probe):
    name = "mfu"
    wake_step: float = 0

    def __init__(self, flops_per_step: FlopsPerStep, peak_flops: float | None) -> None:
        self._flops_per_step = flops_per_step
        self._peak = (peak_flops, "the user's peak_flops") if peak_flops else None
        self._counter: Any = None
        self._counted: Entry | None = None
        self._counted_flops = 0.0
        self._flops: dict[str, Any] | None = None

    def wake(self, step: int) -> None:
        self.wake_step = math.inf
        if self._counted is not None:
            self.watching = False
            return
        job = self.recorder.job
        if self._peak is None and (known := peak_of(job.device.name)):
            self._peak = (known.tflops * 1e12, known.source)
        if self._peak is None:
            self._lack(f"no peak is known for {job.device.name}; pass CofTimer(peak_flops=...)")
        elif self._flops_per_step == "count":
            self._counted, self.watching, self.wake_step = self.recorder.timeline.step, True, step + 1
        elif self._flops_per_step is not None:
            self._settle("steps", self._flops_per_step, "the user's flops_per_step")
        elif estimate := job.model_flops():
            self._settle(*estimate, "the model's own estimate")
        else:
            self._lack('the model gives no estimate of its FLOPs; pass CofTimer(flops_per_step=...), or "count"')

    def boundary(self, ended: str, entering: str) -> None:
        step = self._counted
        if step is None:
            return
        # The counter is a dispatch mode, so it is on only while the step computes: never in a loader or a validation.
        leaves_the_step = step.complete or entering not in _COMPUTING
        if self._counter is None and entering == FORWARD and not step.complete:
            from torch.utils.flop_counter import FlopCounterMode

            self._counter = FlopCounterMode(display=False).__enter__()
        elif self._counter is not None and leaves_the_step:
            self._counted_flops += self._counter.get_total_flops()
            self.release()

    def release(self) -> None:
        if self._counter is not None:
            self._counter.__exit__(None, None, None)
            self._counter = None

    def scalars(self, window: Window) -> Scalars:
        self._settle_count()
        if self._flops is None or not window.steps:
            return {}
        per = self._flops["per"]
        units = len(window.steps) if per == "steps" else window.total(per)
        duration_s = window.duration_s()
        if units is None or duration_s <= 0:
            return {}
        return {"cof_speed/mfu": units * self._flops["flops"] / duration_s / self._flops["peak_flops"]}

    def finish(self, status: str) -> None:
        self._settle_count()

    def _settle_count(self) -> None:
        step = self._counted
        if step is None or not step.closed or step.counts_on_device or self._flops is not None:
            return
        if not self._counted_flops or (step.notes or {}).get("compiled"):
            self._lack("torch's FLOP counter saw no operator that it knows; pass CofTimer(flops_per_step=...)")
            return
        per = "padded_tokens" if step.padded_tokens else "samples" if step.samples else "micro_batches"
        self._settle(per, self._counted_flops / max(1, getattr(step, per)), "torch's FLOP counter", whole_model=False)

    def _settle(self, per: str, flops: float, source: str, whole_model: bool = True) -> None:
        assert self._peak is not None
        job = self.recorder.job
        if whole_model and per != "steps":
            flops *= job.data_ranks / job.ranks  # Ranks that share a batch share its work.
        self._flops = {"per": per, "flops": flops, "source": source}
        self._flops |= {"peak_flops": self._peak[0], "peak_source": self._peak[1]}
        self.recorder.facts["flops"] = self._flops

    def _lack(self, reason: str) -> None:
        self.recorder.unmeasured[self.name] = reason
