"""CofTimer's part: looks now and then for what slows a run as it goes on: hooks that pile up, and denormal numbers."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Module

from cofcallbacks.masking import mask_text
from cofcallbacks.probes import torch_private
from cofcallbacks.recording.budget import Account
from cofcallbacks.recording.probe import Probe
from cofcallbacks.schema.code import AgeingFacts, PiledHook

AGEING = Account("ageing", 0.0002, 0.05)
_FIRST_STEPS = 4
_TENSORS_MOST, _ELEMENTS_MOST = 24, 2048
_SMALLEST_NORMAL = torch.finfo(torch.float32).tiny


def _function(hook: Any) -> PiledHook:
    function = inspect.unwrap(getattr(hook, "func", hook))
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    if code is None:
        return PiledHook(type(function).__name__, None, None)
    return PiledHook(code.co_name, mask_text(code.co_filename), code.co_firstlineno)


def _is_readable(tensor: Tensor) -> bool:
    is_plain = tensor.is_cpu and tensor.layout == torch.strided and tensor.dtype == torch.float32
    # A sharded model frees its weights' storage between the passes.
    return is_plain and tensor.numel() > 1 and tensor.is_contiguous() and tensor.untyped_storage().nbytes() > 0


def _numbers(model: Module, optimizers: Sequence[object]) -> Iterator[Tensor]:
    for weights in model.parameters():
        states = [getattr(optimizer, "state", {}).get(weights, {}) for optimizer in optimizers]
        for tensor in (weights, weights.grad, *(value for state in states for value in state.values())):
            if type(tensor) in (Tensor, torch.nn.Parameter) and _is_readable(cast(Tensor, tensor)):
                yield cast(Tensor, tensor)


def _denormal_share(tensor: Tensor) -> float:
    sizes = tensor.detach().view(-1)[:: -(-tensor.numel() // _ELEMENTS_MOST)].abs()
    return int(((sizes > 0) & (sizes < _SMALLEST_NORMAL)).sum()) / len(sizes)


class AgeingProbe(Probe):
    name = "ageing"
    wake_step: float = 0

    def __init__(self) -> None:
        self._first_step: int | None = None
        self._facts: AgeingFacts | None = None

    def wake(self, step: int) -> None:
        self._first_step = self._first_step or step
        steps = step - self._first_step
        self.wake_step = step + max(_FIRST_STEPS, steps)
        if steps:
            self._look()

    def loops_ended(self) -> None:
        if self._facts:
            self._look()

    def _look(self) -> None:
        job, cost = self.context.job, self.context.cost
        if not cost.allows(AGEING) or (model := job.model()) is None:
            return
        with cost.timed(AGEING):
            tables = [table for module in model.modules() for table in torch_private.hooks_on(module)]
            tables += [table for weights in model.parameters() for table in torch_private.hooks_on_tensor(weights)]
            facts = self._facts = self._facts or AgeingFacts(first_hooks=sum(map(len, tables)))
            facts.last_hooks = sum(map(len, tables))
            if facts.last_hooks > facts.first_hooks:
                facts.piled = _function(next(reversed(max(tables, key=len).values())))
            if job.tensor_kind == "cpu":
                tensors = list(_numbers(model, job.optimizers()))
                shares = map(_denormal_share, tensors[:: -(-len(tensors) // _TENSORS_MOST) | 1])
                facts.denormal_share = round(max([facts.denormal_share, *shares]), 4)
            self.context.out.publish(facts)
