"""How much work a Lightning trainer's batch is: its samples, its tokens and its FLOPs."""

import contextlib
from collections.abc import Sequence
from typing import Any

from cofcallbacks.counting.batches import BatchCounter
from cofcallbacks.counting.texts import Conventions
from cofcallbacks.devices.base import Device


def training_loaders(trainer: Any) -> list[Any]:
    loaders = trainer.train_dataloader
    if isinstance(loaders, dict):
        return list(loaders.values())
    return list(loaders) if isinstance(loaders, list | tuple) else [loaders]


def _setup(trainer: Any) -> tuple[Conventions, Sequence[Any]]:
    module, known = trainer.lightning_module, Conventions()
    for layer in module.modules():
        attributes = vars(layer)
        known = known.with_config(attributes.get("config"))
        if attributes.get("batch_first") is False:
            known = known._replace(sequence_first=True)
    for owner in (module, trainer.datamodule):
        with contextlib.suppress(Exception):  # None, or a property of the user's that is not ready.
            known = known.with_tokenizer(owner.tokenizer)
    return known, ()


def counter(trainer: Any, device: Device) -> BatchCounter:
    return BatchCounter(device, lambda: _setup(trainer))


def model_flops(trainer: Any) -> tuple[str, float] | None:
    flops = getattr(trainer.lightning_module, "flops_per_batch", None)  # The attribute that ThroughputMonitor reads.
    return ("micro_batches", float(flops)) if flops else None
