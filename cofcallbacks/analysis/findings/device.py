"""A GPU that could do more: it is not kept fed, or it is held back."""

from cofcallbacks.analysis.findings.case import LOST_LEAST_S, Case, Finding
from cofcallbacks.analysis.wording import duration
from cofcallbacks.schema import BACKWARD, FORWARD, FORWARD_BACKWARD, OPTIMIZER


def launch_bound(case: Case) -> Finding | None:
    if not case.rows.on_device or case.usual.empty:
        return None
    lag_s, forward_s = case.usual["lag_forward_s"].median(), case.usual["forward_s"].median()
    computing_s = case.over_the_run_s(FORWARD, BACKWARD)
    if not (lag_s < min(0.0005, 0.05 * forward_s) and computing_s >= max(LOST_LEAST_S, 0.3 * case.wall_s)):
        return None
    evidence = (
        f"After a forward pass of {duration(forward_s)} the GPU has only {duration(lag_s)} of work queued, "
        "so it runs kernels as fast as the host launches them."
    )
    batch = case.words.setting("batch_size", "per_device_train_batch_size")
    compiling = case.words.pick('torch.compile(mode="reduce-overhead")', "`torch_compile`")
    advice = f"Raise {batch}, use {compiling}, and remove .item() and other waits from forward."
    # Events cannot see the gaps between kernels, so how much there is to gain is unknown.
    return Finding("launch_bound", None, None, evidence, advice)


def throttled(case: Case) -> Finding | None:
    windows = case.rows.table("energy")
    if windows.empty:
        return None
    # A busy GPU touches its power cap as a matter of course. It counts only where the clock really fell.
    speed = windows["sm_clock_mhz"] / windows["sm_clock_max_mhz"]
    is_held = windows["throttle"].fillna("").str.contains("power|thermal|slowdown") & (speed < 0.85)
    held = windows.assign(lost_s=windows["duration_s"] * (1 - speed))[is_held]
    if held.empty:
        return None
    worst = held[held["device"] == held.groupby("device")["lost_s"].sum().idxmax()]
    held_s = worst["duration_s"].sum()
    if held_s < 3 or held_s < 0.2 * case.wall_s:
        return None
    computing = case.over_the_run_s(FORWARD, BACKWARD, FORWARD_BACKWARD, OPTIMIZER) / case.wall_s
    reasons = worst["throttle"].mode()[0]
    evidence = (
        f"{worst['device'].iloc[0]} ran at {worst['sm_clock_mhz'].mean():.0f} of {worst['sm_clock_max_mhz'].max():.0f} "
        f"MHz for {duration(held_s)}, {min(1, held_s / case.wall_s):.0%} of the run, because of: {reasons}."
    )
    advice = "Check its cooling." if "thermal" in reasons else "Check its power limit: nvidia-smi -q -d POWER."
    return Finding(
        "throttled", int(worst["rank"].iloc[0]), case.speedup(worst["lost_s"].sum() * computing), evidence, advice
    )
