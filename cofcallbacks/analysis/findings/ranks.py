"""Ranks that wait: for one of their number, or for the network."""

import pandas as pd

from cofcallbacks.analysis.findings.case import LOST_LEAST_S, Case, Finding
from cofcallbacks.analysis.wording import duration
from cofcallbacks.schema import BACKWARD, DATA, FORWARD, H2D, OPTIMIZER, OTHER, STEP_PHASES

# Ranks leave backward together. A delay comes before the wait that it causes, so the first phase in this order in
# which a rank stands out names the culprit. Backward itself holds the waiting, and so proves nothing.
_AFTER_BACKWARD = (OPTIMIZER, OTHER, DATA, H2D, FORWARD)
_ADVICE = {
    DATA: "Check that rank's disk, its share of the CPUs, and whether its samples are larger.",
    OTHER: "Look for logging or a callback that runs on that rank alone.",
}
_DEVICE_ADVICE = "Check whether that rank gets longer batches, or its device is throttled or shared."


def _outlier(times_s: "pd.Series[float]") -> tuple[int, float]:
    rank = int(times_s.index[int(times_s.argmax())])
    return rank, float(times_s[rank] - times_s.drop(rank).median())


def straggler(case: Case) -> Finding | None:
    if case.usual["rank"].nunique() < 2:
        return None
    by_rank = case.usual.groupby("rank")[["step_s", *(f"{p}_s" for p in _AFTER_BACKWARD)]].median().fillna(0)
    step_s = by_rank["step_s"].median()
    suspects = [(phase, *_outlier(by_rank[f"{phase}_s"])) for phase in _AFTER_BACKWARD]
    # The rank that arrives last has the shortest collectives.
    timed = case.rows.table("collectives").dropna(subset="duration_s")
    in_collectives_s = timed.groupby(["rank", "step"])["duration_s"].max().groupby("rank").median().astype(float)
    if len(in_collectives_s) == len(by_rank):
        suspects.append((f"{BACKWARD} or a callback", *_outlier(-in_collectives_s)))
    for phase, rank, delay_s in suspects:
        lost_s = delay_s * case.summary["steps"]
        if delay_s >= 0.005 and delay_s >= 0.15 * step_s and lost_s >= LOST_LEAST_S / 2:
            evidence = (
                f"Rank {rank} spends {duration(delay_s)} more in {phase} than the others, "
                f"who wait for it: {min(1.0, delay_s / step_s):.0%} of a step."
            )
            return Finding("straggler", rank, case.speedup(lost_s), evidence, _ADVICE.get(phase, _DEVICE_ADVICE))
    return None


def communication(case: Case) -> Finding | None:
    gpu = case.summary["gpu"]
    if not gpu or not gpu["comm_s"]:
        return None
    share = gpu["comm_s"] * (1 - gpu["overlap"]) / gpu["span_s"]
    lost_s = share * case.over_the_run_s(*STEP_PHASES)
    if share < 0.15 or lost_s < LOST_LEAST_S:
        return None
    evidence = f"Collectives run alone for {share:.0%} of the profiled steps. {gpu['overlap']:.0%} of them is hidden."
    accumulation = case.words.setting("accumulate_grad_batches", "gradient_accumulation_steps")
    advice = f"Compute more for each exchange, with {accumulation} or a larger batch. NCCL_DEBUG=INFO shows the link."
    return Finding("communication", None, case.speedup(lost_s), evidence, advice)
