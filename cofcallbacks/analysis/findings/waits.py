"""Time in which nothing trains: validating, saving, generating."""

from cofcallbacks.analysis.advice.on_time import Evidence, Remedy
from cofcallbacks.analysis.advice.voice import Quoted
from cofcallbacks.analysis.findings.blame import Blame, blame
from cofcallbacks.analysis.findings.case import LOST_LEAST_S, Case, Change, Finding
from cofcallbacks.analysis.findings.code import is_chore
from cofcallbacks.analysis.findings.loading import lines_of_loading
from cofcallbacks.analysis.memory_causes import PREPROCESS, gathers_logits
from cofcallbacks.schema import CHECKPOINT, GENERATION, LOADER, METRICS, MODEL, OUTPUTS, VALIDATION
from cofcallbacks.schema.code import WORKER
from cofcallbacks.schema.facts import MemoryFacts

_PART_LEAST = 0.4


def _compiling_s(case: Case, phase: str) -> float:
    """What the turns in which torch.compile compiled took beyond the others. Fewer turns would not save it."""
    spans = case.rows.outside_spans
    turns = spans[spans["name"] == phase].groupby("step").agg(total_s=("total_s", "sum"), compiled=("compiled", "any"))
    if not turns["compiled"].any():
        return 0.0
    usual_s = 0.0 if turns["compiled"].all() else turns.loc[~turns["compiled"], "total_s"].median()
    return float((turns.loc[turns["compiled"], "total_s"] - usual_s).clip(lower=0).sum())


def _awaited_rank(case: Case, phase: str) -> int | None:
    """The rank that the others waited for most, where their waiting is much of the phase."""
    spans = case.rows.phase_spans[case.rows.phase_spans["name"] == phase]
    waits_s = spans.groupby("waited_for")["duration_s"].sum()
    if waits_s.empty or waits_s.max() < 0.2 * spans["duration_s"].sum():
        return None
    return int(waits_s.index[int(waits_s.argmax())])


def _large_share(case: Case, phase: str, share_least: float, remedy: Remedy) -> Finding | None:
    # From the summary, which has the span too that a running or killed rank is in.
    lost_s = (case.summary["time_s"][phase] or 0.0) - case.outside_steps(phase, "own_s") - _compiling_s(case, phase)
    if phase in case.rows.unseen or lost_s < LOST_LEAST_S or lost_s < share_least * case.running_s:
        return None
    steps = case.summary["steps"]
    times = min(int(case.outside_steps(phase, "times")), steps)
    evidence = Evidence.PHASE_TOOK_AT_STEPS if times else Evidence.PHASE_TOOK
    figures: Quoted = {
        "phase": phase,
        "lost_s": lost_s,
        "share": min(1.0, lost_s / case.running_s),
        "times": times,
        "steps": steps,
    }
    if (rank := _awaited_rank(case, phase)) is None:
        return Finding(phase, [evidence], [remedy], figures, lost_s)
    remedies = [remedy, Remedy.SHARE_VALIDATION] if phase == VALIDATION else [remedy]
    return Finding(phase, [evidence, Evidence.OTHERS_WAIT], remedies, {**figures, "rank": rank}, lost_s, rank)


def _inside_validation(case: Case, found: Finding) -> Finding:
    """Where something other than the model takes much of it, that is the cause."""
    parts_s, stacks = case.summary["inside_s"].get(VALIDATION, {}), case.code.in_phase(VALIDATION)
    loader_s, model_s, outputs_s, metrics_s = (parts_s.get(part, 0.0) for part in (LOADER, MODEL, OUTPUTS, METRICS))
    least_s, chores = _PART_LEAST * (found.lost_s or 0.0), blame(stacks[is_chore(stacks)], among=stacks)
    lines, change = Blame(), None
    if gathers_logits(case.setting) and outputs_s >= max(least_s / 2, metrics_s):
        remedy, change = Remedy.REDUCE_LOGITS, Change(PREPROCESS, "argmax")
    elif loader_s >= max(least_s, metrics_s):
        workers = case.code.in_phase(VALIDATION, WORKER)
        remedy, lines = Remedy.QUICKER_VALIDATION_LOADER, lines_of_loading(stacks, workers)
    elif metrics_s >= least_s:
        remedy, lines = Remedy.CHEAPER_METRICS, chores if chores.share >= _PART_LEAST / 2 else Blame()
    elif chores.share >= _PART_LEAST:
        remedy, lines = Remedy.CHEAPER_LINE, chores
    else:
        remedy = None
    told = [Evidence.VALIDATIONS_PARTS] if parts_s else []
    # The parts hold our own cost and any compiling, which the finding's time does not.
    scale = min(1.0, (found.lost_s or 0.0) / (sum(parts_s.values()) or 1))
    figures = {"loader_s": loader_s, "model_s": model_s, "metrics_s": outputs_s + metrics_s} if parts_s else {}
    figures = {name: time_s * scale for name, time_s in figures.items()}
    facts = next(iter(case.rows.facts(MemoryFacts).values()), MemoryFacts())
    if change and facts.peak_bytes and facts.training_peak_bytes and facts.peak_phase == VALIDATION:
        told, figures["rise_bytes"] = [*told, Evidence.PEAK_TOO], facts.peak_bytes - facts.training_peak_bytes
    return found._replace(
        evidence=[*found.evidence, *told, *lines.evidence],
        remedies=[remedy] if remedy else found.remedies,
        figures={**found.figures, **figures, **lines.figures},
        where=lines.where,
        owner="compute_metrics" if remedy == Remedy.CHEAPER_METRICS and case.setting("compute_metrics") else None,
        change=change,
    )


def slow_validation(case: Case) -> Finding | None:
    by_epoch = case.setting("validation_schedule") in (1.0, "epoch")
    found = _large_share(case, VALIDATION, 0.2, Remedy.VALIDATE_FEWER_EPOCHS if by_epoch else Remedy.VALIDATE_LESS)
    return found and _inside_validation(case, found)


def slow_checkpoint(case: Case) -> Finding | None:
    by_steps = case.setting("save_schedule") == "steps"
    return _large_share(case, CHECKPOINT, 0.15, Remedy.SAVE_FEWER_STEPS if by_steps else Remedy.SAVE_LESS)


def slow_generation(case: Case) -> Finding | None:
    lost_s = case.summary["time_s"].get(GENERATION) or 0.0
    if lost_s < max(LOST_LEAST_S, 0.5 * case.running_s):
        return None
    rate = case.summary["generated_tokens_per_s"]
    figures: Quoted = {"phase": GENERATION, "lost_s": lost_s, "share": min(1.0, lost_s / case.running_s), "rate": rate}
    evidence = [Evidence.PHASE_TOOK, *([Evidence.GENERATING_RATE] if rate else [])]
    remedies = [Remedy.GENERATE_FASTER, *([] if case.setting("use_vllm") else [Remedy.USE_AN_ENGINE])]
    # The first step's generation is partly warm-up.
    return Finding(GENERATION, evidence, remedies, figures, min(lost_s, case.phase_s(GENERATION)))
