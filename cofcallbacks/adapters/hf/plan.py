"""How many steps a transformers Trainer means to take, and how often it evaluates."""

import contextlib
import math
from typing import Any

from cofcallbacks.recording.job import Plan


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
    return Plan(state.max_steps or None, None, every, batches, epoch_steps=epoch_steps)
