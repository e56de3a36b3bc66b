"""Ranks that wait: for one of their number, or for the network."""

import pandas as pd

from cofcallbacks.analysis.advice.on_time import Evidence, Remedy
from cofcallbacks.analysis.advice.voice import Quoted
from cofcallbacks.analysis.findings.case import LOST_LEAST_S, Case, Finding
from cofcallbacks.schema import BACKWARD, DATA, FORWARD, H2D, OPTIMIZER, OTHER, STEP_PHASES

# Ranks leave backward together. A delay comes before the wait that it causes, so the first phase in this order in
# which a rank stands out names the culprit. Backward itself holds the waiting, and so proves nothing.
_BEFORE_THE_PASSES = (OPTIMIZER, OTHER, DATA, H2D)
_REMEDIES = {DATA: Remedy.CHECK_RANKS_DATA, OTHER: Remedy.CHECK_RANKS_OWN_CODE}


def _outlier(times_s: "pd.Series[float]") -> tuple[int, float]:
    rank = int(times_s.index[int(times_s.argmax())])
    return rank, float(times_s[rank] - times_s.drop(rank).median())


def straggler(case: Case) -> Finding | None:
    if case.usual["rank"].nunique() < 2:
        return None
    # Where in a step the further phases lie is not recorded. Generation and its like come before the passes.
    further = [phase for phase in case.rows.step_phases if phase not in STEP_PHASES]
    phases = [*_BEFORE_THE_PASSES, *further, FORWARD]
    groups = case.usual.groupby("rank")[["step_s", *(f"{phase}_s" for phase in phases)]]
    # A phase that only some steps have counts for its share of them.
    by_rank = groups.median().fillna(0) * groups.count().div(groups.size(), axis=0)
    step_s = by_rank["step_s"].median()
    suspects = [(phase, *_outlier(by_rank[f"{phase}_s"])) for phase in phases]
    # The rank that arrives last has the shortest collectives.
    timed = case.rows.table("collectives").dropna(subset="duration_s")
    in_collectives_s = timed.groupby(["rank", "step"])["duration_s"].max().groupby("rank").median().astype(float)
    if len(in_collectives_s) == len(by_rank):
        suspects.append((BACKWARD, *_outlier(-in_collectives_s)))
    for phase, rank, delay_s in suspects:
        lost_s = delay_s * case.summary["steps"]
        if delay_s >= 0.005 and delay_s >= 0.15 * step_s and lost_s >= LOST_LEAST_S / 2:
            evidence = [Evidence.LATE_AT_COLLECTIVES if phase == BACKWARD else Evidence.LATE_IN_PHASE]
            remedy = _REMEDIES.get(phase, Remedy.CHECK_RANKS_PHASE if phase in further else Remedy.CHECK_RANKS_DEVICE)
            figures: Quoted = {"rank": rank, "phase": phase, "delay_s": delay_s, "share": min(1.0, delay_s / step_s)}
            symptoms = ("communication", *{DATA: ["input"], OTHER: [OTHER]}.get(phase, []))
            return Finding("straggler", evidence, [remedy], figures, lost_s, rank, explains=symptoms)
    return None


def communication(case: Case) -> Finding | None:
    gpu = case.summary["gpu"]
    if not gpu or gpu["overlap"] is None:
        return None
    share = gpu["comm_s"] * (1 - gpu["overlap"]) / gpu["span_s"]
    lost_s = share * case.over_the_run_s(*case.rows.step_phases)
    if share < 0.15 or lost_s < LOST_LEAST_S:
        return None
    figures = {"share": share, "overlap": gpu["overlap"]}
    return Finding("communication", [Evidence.COLLECTIVES_ALONE], [Remedy.MORE_PER_EXCHANGE], figures, lost_s)
