"""A job that loses much to failures, or to saving more often than they call for."""

from cofcallbacks.analysis.advice.on_restarts import Evidence, Remedy
from cofcallbacks.analysis.findings.case import LOST_LEAST_S, Case, Change, Figures, Finding
from cofcallbacks.analysis.saving import REDONE
from cofcallbacks.schema import CHECKPOINT

KIND = "restarts"
_SHARE_LEAST = 0.1
# The best interval is a broad one, and a few failures give their rate only roughly.
_OFF_BY_LEAST = 2


def save_interval(case: Case) -> Finding | None:
    job = case.summary["job"]
    if not (job and (saving := job["saving"]) and saving["failures"] and job["time_s"] and job["wall_s"]):
        return None
    redone_s, now, best = job["time_s"][REDONE], saving["every_steps"], saving["best_every_steps"]
    gain_s = (saving["gain_s"] or 0.0) if now else redone_s
    if gain_s < max(LOST_LEAST_S, _SHARE_LEAST * job["wall_s"]):
        return None
    # A finding's gain is worked out from its own segment's time.
    lost_s = gain_s / job["wall_s"] * case.running_s
    evidence = [Evidence.FAILED_ONCE if saving["failures"] == 1 else Evidence.FAILED_OFTEN, Evidence.STEPS_REDONE]
    figures: Figures = {"failures": saving["failures"], "between_failures_s": saving["between_failures_s"]}
    figures |= {"redone_steps": job["redone_steps"], "redone_s": redone_s}
    if not (now and best):
        return Finding(KIND, [*evidence, Evidence.NO_SAVES], [Remedy.BEGIN_TO_SAVE], figures, lost_s)
    if max(now / best, best / now) < _OFF_BY_LEAST:
        return None
    figures |= {"every_steps": now, "checkpoint_s": saving["checkpoint_s"]}
    figures |= {"proposed": best, "best_every_s": saving["best_every_s"]}
    has_a_setting = case.summary["framework"] in ("lightning", "transformers")
    change = Change("save_steps", best, now) if has_a_setting else None
    evidence.append(Evidence.SAVES)
    return Finding(KIND, evidence, [Remedy.SAVE_EVERY], figures, lost_s, change=change, explains=[CHECKPOINT])
