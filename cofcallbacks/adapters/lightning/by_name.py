"""Has each callback, logger and hook of the module timed by name."""

import threading
from functools import partial
from typing import Any

import torch

from cofcallbacks.adapters.lightning.job import is_a
from cofcallbacks.patching import Method
from cofcallbacks.recording.hook_times import Hook
from cofcallbacks.recording.recording import Recording
from cofcallbacks.schema.code import CALLBACK, LOGGER, MODULE, PROGRESS_BAR


def hook_of(recording: Recording, trainer: Any, action: str) -> Hook | None:
    """`action`: as Lightning names it to its profiler, such as `[Callback]EarlyStopping{...}.on_train_end`."""
    owner, _, method = action.rpartition(".")
    if owner.startswith("[LightningModule]") and method.startswith("on_"):
        return recording.hooks.of(trainer.lightning_module, method, MODULE)
    if owner.startswith("[Callback]"):
        for callback in trainer.callbacks:
            if owner == f"[Callback]{callback.state_key}":
                return recording.hooks.of(callback, method, PROGRESS_BAR if is_a(callback, "ProgressBar") else CALLBACK)
    return None


def time_loggers(recording: Recording, trainer: Any) -> None:
    """Lightning does not name their calls to its profiler."""
    for logger in trainer.loggers:
        for method in ("log_metrics", "save"):
            if hook := recording.hooks.of(logger, method, LOGGER):
                recording.patches.wrap(logger, method, partial(_timed, recording, hook))


def _timed(recording: Recording, hook: Hook, method: Method, /, *args: object, **kwargs: object) -> object:
    # A script may log from a thread of its own, or from compiled code.
    if torch.compiler.is_compiling() or threading.get_ident() != recording.thread:
        return method(*args, **kwargs)
    recording.guard(hook.begin)
    try:
        return method(*args, **kwargs)
    finally:
        recording.guard(hook.end)
