"""The series that the page draws, thinned so that a long run stays light and keeps its spikes."""

import numpy as np
import pandas as pd

from cofcallbacks.analysis.condensed import POINTS_MOST
from cofcallbacks.analysis.rows import Rows


def _buckets(x: "pd.Series[int]") -> "pd.Series[int]":
    """Each value's bucket: itself where there are few, else the first value of one of POINTS_MOST equal stretches."""
    width = max(1, -(-(int(x.max()) - int(x.min()) + 1) // POINTS_MOST))
    return x - (x - x.min()) % width


def phases_over_steps(rows: Rows) -> pd.DataFrame:
    """By step: each phase's mean over the ranks, and the slowest single step's `step_s` with its number.

    The warm-up and the profiled steps are left out: their spikes are expected, and would flatten all else.
    """
    steps = rows.of_steps.course
    steps = steps[steps["step_s"].notna() & ~steps["warm_up"] & ~steps["profiled"]]
    if steps.empty:
        return pd.DataFrame()
    columns = [f"{phase}_s" for phase in rows.phases_in(steps)]
    groups = steps.groupby(_buckets(steps["step"]))
    slowest = steps.loc[groups["step_s"].idxmax()]
    means = groups[columns].sum().div(groups["weight"].sum(), axis=0)
    return means.assign(step_s=slowest["step_s"].to_numpy(), slowest_step=slowest["step"].to_numpy())


def phases_by_rank(rows: Rows) -> pd.DataFrame:
    columns = [f"{phase}_s" for phase in rows.phases_in(rows.steady_sums)]
    groups = rows.steady_sums.groupby("rank")
    return groups[columns].sum().div(groups["weight"].sum(), axis=0)


def memory_over_steps(rows: Rows) -> pd.DataFrame:
    """The worst rank. MA at rest shows the trend, and MM the spikes."""
    samples = rows.memory
    if samples.empty:
        return pd.DataFrame()
    levels = samples[["ma_bytes", "mm_bytes", "mr_bytes", "rss_bytes"]].copy()
    levels.loc[~samples["resting"], "ma_bytes"] = np.nan
    return levels.groupby(_buckets(samples["step"])).max()


def power_over_time(rows: Rows) -> dict[str, "pd.Series[float]"]:
    """By device, or as the highest of each kind where there are many: watts by seconds since the start."""
    windows = rows.energy
    if windows.empty:
        return {}
    second = (windows["start_s"] + windows["duration_s"] / 2 - windows["start_s"].min()).round().astype(int)
    name = windows["device"] if windows["device"].nunique() <= 8 else "highest " + windows["kind"]
    highest_w = windows["highest_w"].groupby([name, _buckets(second)]).max()
    return {str(device): watts.droplevel(0) for device, watts in highest_w.groupby(level=0)}
