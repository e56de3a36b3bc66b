"""How much work a transformers Trainer's batch is: its samples, its tokens and its FLOPs."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from cofcallbacks.adapters.hf import private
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
    loss_is_own = getattr(trainer, "compute_loss_func", None) or trainer.label_smoother
    if loss_is_own and type(trainer).compute_loss.__module__ == "trl.trainer.sft_trainer":
        return "with compute_loss_func or label smoothing, SFTTrainer may run the model a second time"
    if getattr(trainer, "get_tp_size", lambda: 1)() > 1:
        return "tensor parallelism hides the layers' widths"
    return estimate(trainer.model)


def trains_on_completions(trainer: object) -> bool:
    """Its loader gives prompts, and repeats them. What a micro-batch trains on is first seen in `compute_loss`."""
    return private.trl_has(trainer, private.TRL_COMPLETIONS)


def why_steps_differ(trainer: Any) -> str | None:
    if not trains_on_completions(trainer):
        return None
    args = trainer.args
    accumulated = args.gradient_accumulation_steps
    each_batches = getattr(args, "steps_per_generation", accumulated) * getattr(args, "num_iterations", 1)
    return "only some steps generate, and those run the model more often" if accumulated % each_batches else None


def as_one_text(inputs: object) -> object:
    """Each prompt with its completion, as the model reads them."""
    parts = {"input_ids": ("prompt_ids", "completion_ids"), "attention_mask": ("prompt_mask", "completion_mask")}
    if not isinstance(inputs, Mapping) or not all(key in inputs for keys in parts.values() for key in keys):
        return inputs
    return {**inputs, **{name: torch.cat([inputs[key] for key in keys], dim=1) for name, keys in parts.items()}}


def _loader(trainer: Any) -> object:
    """The one whose batches are counted."""
    loader = None if trains_on_completions(trainer) else trainer.callback_handler.train_dataloader
    return getattr(loader, private.ULYSSES_LOADER) if private.is_ulysses(loader) else loader


def _setup(trainer: Any) -> tuple[Conventions, Sequence[object]]:
    model = trainer.model
    known = Conventions().with_config(getattr(model, "config", None)).with_tokenizer(trainer.processing_class)
    is_causal = not known.has_decoder and hasattr(model, "can_generate") and model.can_generate()
    return known._replace(labels_show_length=is_causal), [_loader(trainer)]


def counter(trainer: object, device: Device) -> BatchCounter:
    ref = weakref.ref(trainer)
    return BatchCounter(device, lambda: _setup(ref()))


def data_ranks(trainer: Any) -> int:
    sharing = [getattr(trainer, name, lambda: 1)() for name in ("get_tp_size", "get_cp_size", "get_sp_size")]
    return int(max(1, trainer.args.world_size // (sharing[0] * sharing[1] * sharing[2])))
