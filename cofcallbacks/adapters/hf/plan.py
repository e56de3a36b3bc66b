"""How many steps a transformers Trainer means to take, and how often it evaluates."""

import contextlib
import copy
import math
from typing import Any

from cofcallbacks.recording.job import Plan
from cofcallbacks.schema import CHECKPOINT, VALIDATION


def plan_of(trainer: Any) -> Plan:
    args, state, sets = trainer.args, trainer.state, trainer.eval_dataset
    every, batches = state.eval_steps if args.eval_strategy == "steps" else None, 0.0
    epoch_steps = None
    with contextlib.suppress(TypeError):  # A stream has no length.
        epoch_steps = math.ceil(len(trainer.callback_handler.train_dataloader) / args.gradient_accumulation_steps)
    every = epoch_steps if args.eval_strategy == "epoch" else every
    with contextlib.suppress(TypeError):
        samples = sum(map(len, sets.values() if isinstance(sets, dict) else [sets]))
        batches = samples / args.world_size / args.train_batch_size
    return Plan(state.max_steps or None, None, every, batches, epoch_steps=epoch_steps, ends_with=_ending(trainer))


def _ending(trainer: Any) -> tuple[str, ...]:
    """Whether it evaluates and saves after its last step depends on the version, so its rules are asked, on copies."""
    from transformers import DefaultFlowCallback, TrainerControl

    state, control, flow = copy.copy(trainer.state), TrainerControl(), DefaultFlowCallback()
    state.global_step, state.epoch = state.max_steps, state.num_train_epochs
    flow.on_step_end(trainer.args, state, control)
    flow.on_epoch_end(trainer.args, state, control)
    return (VALIDATION,) * bool(control.should_evaluate) + (CHECKPOINT,) * bool(control.should_save)
