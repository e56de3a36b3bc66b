"""TRL's trainers that generate their own training data: the methods that generate, and that score."""

from functools import partial
from typing import Any

from cofcallbacks.adapters.generation import Generating, is_in_a_step
from cofcallbacks.adapters.hf import private
from cofcallbacks.counting.texts import Uncounted
from cofcallbacks.patching import Method, Patches
from cofcallbacks.recording.generated import add_generated, calls_counted
from cofcallbacks.recording.recording import Recording
from cofcallbacks.schema import GENERATION, REWARD

_UNSEEN = Uncounted("the completions came neither from a transformers model nor from TRL's own vLLM")


def follow_rollouts(recording: Recording, patches: Patches, trainer: object, generating: Generating | None) -> None:
    if private.trl_has(trainer, private.TRL_GENERATE):
        patches.wrap(trainer, private.TRL_GENERATE, partial(_generate, recording))
    if private.trl_has(trainer, private.TRL_REWARD):
        patches.wrap(trainer, private.TRL_REWARD, partial(_reward, recording))
    if generating and (vllm := getattr(trainer, private.TRL_VLLM, None)) is not None:
        patches.replace(vllm, "generate", generating.bracket(vllm.generate, _of_vllm))


def _generate(recording: Recording, generate: Method, /, *args: object, **kwargs: object) -> object:
    """It also sends the weights to vLLM or gathers them from the ranks, runs the tools, and decodes the text."""
    if not is_in_a_step(recording):
        return generate(*args, **kwargs)
    entry = recording.timeline.entry
    calls = calls_counted(entry)
    with recording.phase(GENERATION):
        result = generate(*args, **kwargs)
    if calls_counted(entry) == calls:
        recording.guard(add_generated, recording, entry, _UNSEEN)
    return result


def _reward(recording: Recording, score: Method, /, *args: object, **kwargs: object) -> object:
    if not is_in_a_step(recording):
        return score(*args, **kwargs)
    with recording.phase(REWARD):
        return score(*args, **kwargs)


def _of_vllm(args: object, kwargs: object, result: tuple[Any, ...]) -> int:
    """The prompts come first, and then this rank's completions."""
    return sum(map(len, result[1]))
