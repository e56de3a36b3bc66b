"""How much work a Lightning trainer's batch is: its samples, its tokens and its FLOPs."""

from typing import Any

from cofcallbacks.devices.base import Device
from cofcallbacks.recording.batches import BatchCounter


def training_loaders(trainer: Any) -> list[Any]:
    loaders = trainer.train_dataloader
    if isinstance(loaders, dict):
        return list(loaders.values())
    return list(loaders) if isinstance(loaders, list | tuple) else [loaders]


def counter(trainer: Any, device: Device) -> BatchCounter:
    return BatchCounter(device, None)


def model_flops(trainer: Any) -> tuple[str, float] | None:
    flops = getattr(trainer.lightning_module, "flops_per_batch", None)  # The attribute that ThroughputMonitor reads.
    return ("micro_batches", float(flops)) if flops else None
