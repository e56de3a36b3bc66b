"""What to do about an out-of-memory error, given what filled the memory."""

from cofcallbacks.analysis.advice.on_memory import Evidence, Remedy
from cofcallbacks.analysis.advice.sentences import Sentence
from cofcallbacks.analysis.advice.voice import Quoted, Voice
from cofcallbacks.analysis.memory import SPLIT, fullest_gpu, is_the_hosts, spare_gpu
from cofcallbacks.analysis.summary_types import Memory, figure
from cofcallbacks.schema import (
    BACKWARD,
    FORWARD,
    FORWARD_BACKWARD,
    GENERATION,
    GIB,
    OPTIMIZER,
    PHASES,
    PREDICT,
    TEST,
    VALIDATION,
)

_Diagnosis = tuple[list[Sentence], Quoted]


def oom_advice(memory: Memory | None, phase: str | None, voice: Voice) -> str:
    (where, gpus), (cause, figures) = _where(memory), _cause(memory, phase)
    return voice.say([*where, *cause], {**gpus, **figures})


def _where(memory: Memory | None) -> _Diagnosis:
    if memory is None or (gpu := fullest_gpu(memory)) is None:
        return [], {}
    spare = spare_gpu(memory)
    figures = {"gpu": gpu["index"], "peak_bytes": gpu["peak_bytes"], "limit_bytes": gpu["limit_bytes"], **spare}
    return [Evidence.FULLEST_GPU, *([Remedy.SPREAD_OVER_GPUS] if spare else [])], figures


def _cause(memory: Memory | None, phase: str | None) -> _Diagnosis:
    if phase in (VALIDATION, TEST, PREDICT):
        return [Evidence.RAN_OUT_IN_PHASE, Remedy.SMALLER_EVALUATION], {"phase": phase}
    if phase == GENERATION:
        return [Evidence.RAN_OUT_IN_PHASE, Remedy.GENERATE_LESS], {"phase": phase}
    if memory is None:
        return [Remedy.SMALLER_BATCHES, Remedy.MEASURE_MEMORY], {}
    sizes = {part: figure(memory, f"{part}_bytes") or 0 for part in SPLIT}
    limit_bytes, reserved_bytes = memory["limit_bytes"] or 0, memory["mr_bytes"]
    unused_bytes, state_bytes = reserved_bytes - memory["ma_bytes"], sum(sizes.values()) - sizes["activations"]
    if gpu := fullest_gpu(memory):  # The sums say only how much of each can be on this GPU at most.
        limit_bytes, reserved_bytes = gpu["limit_bytes"], min(reserved_bytes, gpu["limit_bytes"])
        unused_bytes = min(unused_bytes, limit_bytes - gpu["peak_bytes"])
        state_bytes = min(state_bytes, gpu["peak_bytes"])
    if not is_the_hosts(memory["source"]) and unused_bytes > max(GIB, 0.3 * reserved_bytes):
        return [Evidence.FRAGMENTED, Remedy.DEFRAGMENT_FIRST, Remedy.SMALLER_BATCHES], {"unused_bytes": unused_bytes}
    largest = max(sizes, key=lambda part: sizes[part])
    room_bytes = limit_bytes - state_bytes
    if largest == "activations":
        return [Evidence.ACTIVATIONS_MOST, Remedy.SMALLER_BATCHES], {"activations_bytes": sizes[largest]}
    # A further phase, such as a rollout, works on the batch too.
    is_on_a_batch = phase in (FORWARD, BACKWARD, FORWARD_BACKWARD) or phase not in (None, *PHASES)
    if is_on_a_batch and room_bytes > limit_bytes / 2:
        return [Evidence.BATCH_TOO_LARGE, Remedy.SMALLER_BATCHES], {"room_bytes": room_bytes}
    if largest == "optimizer" or phase == OPTIMIZER:
        return [Evidence.OPTIMIZER_TOO_LARGE, Remedy.LIGHTER_OPTIMIZER], {}
    return [Evidence.WEIGHTS_MOST, Remedy.LIGHTER_WEIGHTS], {"weights_bytes": sizes["parameters"] + sizes["gradients"]}
