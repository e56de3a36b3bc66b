"""Marks the loader, the model, the keeping of its outputs and the metrics within a Trainer's evaluations."""

from functools import partial
from typing import Any

from cofcallbacks.patching import Method, Patches
from cofcallbacks.recording.recording import Recording
from cofcallbacks.schema import LOADER, METRICS, MODEL, OUTPUTS, PREDICT, VALIDATION


def follow_parts(recording: Recording, patches: Patches, trainer: Any) -> None:
    """Its loop fetches, predicts, gathers the outputs and tells the callbacks. The metrics come at the end."""
    patches.wrap(trainer, "prediction_step", partial(_between, recording, LOADER, MODEL))
    patches.wrap(trainer.callback_handler, "on_prediction_step", partial(_between, recording, OUTPUTS, None))
    if trainer.compute_metrics is not None:
        patches.wrap(trainer, "compute_metrics", partial(_between, recording, OUTPUTS, METRICS))


def _between(recording: Recording, before: str, own: str | None, call: Method, /, *args: Any, **kwargs: Any) -> object:
    line = recording.timeline
    if line.entry.span not in (VALIDATION, PREDICT):
        return call(*args, **kwargs)
    recording.guard(line.end_part, before)
    result = call(*args, **kwargs)
    recording.guard(partial(line.end_part, own) if own else line.begin_part)
    return result
