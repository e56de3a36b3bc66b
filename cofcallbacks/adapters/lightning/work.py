"""How much work a Lightning trainer's batch is: its samples, its tokens and its FLOPs."""

import contextlib
from collections.abc import Sequence
from typing import Any

from cofcallbacks.counting.batches import BatchCounter
from cofcallbacks.counting.formula import ModelFlops
from cofcallbacks.counting.texts import Conventions
from cofcallbacks.devices.base import Device


def training_loaders(trainer: Any) -> list[object]:
    loaders = trainer.train_dataloader
    if isinstance(loaders, dict):
        return list(loaders.values())
    return list(loaders) if isinstance(loaders, list | tuple) else [loaders]


def _setup(trainer: Any) -> tuple[Conventions, Sequence[object]]:
    module = trainer.lightning_module
    known = Conventions().with_model(module)
    for owner in (module, trainer.datamodule):
        with contextlib.suppress(Exception):  # None, or a property of the user's that is not ready.
            known = known.with_tokenizer(owner.tokenizer)
    return known, ()


def counter(trainer: object, device: Device) -> BatchCounter:
    return BatchCounter(device, lambda: _setup(trainer))


def model_flops(trainer: Any) -> ModelFlops:
    flops = getattr(trainer.lightning_module, "flops_per_batch", None)  # The attribute that ThroughputMonitor reads.
    if flops:
        return "micro_batches", float(flops)
    return "the module has no flops_per_batch, and its training_step may run its layers any number of times"
