"""How many steps a Lightning trainer means to take, and how often it validates."""

import math
from typing import Any

from cofcallbacks.adapters.lightning.job import is_a
from cofcallbacks.adapters.lightning.work import training_loaders
from cofcallbacks.recording.job import Plan


def plan_of(trainer: Any, every_batch_is_a_step: bool, now_s: float) -> Plan:
    """Once training has begun. Before that, asking for the steps would make the loader."""
    total = trainer.estimated_stepping_batches
    is_bounded_by_steps = total == trainer.max_steps
    # `max_steps` counts every optimizer's updates, and nothing says how many a batch has.
    is_known = 0 < total < math.inf and not (every_batch_is_a_step and is_bounded_by_steps)
    timers = (callback.time_remaining() for callback in trainer.callbacks if is_a(callback, "Timer"))
    left_s = min((time_s for time_s in timers if time_s is not None), default=None)
    epoch = trainer.num_training_batches / trainer.accumulate_grad_batches
    return Plan(
        int(total) if is_known else None,
        None if is_bounded_by_steps else trainer.accumulate_grad_batches,
        *_validation(trainer),
        until_s=None if left_s is None else now_s + left_s,
        epoch_steps=math.ceil(epoch) if 0 < epoch < math.inf else None,
    )


def _validation(trainer: Any) -> tuple[float | None, float]:
    every, epoch, epochs = (
        getattr(trainer, "val_check_batch", None),
        trainer.num_training_batches,
        trainer.check_val_every_n_epoch,
    )
    if not trainer.enable_validation or not every or not 0 < every < math.inf:
        return None, 0.0
    steps = every / trainer.accumulate_grad_batches
    if epochs and every <= epoch < math.inf:
        steps = epochs * math.ceil(epoch / trainer.accumulate_grad_batches) / (epoch // every)
    batches, loaders = trainer.num_val_batches, trainer.val_dataloaders
    sizes = [getattr(loader, "batch_size", None) for loader in (training_loaders(trainer)[0], loaders)]
    work = sum(batches) * (sizes[1] / sizes[0] if sizes[0] and sizes[1] else 1)
    return steps, work if work < math.inf else 0.0
