"""How often a job should save, by Young's and Daly's rule."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from statistics import median

from cofcallbacks.analysis.job_types import Saving
from cofcallbacks.schema import CHECKPOINT, OTHER, VALIDATION
from cofcallbacks.store.leg import Leg

KEPT, REDONE, DOWN = "kept_steps", "redone_steps", "down"


def best_interval_s(checkpoint_s: float, between_failures_s: float) -> float:
    """The work between two saves, by Daly's higher-order estimate. Its first term is Young's."""
    if checkpoint_s >= 2 * between_failures_s:
        return between_failures_s
    ratio = checkpoint_s / (2 * between_failures_s)
    return math.sqrt(2 * checkpoint_s * between_failures_s) * (1 + math.sqrt(ratio) / 3 + ratio / 9) - checkpoint_s


def saving_of(legs: Sequence[Leg], time_s: Mapping[str, float], steps: int, failures: int, lost_s: float) -> Saving:
    """`steps`: kept and redone. `lost_s`: the time of those that failures took with them."""
    costs_s = [save.duration_s for leg in legs for save in leg.saves.values()]
    gaps = [later - earlier for leg in legs for earlier, later in pairwise([0, *sorted(leg.saves)])]
    work_s = sum(time_s[part] for part in (KEPT, REDONE, VALIDATION, OTHER))
    saving: Saving = {
        "failures": failures,
        "between_failures_s": (work_s + time_s[CHECKPOINT]) / failures if failures else None,
        "checkpoints": len(costs_s),
        "checkpoint_s": median(costs_s) if costs_s else None,
        "every_steps": round(median(gaps)) if gaps else None,
        "best_every_steps": None,
        "best_every_s": None,
        "gain_s": None,
    }
    cost_s, between_s = saving["checkpoint_s"], saving["between_failures_s"]
    if cost_s and between_s and work_s and steps:
        best_steps = max(1, int(float(f"{best_interval_s(cost_s, between_s) * steps / work_s:.2g}") + 0.5))
        every_s = best_steps * work_s / steps
        # A failure takes half an interval with it, on average.
        expected_s = (work_s - lost_s) / every_s * cost_s + failures * every_s / 2
        gain_s = max(0.0, lost_s + time_s[CHECKPOINT] - expected_s)
        saving |= {"best_every_steps": best_steps, "best_every_s": every_s, "gain_s": gain_s}
    return saving
