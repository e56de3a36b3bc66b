"""A rank's wait for what another does alone between steps belongs to that phase, wherever its next collective lay."""

from collections.abc import Sequence

import pandas as pd

from cofcallbacks.schema import CHECKPOINT, OPTIMIZER, OTHER, PREDICT, TEST, VALIDATION

_TURNS = (VALIDATION, TEST, PREDICT, CHECKPOINT)
# Ranks that wait for nobody differ by less.
_WAIT_LEAST_S = 0.005
_PLACE = ["rank", "step"]


def _behind(spans: pd.DataFrame, ranks: Sequence[int], names: Sequence[str]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The ranks that were done before the last, after each step: by how long, and each phase's share of that."""
    if (turns := spans[spans["name"].isin(names)]).empty:
        return turns, turns
    users_s = turns["duration_s"].astype(float) - turns["own_s"].astype(float).fillna(0)
    turns_s = turns.assign(users_s=users_s).pivot_table("users_s", _PLACE, "name", "sum", fill_value=0.0)
    places = pd.MultiIndex.from_product([ranks, turns["step"].unique()], names=_PLACE)
    turns_s = turns_s.reindex(places, fill_value=0.0)
    early = places.to_frame(index=False).assign(turn_s=turns_s.sum(axis=1).to_numpy())
    last = early.loc[early.groupby("step")["turn_s"].transform("idxmax")]
    early["last_rank"], early["left_s"] = last["rank"].to_numpy(), last["turn_s"].to_numpy() - early["turn_s"]
    early = early[early["left_s"] >= _WAIT_LEAST_S]
    more_s = (_at(turns_s, early, "last_rank") - _at(turns_s, early, "rank")).clip(lower=0)
    return early, more_s.div(more_s.sum(axis=1), axis=0)


def _at(times_s: pd.DataFrame, early: pd.DataFrame, rank: str, later: int = 0) -> pd.DataFrame:
    """For each row of `early`, the times of the rank in that column, `later` steps on."""
    return times_s.reindex(pd.MultiIndex.from_arrays([early[rank], early["step"] + later])).set_axis(early.index)


def _waits_s(times_s: pd.DataFrame, early: pd.DataFrame, later: int = 0) -> pd.DataFrame:
    """What each early rank spent beyond the last one, and no more than is left to explain."""
    beyond_s = (_at(times_s, early, "rank", later) - _at(times_s, early, "last_rank", later)).clip(lower=0).fillna(0)
    total_s = beyond_s.sum(axis=1)
    return beyond_s.mul((early["left_s"] / total_s).clip(0, 1).where(total_s >= _WAIT_LEAST_S, 0.0), axis=0)


def _take_between_steps(spans: pd.DataFrame, early: pd.DataFrame) -> "pd.Series[float]":
    others = spans[spans["name"] == OTHER]
    totals_s = others.groupby(_PLACE)[["duration_s"]].sum()
    # The last rank need not have such a span.
    last = pd.MultiIndex.from_frame(early[["last_rank", "step"]], names=_PLACE)
    waits_s = _waits_s(totals_s.reindex(totals_s.index.union(last.unique()), fill_value=0.0), early)["duration_s"]
    shares = (waits_s / _at(totals_s, early, "rank")["duration_s"]).set_axis(pd.MultiIndex.from_frame(early[_PLACE]))
    kept = 1 - shares.reindex(pd.MultiIndex.from_frame(others[_PLACE])).fillna(0).to_numpy()
    spans.loc[others.index, "duration_s"] *= kept
    return waits_s


def _take_in_steps(steps: pd.DataFrame, early: pd.DataFrame, phases: Sequence[str], later: int) -> "pd.Series[float]":
    columns = [f"{phase}_s" for phase in phases]
    near = steps[steps["step"].isin(early["step"] + later) & steps["step_s"].notna()].drop_duplicates(_PLACE)
    waits_s = _waits_s(near.set_index(_PLACE)[columns].fillna(0), early, later)
    waits_s["step_s"] = waits_s.sum(axis=1)
    by_place_s = waits_s.set_axis(pd.MultiIndex.from_arrays([early["rank"], early["step"] + later]))
    taken_s = by_place_s.reindex(pd.MultiIndex.from_frame(near[_PLACE])).fillna(0).set_axis(near.index)
    steps.loc[near.index, taken_s.columns] -= taken_s
    return waits_s["step_s"]


def _as_spans(early: pd.DataFrame, waited_s: "pd.Series[float]", shares: pd.DataFrame) -> list[pd.DataFrame]:
    waits = early[_PLACE].assign(waited_for=early["last_rank"], start_s=0.0, host_duration_s=0.0)
    by_phase = (waits.assign(name=phase, duration_s=waited_s * shares[phase]) for phase in shares.columns)
    return [spans[spans["duration_s"] > 0] for spans in by_phase]


def can_wait(steps: pd.DataFrame, spans: pd.DataFrame) -> bool:
    return bool(spans["name"].isin([*_TURNS, OTHER]).any()) and steps["rank"].nunique() > 1


def move_waits(steps: pd.DataFrame, spans: pd.DataFrame, step_phases: Sequence[str]) -> pd.DataFrame:
    """Takes the waits out of `steps`, in place. Returns the spans, with one for each wait that names `waited_for`.

    The columns of the host's clock stay as they were written, since they say when things happened.
    """
    spans = spans.assign(waited_for=float("nan"))
    if not can_wait(steps, spans):
        return spans
    spans, ranks, moved = spans.astype({"duration_s": float}), steps["rank"].unique().tolist(), []
    early, shares = _behind(spans, ranks, _TURNS)
    if len(early):
        behind_s = early["left_s"].copy()
        # A barrier lies between the steps or in the last one's tail. Without one, the next step has the wait.
        early["left_s"] -= _take_between_steps(spans, early)
        early["left_s"] -= _take_in_steps(steps, early, [OTHER], later=0)
        early["left_s"] -= _take_in_steps(steps, early, step_phases, later=1)
        moved += _as_spans(early, behind_s - early["left_s"], shares)
    # The script's own work, such as an upload. Where two ranks differ in `other` alone, either may be the one to wait.
    early, shares = _behind(spans, ranks, [OTHER])
    if len(early):
        passes = [phase for phase in step_phases if phase not in (OPTIMIZER, OTHER)]
        moved += _as_spans(early, _take_in_steps(steps, early, passes, later=1), shares)
    return pd.concat([spans, *moved], ignore_index=True)
