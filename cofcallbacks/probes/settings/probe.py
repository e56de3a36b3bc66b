"""Comes with CofTimer: the settings that bear on speed, as they really are in the process, and what they cost."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from cofcallbacks.patching import Method, Patches
from cofcallbacks.probes import torch_private
from cofcallbacks.probes.settings import private as settings_private
from cofcallbacks.probes.settings.passes import PassLook, Precision, slowdown_on_cpu
from cofcallbacks.recording.probe import Probe
from cofcallbacks.schema.host import SettingFacts

# The looks begin at the second step, and the gap between two grows to this.
_GAP_STEPS_MOST = 1000
_GAP_GROWTH = 3
_COMPILED = "a look into the passes would make torch.compile compile them again"
# As Lightning names them.
_PRECISIONS = {torch.float64: "64", torch.float32: "32", torch.float16: "16", torch.bfloat16: "bf16"}


def _torch_optimizers(optimizer: object) -> Iterator[torch.optim.Optimizer]:
    """torch's own, inside whatever Lightning, Accelerate or DeepSpeed have wrapped it in."""
    if type(optimizer).__module__.startswith("torch.optim.") and isinstance(optimizer, torch.optim.Optimizer):
        yield optimizer
    elif (inner := getattr(optimizer, "optimizer", optimizer)) is not optimizer:
        yield from _torch_optimizers(inner)


class SettingsProbe(Probe):
    name = "settings"
    wake_step: float = 0

    def __init__(self) -> None:
        self._facts = SettingFacts()
        self._patches = Patches()
        self._look = PassLook()
        self._told: dict[str, object] = {}
        self._first_step: int | None = None
        self._is_looking = self._detects_anomalies = False
        self._timed_dtype: torch.dtype | None = None

    def start(self) -> None:
        if not self.context.is_first_call:
            return
        self.context.out.publish(self._facts)
        self._read_switches()
        settings_private.time_anomaly_stacks(self._patches, self._formatted_a_stack)
        if (emptier := self.context.job.device.cache_emptier()) and hasattr(*emptier):
            self._patches.wrap(*emptier, self._empty_cache)

    def wake(self, step: int) -> None:
        self.wake_step = step + 1
        self._first_step = step if self._first_step is None else self._first_step
        self._read_switches()
        if step == self._first_step:  # By the next one it is known whether the model is compiled.
            return
        if self._is_looking:
            self._end_look()
            self._time_precision()
            self.wake_step = step + min(_GAP_GROWTH * (step - self._first_step), _GAP_STEPS_MOST)
        else:
            self._is_looking = True
            self._read_optimizers()
            if torch_private.uses_dynamo():
                self.context.out.lack("settings.compute_dtype", None if "compute_dtype" in self._told else _COMPILED)
            else:
                self._look.begin()

    def finish(self, status: str) -> None:
        if self.context.is_first_call:
            self._end_look()
            self._read_switches()

    def release(self) -> None:
        self._look.end()
        self._patches.undo()

    def _formatted_a_stack(self, duration_s: float) -> None:
        self._facts.anomaly_stacks += 1
        self._facts.anomaly_s += duration_s

    def _empty_cache(self, empty_cache: Method, *args: Any) -> Any:
        start_s = self.context.job.device.now_s()
        try:
            return empty_cache(*args)
        finally:
            self._facts.empty_cache_calls += 1
            self._facts.empty_cache_s += self.context.job.device.now_s() - start_s

    def _read_switches(self) -> None:
        facts, job = self._facts, self.context.job
        facts.threads = torch.get_num_threads()
        facts.has_tf32_and_bf16 = job.device.has_tf32_and_bf16()
        settings: dict[str, object] = {"threads": facts.threads}
        settings["deterministic"] = torch.are_deterministic_algorithms_enabled()
        if self._first_step is not None:  # Until then, Lightning has yet to replace the script's choice with its own.
            self._detects_anomalies |= torch.is_anomaly_enabled() or self._look.detects_anomalies
            settings["detect_anomaly"] = self._detects_anomalies or facts.anomaly_stacks > 0
        if job.ranks > 1 and dist.is_available():
            settings["TORCH_DISTRIBUTED_DEBUG"] = dist.get_debug_level().name  # type: ignore[attr-defined]
        if ddp := self._look.ddp and self._look.ddp():
            searches = settings["find_unused_parameters"] = ddp.find_unused_parameters and not ddp.static_graph
            if searches:
                facts.unused_parameters_bytes = settings_private.unused_parameters_bytes(ddp)
                facts.unused_search_s = self._look.search_s
        self._tell(settings | job.device.settings())

    def _read_optimizers(self) -> None:
        job = self.context.job
        groups = [group for each in job.optimizers() for own in _torch_optimizers(each) for group in own.param_groups]
        if groups := [group for group in groups if "fused" in group]:
            # Left to itself, torch takes foreach on an accelerator, and a loop over the parameters on a CPU.
            by_default = job.device.kind != "cpu"
            is_fused = all(group["fused"] for group in groups)
            foreach = [
                by_default if group["foreach"] is group["fused"] is None else group["foreach"] for group in groups
            ]
            self._tell({"fused_optimizer": is_fused, "foreach_optimizer": all(foreach)})

    def _end_look(self) -> None:
        self._look.end()
        self._is_looking = False
        if precision := self._look.precision():
            self._facts.convolves = precision.convolves
            self._tell(self._named(precision))

    def _named(self, precision: Precision) -> dict[str, object]:
        named = {"compute_dtype": str(precision.dtype).removeprefix("torch."), "autocast": precision.autocast}
        # Lightning has a `precision` of its own, which stays as the script gave it.
        if self.context.job.framework != "lightning" and precision.dtype in _PRECISIONS:
            named["precision"] = f"{_PRECISIONS[precision.dtype]}-{'mixed' if precision.autocast else 'true'}"
        return named

    def _time_precision(self) -> None:
        precision = self._look.precision()
        if not precision or precision.dtype not in (torch.float16, torch.bfloat16):
            return
        if self.context.job.device.kind == "cpu" and precision.dtype != self._timed_dtype:
            self._timed_dtype, self._facts.precision_slowdown = precision.dtype, slowdown_on_cpu(precision.dtype)

    def _tell(self, settings: dict[str, object]) -> None:
        """Only what has changed, since each is searched for secrets."""
        if changed := {name: value for name, value in settings.items() if self._told.get(name) != value}:
            self._told |= changed
            self.context.out.add_settings(changed)
