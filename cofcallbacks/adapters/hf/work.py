"""How much work a transformers Trainer's batch is: its samples, its tokens and its FLOPs."""

import weakref
from collections.abc import Sequence
from typing import Any

from cofcallbacks.counting.batches import BatchCounter
from cofcallbacks.counting.formula import ModelFlops
from cofcallbacks.counting.layers import estimate
from cofcallbacks.counting.texts import Conventions
from cofcallbacks.devices.base import Device

# Their steps are known to run the model once on each batch. Others add a reference model, a teacher, or generation.
_ONE_PASS = ("transformers.", "trl.trainer.sft_trainer", "trl.trainer.reward_trainer")


def model_flops(trainer: Any) -> ModelFlops:
    for name in ("compute_loss", "training_step"):
        if not getattr(type(trainer), name).__module__.startswith(_ONE_PASS):
            return f"{type(trainer).__name__} has its own {name}, which may run more than one pass of the model"
    if getattr(trainer, "get_tp_size", lambda: 1)() > 1:
        return "tensor parallelism hides the layers' widths"
    return estimate(trainer.model)


def _setup(trainer: Any) -> tuple[Conventions, Sequence[Any]]:
    model = trainer.model
    known = Conventions().with_config(getattr(model, "config", None)).with_tokenizer(trainer.processing_class)
    is_causal = not known.has_decoder and hasattr(model, "can_generate") and model.can_generate()
    return known._replace(labels_show_length=is_causal), [trainer.callback_handler.train_dataloader]


def counter(trainer: Any, device: Device) -> BatchCounter:
    ref = weakref.ref(trainer)
    return BatchCounter(device, lambda: _setup(ref()))


def data_ranks(trainer: Any) -> int:
    sharing = [getattr(trainer, name, lambda: 1)() for name in ("get_tp_size", "get_cp_size", "get_sp_size")]
    return int(max(1, trainer.args.world_size // (sharing[0] * sharing[1] * sharing[2])))
