"""What to do about an out-of-memory error, given what filled the memory."""

from typing import Any

from cofcallbacks.analysis.memory import SPLIT, fullest_gpu, gpu_fill, is_the_hosts, spreading_advice
from cofcallbacks.analysis.wording import Words, size
from cofcallbacks.schema import BACKWARD, FORWARD, FORWARD_BACKWARD, GIB, OPTIMIZER, PREDICT, TEST, VALIDATION


def oom_advice(summary: dict[str, Any]) -> str:
    gpu = summary["memory"] and fullest_gpu(summary["memory"])
    where = f"{gpu_fill(gpu)}, the fullest. {spreading_advice(summary['memory'])}" if gpu else ""
    return where + _remedy(summary, gpu)


def _remedy(summary: dict[str, Any], gpu: dict[str, Any] | None) -> str:
    words, memory, phase = Words(summary), summary["memory"], summary["failure"]["phase"]
    if phase in (VALIDATION, TEST, PREDICT):
        return f"It ran out in {phase}. " + words.pick(
            "Lower that loader's batch size, and keep no outputs on the device.",
            "Lower per_device_eval_batch_size, or set eval_accumulation_steps so that predictions leave the device.",
        )
    if memory is None:
        return f"{words.smaller_batches()} Add CofMem() to see what fills the memory."
    sizes = {part: memory[f"{part}_bytes"] or 0 for part in SPLIT}
    limit_bytes, reserved_bytes = memory["limit_bytes"], memory["mr_bytes"]
    unused_bytes, state_bytes = reserved_bytes - memory["ma_bytes"], sum(sizes.values()) - sizes["activations"]
    if gpu:  # The sums say only how much of each can be on this GPU at most.
        limit_bytes, reserved_bytes = gpu["limit_bytes"], min(reserved_bytes, gpu["limit_bytes"])
        unused_bytes = min(unused_bytes, limit_bytes - gpu["peak_bytes"])
        state_bytes = min(state_bytes, gpu["peak_bytes"])
    if not is_the_hosts(memory["source"]) and unused_bytes > max(GIB, 0.3 * reserved_bytes):
        return (
            f"{size(unused_bytes)} were reserved but unused, so memory may be fragmented. "
            f"Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True. If that is not enough: {words.smaller_batches()}"
        )
    largest = max(sizes, key=lambda part: sizes[part])
    room_bytes = limit_bytes - state_bytes
    if largest == "activations":
        return f"Activations take the most ({size(sizes[largest])}). {words.smaller_batches()}"
    if phase in (FORWARD, BACKWARD, FORWARD_BACKWARD) and room_bytes > limit_bytes / 2:
        return f"The model's own state leaves {size(room_bytes)}, so the batch is too large. {words.smaller_batches()}"
    shard = words.pick('strategy="fsdp"', "the fsdp argument")
    if largest == "optimizer" or phase == OPTIMIZER:
        lighter = words.pick("an 8-bit optimizer or Adafactor", 'optim="adafactor" or "adamw_bnb_8bit"')
        return f"The optimizer's state does not fit beside the model. Use {lighter}, or shard it with {shard}."
    return (
        f"Parameters and gradients take the most ({size(sizes['parameters'] + sizes['gradients'])}), so a smaller "
        f"batch gains little. Keep the weights in bf16, train fewer of them (LoRA), or shard them with {shard}."
    )
