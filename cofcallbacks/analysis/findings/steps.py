"""Steps that take longer than they should: a few of them, more and more, or all for their padding."""

import numpy as np
import pandas as pd

from cofcallbacks.analysis.advice.on_time import Evidence, Remedy
from cofcallbacks.analysis.advice.voice import Quoted
from cofcallbacks.analysis.findings.case import LOST_LEAST_S, Case, Finding
from cofcallbacks.schema import BACKWARD, DATA, FORWARD, FORWARD_BACKWARD, OTHER


def _grown_phase(case: Case, slow: pd.DataFrame, usual: pd.DataFrame) -> str:
    # A phase counts as 0 in the steps that lack it.
    growth_s = {
        phase: slow[f"{phase}_s"].fillna(0).mean() - np.nan_to_num(usual[f"{phase}_s"].fillna(0).median())
        for phase in case.rows.phases_in(slow)
    }
    return max(growth_s, key=lambda phase: growth_s[phase], default=OTHER)


def _stall_cause(stalls: pd.DataFrame, excess_s: "pd.Series[float]", phase: str) -> tuple[Evidence, Remedy]:
    half_s = excess_s.sum() / 2
    if stalls["gc_s"].sum() > half_s:
        return Evidence.STALLS_IN_GC, Remedy.FREEZE_GC
    if excess_s[stalls["compiled"]].sum() > half_s:
        return Evidence.STALLS_IN_RECOMPILE, Remedy.FIXED_SHAPES
    if phase == DATA and excess_s[stalls["epoch_start"]].sum() > half_s:
        return Evidence.STALLS_IN_RESTART, Remedy.LASTING_WORKERS
    return Evidence.STALLS_IN_PHASE, Remedy.LOOK_AT_STEPS


def stall(case: Case) -> Finding | None:
    stalls = case.stalls
    excess_s = case.excess_s(stalls)
    lost_s = excess_s.sum()
    if lost_s < LOST_LEAST_S or lost_s < 0.05 * case.wall_s:
        return None
    worst = stalls.loc[excess_s.sort_values().index].iloc[-1]
    phase = _grown_phase(case, stalls, case.usual)
    evidence, remedy = _stall_cause(stalls, excess_s, phase)
    figures: Quoted = {
        "stalls": len(stalls),
        "steps": case.summary["steps"],
        "lost_s": lost_s,
        "phase": phase,
        "step": int(worst["step"]),
        "step_s": worst["step_s"],
        "usual_s": worst["step_s"] - excess_s.max(),
    }
    return Finding("stall", [evidence], [remedy], figures, lost_s)


def slowdown(case: Case) -> Finding | None:
    times = [f"{phase}_s" for phase in ("step", *case.rows.step_phases)]
    by_step = case.usual.groupby("step")[["generated_tokens", "padded_tokens", "samples", *times]].mean()
    if len(by_step) < 40:
        return None
    # Per unit of work, so that a curriculum of longer and longer batches is no slowdown.
    counts = (by_step[count] for count in ("padded_tokens", "samples") if (by_step[count] > 0).mean() >= 0.5)
    work = next(counts, pd.Series(1.0, index=by_step.index))
    steps: float = case.summary["steps"]
    if (generated := by_step["generated_tokens"] > 0).any():
        # A policy's answers grow as it learns. Only the steps that generate say how long they are.
        work, steps = by_step["generated_tokens"], steps * generated.mean()
    by_step, work = by_step[work > 0], work[work > 0]
    if len(by_step) < 20:
        return None
    times_s = (by_step["step_s"] / work * work.mean()).to_numpy()
    fifths_s = [float(np.median(fifth)) for fifth in np.array_split(times_s, 5)]
    plain_s = [float(np.median(fifth)) for fifth in np.array_split(by_step["step_s"].to_numpy(), 5)]
    first_s, last_s = fifths_s[0], fifths_s[-1]
    lost_s = (float(np.mean(fifths_s)) - first_s) * steps
    steadily = (np.diff(fifths_s) > 0.05 * (last_s - first_s)).all() and plain_s[-1] >= 1.3 * plain_s[0]
    if not (steadily and last_s >= 1.3 * first_s and last_s - first_s >= 0.002 and lost_s >= LOST_LEAST_S):
        return None
    fifth = len(by_step) // 5
    phase = _grown_phase(case, by_step.tail(fifth), by_step.head(fifth))
    figures: Quoted = {"first_s": first_s, "last_s": last_s, "phase": phase}
    return Finding("slowdown", [Evidence.STEP_GREW], [Remedy.LOOK_FOR_GROWTH], figures, lost_s)


def padding(case: Case) -> Finding | None:
    if case.generates:  # The counts are of prompts, or of answers that ended early. No collator mends either.
        return None
    counted = case.usual[["tokens", "padded_tokens"]].dropna()
    tokens, padded = counted["tokens"].sum(), counted["padded_tokens"].sum()
    share = 1 - tokens / padded if padded > 0 and len(counted) >= len(case.usual) / 2 else 0.0
    lost_s = share * case.over_the_run_s(FORWARD, BACKWARD, FORWARD_BACKWARD)
    if not (share >= 0.3 and lost_s >= LOST_LEAST_S):
        return None
    figures = {"share": share, "padding_tokens": padded - tokens, "padded_tokens": padded}
    return Finding("padding", [Evidence.PADDING], [Remedy.PAD_LESS], figures, lost_s)
