"""What to do about an out-of-memory error, given what filled the memory."""

from collections.abc import Callable

from cofcallbacks.analysis.advice.on_memory import Evidence, Remedy
from cofcallbacks.analysis.advice.sentences import Sentence
from cofcallbacks.analysis.advice.voice import Quoted, Voice
from cofcallbacks.analysis.kept import kept_memory
from cofcallbacks.analysis.memory import SPLIT, fullest_gpu, is_the_hosts, spare_gpu
from cofcallbacks.analysis.memory_causes import (
    LOGITS,
    Cause,
    gathers_logits,
    kept_between_steps,
    kept_by_workers,
    kept_in_evaluation,
)
from cofcallbacks.analysis.rows import Rows
from cofcallbacks.analysis.summary_types import Failure, Memory, Summary, figure
from cofcallbacks.analysis.workers_memory import workers_growth
from cofcallbacks.schema import (
    BACKWARD,
    FORWARD,
    FORWARD_BACKWARD,
    GENERATION,
    GIB,
    OPTIMIZER,
    PHASES,
)
from cofcallbacks.schema.holders import EVALUATIONS
from cofcallbacks.schema.status import Setting

_GROWN_SHARE_LEAST = 0.1
_Diagnosis = tuple[list[Sentence], Quoted]


def oom_advice(rows: Rows, summary: Summary, voice: Voice) -> str:
    cause = oom_cause(rows, summary, voice.setting)
    return voice.say([*cause.evidence, *cause.remedies], cause.figures)


def oom_cause(rows: Rows, summary: Summary, setting: Callable[[str], Setting]) -> Cause:
    """Something that grew, or else what was too large from the start."""
    memory, failure = summary["memory"], summary["failure"]
    assert failure is not None
    if grown := _grown(rows, memory, failure, setting):
        return grown
    if failure["phase"] in EVALUATIONS and gathers_logits(setting):  # But nothing shows that they are large.
        both = [Remedy.PREPROCESS_LOGITS, Remedy.IF_NOT_ENOUGH, Remedy.SMALLER_EVALUATION]
        return Cause([Evidence.RAN_OUT_IN_PHASE, *LOGITS.evidence], both, {"phase": failure["phase"]})
    (where, gpus), (cause, figures) = _where(memory), _cause(memory, failure["phase"])
    evidence, remedies = ([each for each in where + cause if isinstance(each, kind)] for kind in (Evidence, Remedy))
    return Cause(evidence, remedies, {**gpus, **figures})


def _is_the_hosts(memory: Memory | None, failure: Failure) -> bool:
    """The kernel's killer leaves no traceback, and the host's allocators have their own words."""
    if memory is None or is_the_hosts(memory["source"]) or failure["traceback"] is None:
        return True
    return "can't allocate memory" in failure["error"] or "out of memory" not in failure["error"].lower()


def _in_evaluation(rows: Rows, failure: Failure, on_host: bool, setting: Callable[[str], Setting]) -> Cause | None:
    if gathers_logits(setting) and "nested_concat" in (failure["traceback"] or ""):  # It failed to join them.
        return LOGITS
    return kept_in_evaluation(rows, failure["rank"] or 0, on_host, setting)


def _grown(rows: Rows, memory: Memory | None, failure: Failure, setting: Callable[[str], Setting]) -> Cause | None:
    rank, phase, on_host = failure["rank"], failure["phase"], _is_the_hosts(memory, failure)
    if phase in EVALUATIONS and (cause := _in_evaluation(rows, failure, on_host, setting)):
        return cause.after([Evidence.RAN_OUT_IN_PHASE], {"phase": phase})
    causes = [
        (kept.rise.grown_bytes, kept_between_steps(kept, int(rows.steps["step"].min()), ran_out=True))
        for kept in kept_memory(rows, ran_out=True)
        if kept.on_host == on_host and (on_host or rank in (None, kept.rank))
    ]
    causes += [(each.rise.grown_bytes, kept_by_workers(each)) for each in workers_growth(rows) if on_host]
    # A little growth does not explain why a batch did not fit.
    least_bytes = _GROWN_SHARE_LEAST * (memory["rss_bytes" if on_host else "ma_bytes"] if memory else 0)
    grown_bytes, cause = max(causes, key=lambda each: each[0], default=(0, None))
    return cause if grown_bytes >= least_bytes else None


def _where(memory: Memory | None) -> _Diagnosis:
    if memory is None or (gpu := fullest_gpu(memory)) is None:
        return [], {}
    spare = spare_gpu(memory)
    figures = {"gpu": gpu["index"], "peak_bytes": gpu["peak_bytes"], "limit_bytes": gpu["limit_bytes"], **spare}
    return [Evidence.FULLEST_GPU, *([Remedy.SPREAD_OVER_GPUS] if spare else [])], figures


def _cause(memory: Memory | None, phase: str | None) -> _Diagnosis:
    if phase in EVALUATIONS:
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
