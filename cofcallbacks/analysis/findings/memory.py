"""Memory that grows, that is about to run out, or that has."""

import math
from collections.abc import Iterator

from cofcallbacks.analysis.advice.on_memory import Evidence, Remedy
from cofcallbacks.analysis.findings.case import Case, Change, Finding
from cofcallbacks.analysis.findings.folding import speedup
from cofcallbacks.analysis.kept import Kept, kept_memory
from cofcallbacks.analysis.memory import fullest_gpu, is_the_hosts, spare_gpu
from cofcallbacks.analysis.memory_causes import (
    PREPROCESS,
    Cause,
    kept_between_steps,
    kept_by_workers,
    kept_in_evaluation,
)
from cofcallbacks.analysis.oom import oom_cause
from cofcallbacks.analysis.workers_memory import workers_growth
from cofcallbacks.schema import GIB, MIB
from cofcallbacks.schema.facts import MemoryFacts

# Memory that is freed again ends no run yet, so it stands behind what costs much time.
_FREED_AS_BAD_AS = 1.5
_EVALUATION_RISE_BYTES = 128 * MIB
_EVALUATION_RISE_SHARE = 0.2


def _finding(kind: str, cause: Cause, rank: int | None, as_bad_as: float) -> Finding:
    change = Change(PREPROCESS, "argmax") if Remedy.PREPROCESS_LOGITS in cause.remedies else None
    # More workers, which a slow input asks for, would each take another copy.
    explains = ("input",) if Evidence.WORKERS_GROW in cause.evidence else ()
    return Finding(
        kind, *cause[:3], rank=rank, owner=cause.owner, change=change, as_bad_as=as_bad_as, explains=explains
    )


def _ran_out(case: Case) -> bool:
    return case.summary["status"] == "oom" and case.summary["failure"] is not None


def out_of_memory(case: Case) -> Finding | None:
    if (failure := case.summary["failure"]) is None or not _ran_out(case):
        return None
    cause = oom_cause(case.rows, case.summary, case.setting)
    if Evidence.RAN_OUT_IN_PHASE not in cause.evidence:
        cause = cause.after([Evidence.RAN_OUT], {})
    return _finding("memory_pressure", cause, failure["rank"], math.inf)


def _will_rest(kept: Kept) -> bool:
    """A cache or a buffer with a greatest length, which it has the room to reach."""
    holder = kept.holder
    if holder is None or not holder.items or holder.items_most is None:
        return False
    return (holder.items_most - holder.items) * holder.item_bytes < kept.free_bytes / (1 + len(kept.beside))


def _with_its_ranks(leak: Finding, ranks: set[int]) -> Finding:
    said = Evidence.RANKS_LEAK if len(ranks) > 1 else Evidence.ONE_RANK_LEAKS
    figures = {**leak.figures, "rank": leak.rank, "leaking_ranks": len(ranks)}
    return leak._replace(evidence=[*leak.evidence, said], figures=figures)


def growth(case: Case) -> Iterator[Finding]:
    if _ran_out(case):
        return
    found = [kept for kept in kept_memory(case.rows) if not _will_rest(kept)]
    first_step = int(case.rows.steps["step"].min())
    if leaks := [kept for kept in found if kept.freed_at_epochs_end is None]:
        worst = min(leaks, key=lambda kept: (kept.steps_left, -kept.rise.step_bytes))
        leak = _finding("memory_leak", kept_between_steps(worst, first_step), worst.rank, math.inf)
        yield leak if case.rows.segment.ranks < 2 else _with_its_ranks(leak, {kept.rank for kept in leaks})
    elif found:
        worst = max(found, key=lambda kept: kept.rise.grown_bytes)
        yield _finding("memory_pressure", kept_between_steps(worst, first_step), worst.rank, _FREED_AS_BAD_AS)


def growing_workers(case: Case) -> Finding | None:
    worst = max(workers_growth(case.rows), key=lambda each: each.rise.grown_bytes, default=None)
    if worst is None or _ran_out(case):
        return None
    kind = "memory_pressure" if worst.ends_with_epochs else "memory_leak"
    return _finding(kind, kept_by_workers(worst), worst.rank, math.inf)


def evaluation_peak(case: Case) -> Finding | None:
    if (memory := case.summary["memory"]) is None or _ran_out(case):
        return None
    facts = case.rows.facts(MemoryFacts)[memory["rank"]]
    if not facts.peak_bytes or not facts.training_peak_bytes:
        return None
    rise_bytes = facts.peak_bytes - facts.training_peak_bytes
    if rise_bytes < max(_EVALUATION_RISE_BYTES, _EVALUATION_RISE_SHARE * facts.training_peak_bytes):
        return None
    cause = kept_in_evaluation(case.rows, memory["rank"], is_the_hosts(facts.source), case.setting)
    if cause is None:
        return None
    figures = {"phase": facts.peak_phase, "peak_bytes": facts.peak_bytes, "rise_bytes": rise_bytes}
    cause = cause.after([Evidence.EVALUATION_PEAK], figures)
    # Validating less often would leave the peak as it is, so a known holder stands before that advice.
    gain = speedup(case.running_s, case.outside_steps(str(facts.peak_phase), "total_s")) if cause.owner else 1.0
    return _finding("memory_pressure", cause, memory["rank"], max(_FREED_AS_BAD_AS, gain + 0.01))


def pressure(case: Case) -> Finding | None:
    memory, peak_bytes = case.summary["memory"], case.summary["peak_memory_bytes"]
    if memory is None or _ran_out(case):
        return None
    limit_bytes, retries = memory["limit_bytes"], memory.get("allocator_retries", 0)
    unused_bytes = memory["mr_bytes"] - memory["mm_bytes"]
    if gpu := fullest_gpu(memory):
        peak_bytes, limit_bytes = gpu["peak_bytes"], gpu["limit_bytes"]
    remedies = [Remedy.DEFRAGMENT]
    if peak_bytes and limit_bytes and peak_bytes >= max(GIB, 0.92 * limit_bytes):
        spare = spare_gpu(memory)
        evidence = Evidence.GPU_NEARLY_FULL if gpu else Evidence.NEARLY_FULL
        remedies = [*([Remedy.SPREAD_OVER_GPUS] if spare else []), Remedy.SMALLER_BATCHES]
        figures = {"peak_bytes": peak_bytes, "limit_bytes": limit_bytes, "share": peak_bytes / limit_bytes}
        figures |= {"gpu": gpu["index"], **spare} if gpu else {}
    elif retries >= 3 and retries >= 0.001 * case.summary["steps"]:
        evidence, figures = Evidence.RETRIES, {"retries": retries}
    elif not is_the_hosts(memory["source"]) and unused_bytes >= max(2 * GIB, 0.3 * memory["mr_bytes"]):
        evidence, figures = (
            Evidence.UNUSED_RESERVE,
            {"unused_bytes": unused_bytes, "reserved_bytes": memory["mr_bytes"]},
        )
    else:
        return None
    return Finding("memory_pressure", [evidence], remedies, figures, rank=memory["rank"], as_bad_as=1.1)


RULES = (out_of_memory, growth, growing_workers, evaluation_peak, pressure)
