"""Steps that go wrong: a few take far longer, all carry padding, or the loss is no longer finite."""

import math

import pandas as pd

from cofcallbacks.analysis.advice.on_time import Evidence, Remedy
from cofcallbacks.analysis.findings.blame import blame
from cofcallbacks.analysis.findings.case import LOST_LEAST_S, Case, Figures, Finding
from cofcallbacks.analysis.findings.code import freezing, hooks_remedy, remedy_for
from cofcallbacks.analysis.findings.hosts import waited_s
from cofcallbacks.analysis.findings.loading import lasting_workers, lines_of_loading
from cofcallbacks.analysis.summary_types import Place
from cofcallbacks.schema import BACKWARD, DATA, FORWARD, FORWARD_BACKWARD, LOSS_CHECK_STEPS, OTHER
from cofcallbacks.schema.code import MAIN, WORKER


def _as_recompiles(case: Case, found: Finding) -> Finding:
    recompiles = case.rows.table("recompiles")
    if recompiles.empty:
        return found._replace(evidence=[Evidence.STALLS_IN_RECOMPILE], remedies=[Remedy.FIND_RECOMPILES])
    place = ["file", "line", "function"]
    file, line, function, times = (
        recompiles.groupby(place).size().reset_index(name="times").nlargest(1, "times").iloc[0]
    )
    reason = recompiles.loc[(recompiles["file"] == file) & (recompiles["line"] == line), "reason"].iloc[-1]
    return found._replace(
        evidence=[Evidence.STALLS_IN_RECOMPILE, Evidence.DYNAMOS_REASON],
        remedies=[Remedy.FIXED_SHAPES if "size mismatch" in reason or "stride" in reason else Remedy.FIXED_VALUES],
        figures={**found.figures, "function": function, "reason": reason, "recompiles": times},
        where=[Place(file=file, line=int(line), function=function, share=round(times / len(recompiles), 3))],
    )


def _with_cause(case: Case, found: Finding, stalls: pd.DataFrame, phase: str) -> Finding:
    excess_s, lost_s = case.excess_s(stalls) * stalls["weight"], found.lost_s or 0.0
    if excess_s[stalls["compiled"]].sum() > lost_s / 2:
        return _as_recompiles(case, found)
    main, workers = (case.code.in_phase(phase, process) for process in (MAIN, WORKER))
    main, workers = (
        each[each["step"].isin(stalls["step"]) & (each["step"] == each["last_step"])] for each in (main, workers)
    )
    lines = lines_of_loading(main, workers) if phase == DATA else blame(main)
    if (stalls["gc_s"] * stalls["weight"]).sum() > lost_s / 2 and lines.call != "gc.collect":
        remedy, change = freezing(case)
        return found._replace(evidence=[Evidence.STALLS_IN_GC], remedies=[remedy], change=change)
    is_restart = phase == DATA and excess_s[stalls["epoch_start"]].sum() > lost_s / 2
    if is_restart and (lasting := lasting_workers(case)):
        lost_s += case.outside_steps(DATA, "total_s") + case.outside_steps(OTHER, "total_s")  # The workers' ends.
        return found._replace(
            evidence=[Evidence.STALLS_IN_RESTART], remedies=[Remedy.LASTING_WORKERS], lost_s=lost_s, change=lasting
        )
    hook = case.code.hook_behind(phase, lost_s)
    evidence = [Evidence.STALLS_IN_RESTART if is_restart else Evidence.STALLS_IN_PHASE]
    evidence += [*([Evidence.IN_HOOK] if hook else []), *lines.evidence]
    remedy, change = hooks_remedy(case, hook, lines) if hook else (remedy_for(lines), None)
    if is_restart:
        remedies = [Remedy.LONGER_EPOCHS]
    elif lines.where or hook:
        remedies = [remedy]
    else:
        remedies = [Remedy.LOOK_AT_STEPS, *([Remedy.SAMPLE_STACKS] if case.code.stacks.empty else [])]
    figures = {**found.figures, **lines.figures, **({"owner": hook.owner} if hook else {})}
    figures |= {"proposed": change.proposed} if change else {}
    return found._replace(
        evidence=evidence,
        remedies=remedies,
        figures=figures,
        where=lines.where,
        owner=hook and hook.owner,
        change=change,
    )


def stall(case: Case) -> Finding | None:
    stalls = case.stalls
    excess_s, weights = case.excess_s(stalls), stalls["weight"]
    if (lost_s := (excess_s * weights).sum()) < LOST_LEAST_S:
        return None
    if lost_s - (waited_s(case, stalls) * weights).sum() < lost_s / 3:
        return None  # The machine was busy just then.
    worst = stalls.loc[excess_s.sort_values().index].iloc[-1]
    phase = case.grown_phase(stalls, case.usual)
    figures: Figures = {"stalls": int(weights.sum()), "steps": case.summary["steps"], "lost_s": lost_s, "phase": phase}
    figures |= {"step": int(worst["step"]), "step_s": worst["step_s"], "usual_s": worst["step_s"] - excess_s.max()}
    return _with_cause(case, Finding("stall", [], [], figures, lost_s), stalls, phase)


def diverged(case: Case) -> Finding | None:
    """A loss that recovers, as under a gradient scaler, has not diverged."""
    steps = case.rows.steps
    if not steps["non_finite"].any():
        return None
    checked = steps[steps["step"] % LOSS_CHECK_STEPS == 0] if case.rows.on_device else steps
    is_bad = checked.groupby("step")["non_finite"].any()
    if is_bad.empty or not is_bad.iloc[-1]:
        return None
    since = is_bad[is_bad.index > max(is_bad.index[~is_bad], default=-1)].index[0]
    figures = {"step": int(since), "steps": int(steps["step"].max() - since + 1)}
    return Finding("diverged", [Evidence.DIVERGED], [Remedy.FIND_THE_NAN], figures, as_bad_as=math.inf)


def padding(case: Case) -> Finding | None:
    if case.generates:  # The counts are of prompts, or of answers that ended early. No collator mends either.
        return None
    counted = case.usual[["tokens", "padded_tokens"]].dropna()
    # A long record's usual steps are a sample.
    scale = case.rows.steady_sums["weight"].sum() / max(1, len(case.rows.steady))
    tokens, padded = scale * counted["tokens"].sum(), scale * counted["padded_tokens"].sum()
    share = 1 - tokens / padded if padded > 0 and len(counted) >= len(case.usual) / 2 else 0.0
    lost_s = share * case.over_the_run_s(FORWARD, BACKWARD, FORWARD_BACKWARD)
    if not (share >= 0.3 and lost_s >= LOST_LEAST_S):
        return None
    figures = {"share": share, "padding_tokens": padded - tokens, "padded_tokens": padded}
    # Only that attention keeps the sequences of a flattened batch apart.
    can_pack = "flash_attention" in str(case.setting("attn_implementation")) and "CausalLM" in str(
        case.setting("model")
    )
    remedies = [Remedy.PAD_LESS, *([Remedy.FLATTEN] if can_pack else [])]
    return Finding("padding", [Evidence.PADDING], remedies, figures, lost_s)
