"""A GPU that could do more: it is not kept fed, or it is held back."""

import pandas as pd

from cofcallbacks.analysis.advice.on_time import Evidence, Remedy
from cofcallbacks.analysis.findings.case import LOST_LEAST_S, Case, Finding
from cofcallbacks.schema import BACKWARD, FORWARD, FORWARD_BACKWARD, GENERATION, OPTIMIZER

_HEAT, _HARDWARE, _LOWERED = "heat", "hardware", "lowered"
_COMPUTING = (FORWARD, BACKWARD, FORWARD_BACKWARD, OPTIMIZER, GENERATION)
_THROTTLES = {
    _HEAT: (Evidence.HELD_BY_HEAT, Remedy.CHECK_COOLING),
    _HARDWARE: (Evidence.HELD_BY_HARDWARE, Remedy.CHECK_POWER_SUPPLY),
    _LOWERED: (Evidence.HELD_BY_LIMIT, Remedy.RAISE_POWER_LIMIT),
}


def launch_bound(case: Case) -> Finding | None:
    if not case.rows.on_device or case.usual.empty:
        return None
    figures: dict[str, float] = {}
    # One .item() late in forward empties the queue however busy the GPU is, so backward has to agree.
    for phase in (FORWARD, BACKWARD):
        lag_s, phase_s = case.usual[f"lag_{phase}_s"].median(), case.usual[f"{phase}_s"].median()
        if not (lag_s < 0.0005 and lag_s < 0.05 * phase_s):
            return None
        figures |= {f"lag_{phase}_s": lag_s, f"{phase}_s": phase_s}
    if case.over_the_run_s(FORWARD, BACKWARD) < max(LOST_LEAST_S, 0.3 * case.running_s):
        return None
    # Events cannot see the gaps between kernels, so how much there is to gain is unknown.
    return Finding("launch_bound", [Evidence.EMPTY_QUEUE], [Remedy.FEED_THE_GPU], figures, as_bad_as=1.3)


def _causes(windows: pd.DataFrame) -> "pd.Series[str]":
    """Why each window's clock was held, or nothing. A busy GPU runs into its stock power limit by design."""
    reasons = windows["throttle"].fillna("").astype(str)
    was_lowered = windows["power_limit_w"].astype(float) < 0.99 * windows["default_power_limit_w"].astype(float)
    causes = pd.Series("", index=windows.index).mask(reasons.str.contains("power_cap") & was_lowered, _LOWERED)
    return causes.mask(reasons.str.contains("slowdown|power_brake"), _HARDWARE).mask(
        reasons.str.contains("thermal"), _HEAT
    )


def throttled(case: Case) -> Finding | None:
    windows = case.rows.energy
    if windows.empty:
        return None
    speed = windows["sm_clock_mhz"] / windows["sm_clock_max_mhz"]
    causes = _causes(windows)
    held = windows.assign(lost_s=windows["duration_s"] * (1 - speed), cause=causes)[(causes != "") & (speed < 0.85)]
    if held.empty:
        return None
    worst = held[held["device"] == held.groupby("device")["lost_s"].sum().idxmax()]
    held_s = worst["duration_s"].sum()
    if held_s < 3 or held_s < 0.2 * case.wall_s:
        return None
    computing = case.over_the_run_s(*(phase for phase in _COMPUTING if phase in case.rows.step_phases)) / case.wall_s
    cause = worst["cause"].mode()[0]
    figures = {"device": worst["device"].iloc[0], "held_s": held_s, "share": case.share(held_s)}
    figures |= {"clock_mhz": worst["sm_clock_mhz"].mean(), "most_mhz": worst["sm_clock_max_mhz"].max()}
    if cause == _LOWERED:
        figures |= {"limit_w": worst["power_limit_w"].median(), "default_w": worst["default_power_limit_w"].median()}
    evidence, remedy = _THROTTLES[cause]
    lost_s = worst["lost_s"].sum() * computing
    return Finding("throttled", [evidence], [remedy], figures, lost_s, int(worst["rank"].iloc[0]))
