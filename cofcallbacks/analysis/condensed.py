"""Steps that are too many to hold, as exact sums, an even sample, and the few rows that stand out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cofcallbacks.analysis.steps import COUNTS, Layout, Numbers, Steps, generates
from cofcallbacks.analysis.typical import STALL_LEAST_S, Typical
from cofcallbacks.schema import GENERATION, LOSS_CHECK_STEPS

# Of a curve on the page.
POINTS_MOST = 600
# Multiples of the golden ratio spread evenly over every rhythm of steps, where each nth step would fall into one.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
# Well below what makes a stall, since the whole run's typical step is not known yet.
_SLOW_FACTOR = 2
# More than it takes to show that the steps stayed slow to the end.
_LAST_STEPS = 16
_COURSE_POINTS_MOST = 16 * POINTS_MOST
_OWN_COST_LEAST_S = 0.001
# Each time is rounded to a microsecond.
_ADJOINING_S = 1e-5


def _halvings(count: int, most: int) -> int:
    """How often `count` must be halved to be no more than `most`."""
    return ((max(1, count) - 1) // most).bit_length()


def _is_drawn(steps: pd.DataFrame, halvings: int, always: int | None) -> NDArray[np.bool_]:
    """Each halving keeps half of the steps that the one before it kept."""
    numbers = steps["step"].to_numpy()
    return np.asarray((numbers.astype(np.uint64) * _GOLDEN <= np.uint64(2**64 - 1 >> halvings)) | (numbers == always))


def _joined(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    return pd.concat([table for table in tables if len(table)] or tables[:1])


def _cells(keys: NDArray[np.int64]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """A number from 0 on for each row's key, and a row of each number."""
    cells, known = pd.factorize(keys)
    rows = np.empty(len(known), np.intp)
    rows[cells] = np.arange(len(cells))
    return cells, rows


def _sums(steps: pd.DataFrame, names: Sequence[str], cells: NDArray[np.intp]) -> Numbers:
    """NaN where a cell has no value at all. It takes a fifth of the time of a groupby, and this is most of the work."""
    starts = np.flatnonzero(np.diff(cells, prepend=-1))

    def summed(values: NDArray[Any]) -> NDArray[Any]:
        return np.bincount(cells[starts], np.add.reduceat(values, starts, dtype=float))

    sums = {"weight": summed(steps["weight"].to_numpy()).astype(int)}
    for name in names:
        is_null = np.isnan(values := steps[name].to_numpy())
        if is_null.all():
            sums[name] = np.full(len(sums["weight"]), np.nan)
        elif is_null.any():
            sums[name] = np.where(summed(~is_null), summed(np.where(is_null, 0, values)), np.nan)
        else:
            sums[name] = summed(values)
    return sums


def _summed(steps: pd.DataFrame, layout: Layout) -> pd.DataFrame:
    traits = [steps["steady"], generates(steps), *(steps[name].isna() for name in ("step_s", *COUNTS))]
    traits += [steps[f"{GENERATION}_s"] > 0] if GENERATION in layout.phases else []
    kinds = steps["rank"].to_numpy()
    for trait in traits:
        kinds = 2 * kinds + trait.to_numpy()
    cells, firsts = _cells(kinds)
    last_steps = steps["step"].groupby(cells).max().to_numpy()
    places = {name: steps[name].to_numpy()[firsts] for name in ("rank", "steady")} | {"step": last_steps}
    return pd.DataFrame(places | _sums(steps, layout.amounts, cells))


def _course(steps: pd.DataFrame, halvings: int, layout: Layout) -> pd.DataFrame:
    cells, _ = _cells(steps["step"].to_numpy() >> halvings)
    slowest = pd.Series(steps["step_s"].to_numpy()).groupby(cells).idxmax().to_numpy(int)
    places = {name: steps[name].to_numpy()[slowest] for name in ("step", "step_s", "warm_up", "profiled")}
    return pd.DataFrame(places | _sums(steps, layout.times[1:], cells))


def _stretches(steady: pd.DataFrame) -> pd.DataFrame:
    """A rank's rows come in long runs that are in order, which is enough to make the stretches few."""
    ranks, starts_s, times_s = (steady[name].to_numpy() for name in ("rank", "start_s", "host_step_s"))
    adjoins = (np.abs(np.diff(starts_s) - times_s[:-1]) <= _ADJOINING_S) & (np.diff(ranks) == 0) & (times_s[1:] >= 0)
    firsts = np.flatnonzero(np.append(True, ~adjoins)[: len(steady)])
    lengths_s = np.add.reduceat(times_s, firsts)
    return pd.DataFrame({"rank": ranks[firsts], "start_s": starts_s[firsts], "host_step_s": lengths_s})


def _slow(steps: pd.DataFrame, typical: Typical) -> pd.DataFrame:
    """Of each slow step, the row that is slowest and the one that waited least. `slowness` is that of the step."""
    slowness = steps["step_s"] / typical.times_s(steps)
    is_slow = (slowness > _SLOW_FACTOR) & (steps["step_s"] > STALL_LEAST_S)
    slow, slowness = steps[is_slow], slowness[is_slow]
    working_s = slow["step_s"] - slow["backward_s"].fillna(0)
    chosen = np.union1d(*(each.groupby(slow["step"]).idxmax().to_numpy(int) for each in (slowness, working_s)))
    slow = slow.assign(slowness=slowness.groupby(slow["step"]).transform("max"))
    return pd.DataFrame(slow[slow.index.isin(chosen)])


