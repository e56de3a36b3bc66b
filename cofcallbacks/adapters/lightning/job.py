"""What the recording needs to know about a Lightning trainer."""

from typing import Any

from torch.utils.data import IterableDataset

from cofcallbacks.adapters.deepspeed import engine_settings
from cofcallbacks.adapters.lightning import private
from cofcallbacks.adapters.lightning import work as lightning_work
from cofcallbacks.devices.choice import device_for
from cofcallbacks.recording.job import Job
from cofcallbacks.recording.scalars import Sink, to_summary_writer
from cofcallbacks.schema import H2D

_LOADER_SETTINGS = ("batch_size", "num_workers", "pin_memory", "persistent_workers", "prefetch_factor")
_SETTINGS = (
    "accumulate_grad_batches",
    "check_val_every_n_epoch",
    "limit_val_batches",
    "log_every_n_steps",
    "max_epochs",
    "max_steps",
    "num_sanity_val_steps",
    "precision",
    "val_check_interval",
)


def is_a(instance: object, class_name: str) -> bool:
    """By name, since each Lightning package has its own classes."""
    return any(base.__name__ == class_name for base in type(instance).__mro__)


def _log_dir(trainer: Any) -> str:
    """`trainer.log_dir`, without its broadcast."""
    first: Any = trainer.loggers[0] if trainer.loggers else None
    if is_a(first, "TensorBoardLogger") or is_a(first, "CSVLogger"):
        return str(first.log_dir)
    # MLflow takes every folder in its store for an experiment, and reports ours as malformed.
    save_dir = None if is_a(first, "MLFlowLogger") else getattr(first, "save_dir", None)
    return str(save_dir or trainer.default_root_dir)


def sink_of(logger: Any) -> Sink:
    name = type(logger).__name__
    writer = (lambda: logger.experiment) if is_a(logger, "TensorBoardLogger") else None
    if name == "TensorBoardLogger" and not private.tag_prefix(logger):
        return Sink(name, lambda scalars, axis: to_summary_writer(logger.experiment, scalars, axis), True, True, writer)
    return Sink(name, logger.log_metrics, writer is not None, writer=writer)


def describe_job(trainer: Any, stage: str) -> Job:
    module, device = trainer.lightning_module, trainer.strategy.root_device
    sampling = getattr(trainer.strategy, "distributed_sampler_kwargs", None) or {}

    def axis() -> int:
        # Between steps the counter already points at the next one. A validation logs at the counter itself.
        step = private.logger_step(trainer)
        return max(0, step - 1) if stage == "fit" and not trainer.validating else step

    return Job(
        framework="lightning",
        stage=stage,
        device=device_for(device),
        tensor_kind=device.type,
        default_record=f"{_log_dir(trainer)}/cof" if trainer.is_global_zero else "",
        rank=trainer.global_rank,
        ranks=trainer.world_size,
        data_ranks=sampling.get("num_replicas", trainer.world_size),
        unseen={H2D: "the trainer made no copy of its own; a copy inside the loader counts as data"},
        logging_steps=trainer.log_every_n_steps,
        sinks=[sink_of(logger) for logger in trainer.loggers],
        model=lambda: module,
        optimizers=lambda: trainer.optimizers,
        model_flops=lambda: lightning_work.model_flops(trainer),
        counter=lambda device: lightning_work.counter(trainer, device),
        axis=axis,
        own_modules=[type(module).__module__],
        named_values=lambda: {"module": module.hparams, "data": getattr(trainer.datamodule, "hparams", {})},
        settings={
            "model": type(module).__name__,
            "strategy": type(trainer.strategy).__name__,
            **{f"hparams.{name}": value for name, value in module.hparams.items()},
        },
    )


def training_settings(trainer: Any) -> dict[str, object]:
    """The first loader's settings are those that the findings' advice refers to."""
    loader = lightning_work.training_loaders(trainer)[0]
    return {
        **{name: getattr(loader, name, None) for name in _LOADER_SETTINGS},
        "iterable_dataset": isinstance(getattr(loader, "dataset", None), IterableDataset),
        **{name: getattr(trainer, name) for name in _SETTINGS},
        "optimizer": ", ".join(type(optimizer).__name__ for optimizer in trainer.optimizers),
        **engine_settings(trainer.strategy.model),
    }
