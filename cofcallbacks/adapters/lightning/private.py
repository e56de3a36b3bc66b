"""Every use of Lightning's private parts. tests/test_private_apis.py fails when one moves."""

from collections.abc import Mapping
from typing import Any

# The Trainer's method around all its loops. A spawned worker that raises gets no `on_exception`.
RUN_STAGE = "_run_stage"


def loader_starts(trainer: Any) -> list[tuple[object, str]]:
    """The methods of its loops that make the loaders' iterators, and so start their workers."""
    return [(trainer.fit_loop, "setup_data"), (trainer.fit_loop.epoch_loop.val_loop, "reset")]


def is_tuner_exit(error: BaseException) -> bool:
    return type(error).__name__ == "_TunerExitException"


def logger_step(trainer: Any) -> int:
    """The step at which Lightning logs. With several optimizers, `global_step` runs ahead of it."""
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def batches_done(trainer: Any) -> int:
    return int(trainer.fit_loop.epoch_loop.total_batch_idx) + 1


def last_metrics(trainer: Any) -> Mapping[str, object]:
    """Not `trainer.callback_metrics`, which may compute metrics and so start a collective."""
    return dict(trainer._logger_connector._callback_metrics)


def tag_prefix(logger: Any) -> str:
    return str(logger._prefix)


def has_real_optimizer(trainer: Any) -> bool:
    return any(type(optimizer).__name__ != "_MockOptimizer" for optimizer in trainer.optimizers)
