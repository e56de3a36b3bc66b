"""A GPU that could do more: it is not kept fed, or it is held back."""

import pandas as pd

from cofcallbacks.analysis.findings.case import LOST_LEAST_S, Case, Finding
from cofcallbacks.analysis.wording import duration
from cofcallbacks.schema import BACKWARD, FORWARD, FORWARD_BACKWARD, OPTIMIZER

_HEAT, _HARDWARE, _LOWERED = "heat", "a hardware slowdown", "a lowered power limit"


def launch_bound(case: Case) -> Finding | None:
    if not case.rows.on_device or case.usual.empty:
        return None
    queues = []
    # One .item() late in forward empties the queue however busy the GPU is, so backward has to agree.
    for phase in (FORWARD, BACKWARD):
        lag_s, phase_s = case.usual[f"lag_{phase}_s"].median(), case.usual[f"{phase}_s"].median()
        if not (lag_s < 0.0005 and lag_s < 0.05 * phase_s):
            return None
        queues.append(f"{duration(lag_s)} after a {phase} pass of {duration(phase_s)}")
    if case.over_the_run_s(FORWARD, BACKWARD) < max(LOST_LEAST_S, 0.3 * case.wall_s):
        return None
    evidence = (
        f"The GPU has almost no work queued: {', and '.join(queues)}. "
        "It runs kernels as fast as the host launches them, or the host stops to wait for it in both passes."
    )
    batch = case.words.setting("batch_size", "per_device_train_batch_size")
    compiling = case.words.pick('torch.compile(mode="reduce-overhead")', "`torch_compile`")
    advice = f"Raise {batch}, use {compiling}, and remove .item() and other waits from the passes."
    # Events cannot see the gaps between kernels, so how much there is to gain is unknown.
    return Finding("launch_bound", None, None, evidence, advice)


def _causes(windows: pd.DataFrame) -> "pd.Series[str]":
    """Why each window's clock was held, or nothing. A busy GPU runs into its stock power limit by design."""
    reasons = windows["throttle"].fillna("").astype(str)
    was_lowered = windows["power_limit_w"].astype(float) < 0.99 * windows["default_power_limit_w"].astype(float)
    causes = pd.Series("", index=windows.index).mask(reasons.str.contains("power_cap") & was_lowered, _LOWERED)
    return causes.mask(reasons.str.contains("slowdown|power_brake"), _HARDWARE).mask(
        reasons.str.contains("thermal"), _HEAT
    )


def _throttle_advice(cause: str, windows: pd.DataFrame) -> str:
    if cause != _LOWERED:
        return "Check its cooling." if cause == _HEAT else "Check its power supply and its cooling."
    limit_w, default_w = (windows[column].median() for column in ("power_limit_w", "default_power_limit_w"))
    return f"Its power limit is {limit_w:.0f} W, against a default of {default_w:.0f} W. `nvidia-smi -pl` sets it."


def throttled(case: Case) -> Finding | None:
    windows = case.rows.table("energy")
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
    computing = case.over_the_run_s(FORWARD, BACKWARD, FORWARD_BACKWARD, OPTIMIZER) / case.wall_s
    cause = worst["cause"].mode()[0]
    evidence = (
        f"{worst['device'].iloc[0]} ran at {worst['sm_clock_mhz'].mean():.0f} of {worst['sm_clock_max_mhz'].max():.0f} "
        f"MHz for {duration(held_s)}, {case.share(held_s)}, because of {cause}."
    )
    advice = _throttle_advice(cause, worst)
    return Finding(
        "throttled", int(worst["rank"].iloc[0]), case.speedup(worst["lost_s"].sum() * computing), evidence, advice
    )
