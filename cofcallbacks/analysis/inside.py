"""The summary's `inside_s`: the parts of evaluations, of start-up, and of the warm-up."""

import numpy as np

from cofcallbacks.analysis.figures import Figures
from cofcallbacks.analysis.rows import Rows
from cofcallbacks.schema import DATA, LOADER, MODEL, PARTS, PREDICT, STARTUP, TEST, VALIDATION

LAUNCH, REST, WARM_UP = "launch", "rest", "warm_up"


def _warm_up_s(rows: Rows) -> dict[str, float]:
    """What the first steps took beyond as many steady ones."""
    early, steady = rows.steps[rows.steps["warm_up"]], rows.steady
    if early.empty or steady.empty:
        return {}

    def excess_s(column: str) -> float:
        usual_s = np.nan_to_num(steady[column].median()) if steady[column].notna().any() else 0.0
        return max(0.0, float((early[column].dropna() - usual_s).sum() / early["rank"].nunique()))

    all_s, own_s = excess_s("step_s"), float(early["own_s"].sum() / early["rank"].nunique())
    loader_s = min(all_s, excess_s(f"{DATA}_s"))
    rest_s = min(all_s - loader_s, max(own_s, excess_s("other_s")))
    parts_s = {LOADER: loader_s, MODEL: all_s - loader_s - rest_s, REST: rest_s}
    return {part: time_s for part, time_s in parts_s.items() if part != LOADER or DATA not in rows.unseen}


def add_inside(rows: Rows, figures: Figures) -> None:
    inside_s: dict[str, dict[str, float]] = {}
    spans, ranks = rows.phase_spans, max(1, len(rows.covered_s))
    for phase in (STARTUP, VALIDATION, TEST, PREDICT):
        if not (total_s := figures["time_s"].get(phase)):
            continue
        parts_s = {part: float(spans.loc[spans["name"] == phase, f"{part}_s"].sum()) / ranks for part in PARTS}
        if phase == STARTUP:
            parts_s = {LAUNCH: sum(status.launch_s for status in rows.segment.statuses.values()) / ranks, **parts_s}
        if parts_s := {part: time_s for part, time_s in parts_s.items() if time_s > 0}:
            inside_s[phase] = parts_s | {REST: max(0.0, total_s - sum(parts_s.values()))}
    figures.values["inside_s"] = inside_s | ({WARM_UP: early_s} if (early_s := _warm_up_s(rows)) else {})