def _landmarks(steps: pd.DataFrame, layout: Layout) -> pd.DataFrame:
    """The warm-up and the step after it, a step that compiled, and where the loss last ceased to be finite."""
    numbers = steps["step"]
    is_checked = numbers % (LOSS_CHECK_STEPS if layout.on_device else 1) == 0
    last_finite = numbers[is_checked & ~steps["non_finite"]].max()
    lost = numbers[is_checked & ~(numbers <= last_finite)].min()
    single = numbers[numbers.isin([last_finite, lost])].drop_duplicates().index
    compiled = steps.index[steps["compiled"]][:1]
    is_early = numbers <= numbers[steps["warm_up"]].max() + 1
    return pd.DataFrame(steps[is_early | steps.index.isin(single.union(compiled))])


@dataclass(frozen=True)
class Condensed:
    """Of the steps so far. Each row's index is its own throughout."""

    # All but `kept`, which comes from the next four.
    steps: Steps
    sample: tuple[pd.DataFrame, ...]
    slow: pd.DataFrame
    landmarks: pd.DataFrame
    last: pd.DataFrame
    rows: int
    halvings: int
    # It is always sampled, so that there are percentiles wherever there is a mean.
    first_steady_step: int | None
    # The lowest so far.
    typical: Typical

    def finished(self) -> Steps:
        sample = _joined(self.sample)
        others = _joined([self.slow.drop(columns="slowness"), self.landmarks, self.last])
        others = others[~others.index.duplicated() & ~others.index.isin(sample.index)].assign(sampled=False)
        kept = _joined([sample[sample["steady"]], sample[~sample["steady"]], others]).reset_index(drop=True)
        kept["weight"] = np.where(kept["sampled"] & ~kept["step"].isin(self.slow["step"]), 2**self.halvings, 1)
        tables = {name: getattr(self.steps, name) for name in ("sums", "course", "phase_spans")}
        return self.steps._replace(kept=kept, **{name: table.reset_index(drop=True) for name, table in tables.items()})


def _added_up(before: Steps | None, block: Steps, layout: Layout, rows_most: int) -> Steps:
    steps = block.kept
    is_drawn = steps["step_s"].notna() & ~steps["warm_up"] & ~steps["profiled"]
    first_step = min(steps["step"].min(), before.kept["step"].min()) if before else steps["step"].min()
    halvings = _halvings(int(steps["step"].max() - first_step), _COURSE_POINTS_MOST)
    drawn = steps[["step", *layout.times, "warm_up", "profiled", "weight"]]
    new = block._replace(
        kept=steps.iloc[[int(steps["step"].argmin())]].copy(),
        sums=_summed(steps, layout),
        course=_course(drawn if is_drawn.all() else drawn[is_drawn], halvings, layout),
        stretches=_stretches(block.stretches),
        own_costs=steps.loc[steps["own_s"] >= _OWN_COST_LEAST_S, ["step", "own_s"]].groupby("step").max().reset_index(),
    )
    if before is None:
        return new
    return Steps(
        kept=before.kept,
        sums=_summed(_joined([before.sums, new.sums]), layout),
        course=_course(_joined([before.course, new.course]), halvings, layout),
        stretches=_joined([before.stretches, new.stretches]),
        own_costs=_joined([before.own_costs, new.own_costs]).nlargest(rows_most, "own_s"),
        epoch_starts=pd.concat([before.epoch_starts, new.epoch_starts], ignore_index=True),
        longest_s=before.longest_s.combine(new.longest_s, np.fmax),
        with_a_row=before.with_a_row + new.with_a_row,
        phase_spans=_joined([before.phase_spans, new.phase_spans]),
    )


def condense(before: Condensed | None, block: Steps, layout: Layout, rows_most: int) -> Condensed:
    """Adds a block of whole steps, which is in full, to those before it."""
    steps, rows = block.kept, before.rows if before else 0
    steps.index = pd.RangeIndex(rows, rows := rows + len(steps))
    # A loss is lost if it is on any rank, and not every rank's row is kept.
    steps["non_finite"] = steps["step"].isin(steps["step"][steps["non_finite"]])
    halvings, typical = _halvings(rows, rows_most), Typical.of(steps)
    always = before.first_steady_step if before else None
    if always is None and len(block.stretches):
        always = int(block.stretches["step"].min())
    sample = [steps[_is_drawn(steps, halvings, always)]]
    landmarks, last = _landmarks(steps, layout), steps[steps["step"] > steps["step"].max() - _LAST_STEPS]
    typical = Typical(*np.fmin(typical, before.typical)) if before else typical
    slow = _slow(steps, typical)
    if before:
        earlier = before.sample
        if halvings > before.halvings or len(earlier) > _LAST_STEPS:
            earlier = (_joined([each[_is_drawn(each, halvings, always)] for each in earlier]),)
        sample, slow = [*earlier, *sample], _joined([before.slow, slow])
        landmarks, last = _joined([before.landmarks, landmarks]), _joined([before.last, last])
    return Condensed(
        _added_up(before.steps if before else None, block, layout, rows_most),
        tuple(sample),
        slow.nlargest(rows_most // 2, "slowness") if len(slow) > rows_most // 2 else slow,
        landmarks,
        last[last["step"] > last["step"].max() - _LAST_STEPS],
        rows,
        halvings,
        always,
        typical,
    )
