"""A transformers model's `generate` within a training step, as the phase `generation` and a count of its tokens.

The class that defines the method is patched, never a model, which so pickles and copies as before.
"""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from cofcallbacks.counting.generated import generated_tokens
from cofcallbacks.counting.texts import Uncounted
from cofcallbacks.patching import Method, Patches
from cofcallbacks.recording.generated import add_generated
from cofcallbacks.recording.recording import Recording
from cofcallbacks.recording.timeline import Hold
from cofcallbacks.schema import GENERATION, REWARD

GENERATION_MODULE = "transformers.generation.utils"

# Given a call's positional arguments, its named ones, and its result.
Count = Callable[[tuple[object, ...], Mapping[str, object], Any], int | Tensor | Uncounted]


def is_in_a_step(recording: Recording) -> bool:
    """Not in an evaluation, and not in a callback that samples some text once the update is done."""
    timeline = recording.timeline
    is_ours = recording.active and recording.thread == threading.get_ident()
    return is_ours and timeline.entry is timeline.step and not timeline.entry.complete


class Generating:
    """Brackets calls that generate. One within another, such as an assistant model's, is part of the outer one."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._hold: Hold | None = None

    def bracket(self, generate: Method, count: Count) -> Method:
        # In a compiled step, dynamo skips our frames and traces `generate` as it would without them.
        shield: Callable[..., Method] = torch.compiler.disable
        begin, end = shield(self.begin), shield(self.end)

        def bracketed(*args: object, **kwargs: object) -> object:
            if not begin():
                return generate(*args, **kwargs)
            try:
                result = generate(*args, **kwargs)
            except BaseException as error:
                end(error)
                raise
            end(None, count, args, kwargs, result)
            return result

        return functools.wraps(generate)(shield(bracketed, recursive=False))

    def begin(self) -> bool:
        recording = self._recording
        if self._hold or not recording.active or recording.thread != threading.get_ident():
            return False
        if any(hold.phase == REWARD for hold in recording.timeline.holds):  # A judge's text is part of the reward.
            return False
        if not is_in_a_step(recording):
            return False
        self._hold = Hold(GENERATION, is_users=False)
        recording.guard(recording.timeline.hold, self._hold)
        return True

    def end(self, error: BaseException | None, count: Count | None = None, *call: Any) -> None:
        recording, hold, self._hold = self._recording, self._hold, None
        if error is not None:
            recording.remember_place(error)
        if count is not None:
            recording.guard(lambda: add_generated(recording, recording.timeline.entry, count(*call)))
        if hold is not None:
            recording.guard(recording.timeline.release, hold)


def of_rows(args: tuple[object, ...], kwargs: Mapping[str, object], result: object) -> Tensor | Uncounted:
    names = inspect.signature(sys.modules[GENERATION_MODULE].GenerationMixin.generate).parameters
    return generated_tokens(args[0], {**dict(zip(names, args, strict=False)), **kwargs}, result)


def _of_requests(args: object, kwargs: object, outputs: Mapping[str, Any]) -> int:
    return sum(len(output.generated_tokens) for output in outputs.values())


def follow_generation(recording: Recording, patches: Patches) -> Generating | None:
    """None, and nothing is patched, while GENERATION_MODULE is not loaded: no model that generates exists then."""
    mixin = getattr(sys.modules.get(GENERATION_MODULE), "GenerationMixin", None)
    if mixin is None:
        return None
    generating = Generating(recording)
    patches.put(mixin, "generate", generating.bracket(mixin.generate, of_rows))
    if hasattr(mixin, "generate_batch"):  # Continuous batching.
        patches.put(mixin, "generate_batch", generating.bracket(mixin.generate_batch, _of_requests))
    return generating
