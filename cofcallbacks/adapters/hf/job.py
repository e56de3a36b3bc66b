"""What the recording needs to know about a transformers Trainer."""

import copy
import weakref
from functools import partial
from typing import Any

from torch.utils.data import IterableDataset

from cofcallbacks.adapters.deepspeed import engine_settings
from cofcallbacks.adapters.hf import private
from cofcallbacks.adapters.hf import work as hf_work
from cofcallbacks.devices.choice import device_for, gpus_of
from cofcallbacks.recording.job import Job
from cofcallbacks.recording.scalars import Scalars, Sink, to_summary_writer
from cofcallbacks.schema import H2D

_SETTINGS = (
    "bf16",
    "dataloader_num_workers",
    "dataloader_persistent_workers",
    "dataloader_pin_memory",
    "batch_eval_metrics",
    "eval_accumulation_steps",
    "eval_steps",
    "ignore_data_skip",
    "eval_strategy",
    "fp16",
    "gradient_accumulation_steps",
    "gradient_checkpointing",
    "activation_checkpointing",
    "learning_rate",
    "logging_steps",
    "max_steps",
    "num_train_epochs",
    "optim",
    "per_device_eval_batch_size",
    "save_steps",
    "save_strategy",
    "torch_compile",
    "use_vllm",
)


def is_integration(callback: object) -> bool:
    """Other callbacks' on_log may count on finding a loss in the logs."""
    bases = type(callback).__mro__
    return any(base.__module__.startswith("transformers.integrations") and "on_log" in vars(base) for base in bases)


def _to_tensorboard(callback: Any, stage: str, scalars: Scalars, axis: int) -> None:
    # Its on_log would put `train/` before each tag. It has no writer in predict(), which logs nothing.
    if writer := callback.tb_writer:
        to_summary_writer(writer, scalars, axis)
        if stage != "fit":
            writer.flush()


def _to_integration(callback: Any, trainer_ref: "weakref.ref[Any]", scalars: Scalars, axis: int) -> None:
    # Not through the handler, whose on_log would clear `should_log` and so drop the user's loss.
    if trainer := trainer_ref():
        callback.on_log(trainer.args, trainer.state, copy.copy(trainer.control), model=trainer.model, logs=scalars)


def _sinks(trainer: Any, stage: str) -> list[Sink]:
    sinks = []
    for callback in filter(is_integration, trainer.callback_handler.callbacks):
        name = type(callback).__name__
        if hasattr(callback, "tb_writer"):
            write, writer = partial(_to_tensorboard, callback, stage), partial(getattr, callback, "tb_writer")
            sinks.append(Sink(name, write, is_tensorboard=True, takes_any_thread=True, writer=writer))
        else:
            sinks.append(Sink(name, partial(_to_integration, callback, weakref.ref(trainer))))
    return sinks


def describe_job(trainer: Any, stage: str) -> Job:
    args, ref = trainer.args, weakref.ref(trainer)
    logs_by_steps = args.logging_strategy == "steps"
    settings = {name: getattr(value := getattr(args, name, None), "value", value) for name in _SETTINGS}
    batch_size = trainer.state.train_batch_size or args.train_batch_size  # auto_find_batch_size lowers the first.
    return Job(
        framework="transformers",
        stage=stage,
        device=device_for(args.device),
        tensor_kind=args.device.type,
        gpu_indices=range(args.n_gpu) if args.n_gpu > 1 else gpus_of(trainer.model),  # Over several, DataParallel.
        # push_to_hub uploads the whole folder, but for names that begin with an underscore.
        default_record=f"{args.output_dir}/_cof",
        rank=args.process_index,
        ranks=args.world_size,
        data_ranks=hf_work.data_ranks(trainer),
        unseen={H2D: "the trainer made no copy of its own; a copy inside the loader counts as data"},
        logging_steps=int(trainer.state.logging_steps) if logs_by_steps else 0,
        sinks=_sinks(trainer, stage),
        counter=lambda device: hf_work.counter(ref(), device),
        model=lambda: getattr(ref(), "model", None),
        optimizers=lambda: [getattr(ref(), "optimizer", None)],
        model_flops=lambda: hf_work.model_flops(ref()),
        why_steps_differ=hf_work.why_steps_differ(trainer),
        axis=lambda: trainer.state.global_step if (trainer := ref()) else 0,
        named_values=lambda: vars(args),
        is_training=private.is_within_a_call,
        settings={
            "model": type(trainer.model).__name__,
            "per_device_train_batch_size": batch_size // max(1, args.n_gpu),
            "iterable_dataset": isinstance(trainer.train_dataset, IterableDataset),
            "compute_metrics": trainer.compute_metrics is not None,
            "preprocess_logits_for_metrics": trainer.preprocess_logits_for_metrics is not None,
            "attn_implementation": private.attention_of(trainer.model),
            **settings,
            **engine_settings(getattr(trainer, "model_wrapped", None)),
        },
    )
