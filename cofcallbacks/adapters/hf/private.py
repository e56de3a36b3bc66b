"""Every use of the private parts of transformers, and of what its Trainer runs with. A test fails when one moves.

Hooks are never given the Trainer, and none marks the start of a stand-alone evaluation. Both are on the call stack.
"""

import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from cofcallbacks.errors import Unavailable
from cofcallbacks.sampling.frame import Stack

SAVE_CHECKPOINT = "_save_checkpoint"
# An error that leaves one of these ends the training. The first holds a whole epoch, and is new in transformers 5.3.
LOOPS = ("_run_epoch", "_maybe_log_save_evaluate")
# In TRL's GRPO, RLOO and distillation trainers.
TRL_GENERATE, TRL_REWARD, TRL_VLLM = "_generate", "_calculate_rewards", "vllm_generation"
TRL_COMPLETIONS = "_buffered_inputs"
# DeepSpeed's loader for sequence parallelism: its class, the loader inside it, that one's iterator, and what reads it.
ULYSSES, ULYSSES_LOADER, ULYSSES_SOURCE, ULYSSES_REFILL = "UlyssesSPDataLoaderAdapter", "dl", "iter", "refill"
_RECORDS = ("*/_cof/*", "cof_runs/*", "*/cof_runs/*", "cof_sweeps/*", "*/cof_sweeps/*")
_ENTRIES = ("train", "evaluate", "predict")


class Evaluation(NamedTuple):
    method: str  # `evaluate` or `predict`
    started_s: float


def _trainer_frames(frames: Iterator[tuple[FrameType, int]] | None = None) -> Iterator[FrameType]:
    trainer_class = getattr(sys.modules.get("transformers.trainer"), "Trainer", ())
    for frame, _ in frames or traceback.walk_stack(sys._getframe()):
        # Reading f_locals makes a copy that keeps the frame's tensors alive, so only of these few frames.
        if frame.f_code.co_name in _ENTRIES and isinstance(frame.f_locals.get("self"), trainer_class):
            yield frame


def calling_trainer() -> Any:
    for frame in _trainer_frames():
        return frame.f_locals["self"]
    raise Unavailable("the hooks were not called by a transformers Trainer")


def is_training(trainer: object) -> bool:
    return any(frame.f_code.co_name == "train" and frame.f_locals["self"] is trainer for frame in _trainer_frames())


def is_within_a_call(stack: Stack) -> bool:
    """Of another thread, whose frames cannot be asked for their Trainer."""
    return any(frame.function in _ENTRIES and "trainer" in frame.file for frame in stack)


def runs_the_usual_loop(trainer: object) -> bool:
    """False under a `train` that calls the hooks from a loop of its own, as TRL's PPO did."""
    frames = (frame for frame in _trainer_frames() if frame.f_locals["self"] is trainer)
    return any(frame.f_globals["__name__"] == "transformers.trainer" for frame in frames)


def resumed_state(trainer: object) -> str | None:
    """The state's file in the checkpoint. `train` puts the folder that it finds in its argument's place."""
    frames = (frame for frame in _trainer_frames() if frame.f_locals["self"] is trainer)
    folder = next((frame.f_locals.get("resume_from_checkpoint") for frame in frames), None)
    return f"{folder}/trainer_state.json" if folder else None


def trl_has(trainer: object, name: str) -> bool:
    return hasattr(trainer, name) and any(base.__module__.startswith("trl.") for base in type(trainer).__mro__)


def attention_of(model: object) -> object:
    return getattr(getattr(model, "config", None), "_attn_implementation", None)


def is_ulysses(loader: object) -> bool:
    return type(loader).__name__ == ULYSSES


def ended_call(error: BaseException) -> tuple[Any, str] | None:
    """The Trainer and the stage of the outermost call that the error passed through."""
    for frame in _trainer_frames(traceback.walk_tb(error.__traceback__)):
        return frame.f_locals["self"], frame.f_code.co_name.replace("train", "fit")
    return None


def keep_records_off_the_hub() -> None:
    """push_to_hub leaves out `_cof` only at the top of its folder. The hub's client adds this list to each upload."""
    ignored = getattr(sys.modules.get("huggingface_hub.hf_api"), "DEFAULT_IGNORE_PATTERNS", None)
    if isinstance(ignored, list):
        ignored += [pattern for pattern in _RECORDS if pattern not in ignored]


def running_evaluation() -> Evaluation | None:
    for frame in _trainer_frames():
        if frame.f_code.co_name != "train" and isinstance(started_s := frame.f_locals.get("start_time"), float):
            return Evaluation(frame.f_code.co_name, started_s)
    return None
