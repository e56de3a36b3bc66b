"""Ranks that wait: for one of their number, or for the network."""

import pandas as pd

from cofcallbacks.analysis.advice.on_time import Evidence, Remedy
from cofcallbacks.analysis.findings.blame import blame
from cofcallbacks.analysis.findings.case import LOST_LEAST_S, Case, Finding
from cofcallbacks.analysis.findings.code import is_chore
from cofcallbacks.analysis.findings.loading import lines_of_loading
from cofcallbacks.schema import BACKWARD, DATA, FORWARD, H2D, OPTIMIZER, OTHER, STEP_PHASES
from cofcallbacks.schema.code import MAIN, WORKER

# Ranks leave backward together. A delay comes before the wait that it causes, so the first phase in this order in
# which a rank stands out names the culprit. Backward itself holds the waiting, and so proves nothing.
_BEFORE_THE_PASSES = (OPTIMIZER, OTHER, DATA, H2D)
_REMEDIES = {DATA: Remedy.CHECK_RANKS_DATA, OTHER: Remedy.CHECK_RANKS_OWN_CODE}


def _outlier(times_s: "pd.Series[float]") -> tuple[int, float]:
    rank = int(times_s.index[int(times_s.argmax())])
    return rank, float(times_s[rank] - times_s.drop(rank).median())


def _in_collectives_s(case: Case) -> "pd.Series[float]":
    """By rank, the median of each step's longest collective."""
    if not case.rows.segment.files("collectives"):
        return pd.Series(dtype=float)
    longest = "SELECT rank, max(duration_s) AS time_s FROM given WHERE duration_s IS NOT NULL GROUP BY rank, step"
    medians = f"SELECT rank, median(time_s) AS time_s FROM ({longest}) GROUP BY rank ORDER BY rank"
    return case.rows.query(medians, "collectives").set_index("rank")["time_s"]


def _late(case: Case, found: Finding, phase: str) -> Finding:
    main, workers = (case.usual_stacks(phase, process, found.rank) for process in (MAIN, WORKER))
    lines = lines_of_loading(main, workers) if phase == DATA else blame(main[is_chore(main)], among=main)
    hook = case.code.hook_behind(phase, found.lost_s or 0.0)
    owner = hook.owner if hook and hook.rank == found.rank else None
    evidence = [Evidence.LATE_AT_COLLECTIVES if phase == BACKWARD else Evidence.LATE_IN_PHASE]
    remedy = _REMEDIES.get(phase, Remedy.CHECK_RANKS_DEVICE if phase in STEP_PHASES else Remedy.CHECK_RANKS_PHASE)
    return found._replace(
        evidence=[*evidence, *([Evidence.IN_HOOK] if owner else []), *lines.evidence],
        remedies=[remedy],
        figures={**found.figures, **lines.figures, **({"owner": owner} if owner else {})},
        where=lines.where,
        owner=owner,
        explains=("communication", f"input.{phase}", f"other.{phase}"),
    )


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
    in_collectives_s = _in_collectives_s(case)
    if len(in_collectives_s) == len(by_rank):
        suspects.append((BACKWARD, *_outlier(-in_collectives_s)))
    for phase, rank, delay_s in suspects:
        lost_s = delay_s * case.summary["steps"]
        # A few milliseconds differ between healthy ranks, so they must add up to more.
        if delay_s >= 0.15 * step_s and lost_s >= (LOST_LEAST_S / 2 if delay_s >= 0.005 else 4 * LOST_LEAST_S):
            figures = {"rank": rank, "phase": phase, "delay_s": delay_s, "share": min(1.0, delay_s / step_s)}
            return _late(case, Finding("straggler", [], [], figures, lost_s, rank), phase)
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
