"""Steps that take longer than they should: a few of them, more and more, or all for their padding."""

import numpy as np
import pandas as pd

from cofcallbacks.analysis.findings.case import LOST_LEAST_S, Case, Finding
from cofcallbacks.analysis.wording import duration
from cofcallbacks.schema import BACKWARD, FORWARD, FORWARD_BACKWARD, STEP_PHASES

_TIMES = [f"{phase}_s" for phase in STEP_PHASES]


def _grown_phase(slow: pd.DataFrame, usual: pd.DataFrame) -> str:
    return str((slow[_TIMES].mean().fillna(0) - usual[_TIMES].median().fillna(0)).idxmax()).removesuffix("_s")


def _stall_cause(case: Case, stalls: pd.DataFrame) -> tuple[str, str]:
    half_s, phase = stalls["excess_s"].sum() / 2, _grown_phase(stalls, case.usual)
    if stalls["gc_s"].sum() > half_s:
        return "garbage collection", "Call gc.freeze() once the model and the data are built, or keep fewer objects."
    if stalls.loc[stalls["compiled"], "excess_s"].sum() > half_s:
        return "a recompile", "Pad to a few fixed shapes, or compile with dynamic=True. TORCH_LOGS=recompiles says why."
    if phase == "data" and stalls.loc[stalls["epoch_start"], "excess_s"].sum() > half_s:
        return "the loader's restart", case.words.lasting_workers()
    return f"the {phase} phase", f"Look at what {phase} does at those steps. `cof report` shows each one."


def stall(case: Case) -> Finding | None:
    stalls = case.stalls
    lost_s = stalls["excess_s"].sum()
    if lost_s < LOST_LEAST_S or lost_s < 0.05 * case.wall_s:
        return None
    worst = stalls.sort_values("excess_s").iloc[-1]
    cause, advice = _stall_cause(case, stalls)
    evidence = (
        f"{len(stalls)} of {case.summary['steps']} steps lost {duration(lost_s)} in {cause}. Step {worst['step']} took "
        f"{duration(worst['step_s'])}, against a usual {duration(worst['step_s'] - worst['excess_s'])}."
    )
    return Finding("stall", None, case.speedup(lost_s), evidence, advice)


def slowdown(case: Case) -> Finding | None:
    by_step = case.usual.groupby("step")[["step_s", "padded_tokens", "samples", *_TIMES]].mean()
    if len(by_step) < 40:
        return None
    # Per unit of work, so that a curriculum of longer and longer batches is no slowdown.
    counts = (by_step[count] for count in ("padded_tokens", "samples") if (by_step[count] > 0).mean() >= 0.5)
    work = next(counts, pd.Series(1.0, index=by_step.index))
    by_step, work = by_step[work > 0], work[work > 0]
    times_s = (by_step["step_s"] / work * work.mean()).to_numpy()
    fifths_s = [float(np.median(fifth)) for fifth in np.array_split(times_s, 5)]
    plain_s = [float(np.median(fifth)) for fifth in np.array_split(by_step["step_s"].to_numpy(), 5)]
    first_s, last_s = fifths_s[0], fifths_s[-1]
    lost_s = (float(np.mean(fifths_s)) - first_s) * case.summary["steps"]
    steadily = (np.diff(fifths_s) > 0.05 * (last_s - first_s)).all() and plain_s[-1] >= 1.3 * plain_s[0]
    if not (steadily and last_s >= 1.3 * first_s and last_s - first_s >= 0.002 and lost_s >= LOST_LEAST_S):
        return None
    fifth = len(by_step) // 5
    phase = _grown_phase(by_step.tail(fifth), by_step.head(fifth))
    evidence = f"A step grew from {duration(first_s)} to {duration(last_s)} over the run, most in {phase}."
    advice = f"Look for something that {phase} walks through and that grows, such as a list or a graph that is kept."
    return Finding("slowdown", None, case.speedup(lost_s), evidence, advice)


def padding(case: Case) -> Finding | None:
    counted = case.usual[["tokens", "padded_tokens"]].dropna()
    tokens, padded = counted["tokens"].sum(), counted["padded_tokens"].sum()
    share = 1 - tokens / padded if padded > 0 and len(counted) >= len(case.usual) / 2 else 0.0
    lost_s = share * case.over_the_run_s(FORWARD, BACKWARD, FORWARD_BACKWARD)
    if not (share >= 0.3 and lost_s >= LOST_LEAST_S):
        return None
    advice = case.words.pick(
        "Pad each batch only to its longest sequence, batch sequences of like length, or pack them.",
        "Pad in the collator, not to max_length, and group batches by length, or pack with DataCollatorWithFlattening.",
    )
    evidence = f"{share:.0%} of the tokens are padding: {padded - tokens:,.0f} of {padded:,.0f}."
    return Finding("padding", None, case.speedup(lost_s), evidence, advice)
