"""Every use of transformers' private parts. tests/test_private_apis.py fails when one moves.

Hooks are never given the Trainer, and none marks the start of a stand-alone evaluation. Both are on the call stack.
"""

import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from cofcallbacks.errors import Unavailable

SAVE_CHECKPOINT = "_save_checkpoint"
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


def is_training(trainer: Any) -> bool:
    return any(frame.f_code.co_name == "train" and frame.f_locals["self"] is trainer for frame in _trainer_frames())


def ended_a_call(error: BaseException) -> bool:
    return any(True for _ in _trainer_frames(traceback.walk_tb(error.__traceback__)))


def running_evaluation() -> Evaluation | None:
    for frame in _trainer_frames():
        if frame.f_code.co_name != "train" and isinstance(started_s := frame.f_locals.get("start_time"), float):
            return Evaluation(frame.f_code.co_name, started_s)
    return None
