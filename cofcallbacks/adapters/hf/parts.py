"""Marks the loader, the model, the keeping of its outputs and the metrics within a Trainer's evaluations."""

from functools import partial
from typing import Any

from cofcallbacks.patching import Method, Patches
from cofcallbacks.recording.recording import Recording
from cofcallbacks.schema import LOADER, METRICS, MODEL, OUTPUTS, PREDICT, VALIDATION


def follow_parts(recording: Recording, patches: Patches, trainer: Any) -> None:
    """Its loop fetches, predicts, gathers the outputs and tells the callbacks. The metrics come at the end.

    `compute_metrics` is not wrapped: it may be an object whose state the script reads and sets.
    """
    handler = trainer.callback_handler
    # Metrics by batch are computed right before the next fetch.
    fetching = None if getattr(trainer.args, "batch_eval_metrics", False) else LOADER
    patches.wrap(trainer, "prediction_step", partial(_between, recording, fetching, MODEL))
    patches.wrap(handler, "on_prediction_step", partial(_between, recording, OUTPUTS, None))
    for hook in ("on_evaluate", "on_predict"):
        patches.wrap(handler, hook, partial(_between, recording, METRICS, None))


def _between(
    recording: Recording, before: str | None, own: str | None, call: Method, /, *args: Any, **kwargs: Any
) -> object:
    line = recording.timeline
    if line.entry.span not in (VALIDATION, PREDICT):
        return call(*args, **kwargs)
    recording.guard(partial(line.end_part, before) if before else line.begin_part)
    result = call(*args, **kwargs)
    recording.guard(partial(line.end_part, own) if own else line.begin_part)
    return result
