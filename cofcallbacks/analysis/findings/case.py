"""What every rule looks at, and what it returns."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from cofcallbacks.analysis.advice.sentences import Sentence
from cofcallbacks.analysis.advice.voice import Quoted
from cofcallbacks.analysis.findings.blame import Code
from cofcallbacks.analysis.inside import LAUNCH, WARM_UP
from cofcallbacks.analysis.rows import Rows
from cofcallbacks.analysis.steps import generates
from cofcallbacks.analysis.summary_types import Place, Summary
from cofcallbacks.analysis.typical import STALL_LEAST_S, Typical
from cofcallbacks.schema import OTHER, STARTUP
from cofcallbacks.schema.code import MAIN
from cofcallbacks.schema.status import Setting

# Nobody should change their code for less. This floor is what keeps a tiny run free of findings.
LOST_LEAST_S = 0.5

_STALL_FACTOR = 3
_FEW = 0.1
_PLATEAU_STEPS_LEAST = 10


Figures = dict[str, float | str | None]


class Change(NamedTuple):
    # By our name for it. Where `now` is None, it is the recorded value.
    setting: str
    proposed: Setting
    now: Setting = None


class Finding(NamedTuple):
    """What a rule found, before any of it is put into words."""

    kind: str
    evidence: Sequence[Sentence]
    remedies: Sequence[Sentence]
    figures: Quoted
    # The most time that a fix can save. None where the record cannot bound it, or time is not what is lost.
    lost_s: float | None = None
    rank: int | None = None
    where: Sequence[Place] = ()
    owner: str | None = None
    change: Change | None = None
    # Without `lost_s`: the speed-up beside which it stands in the list. Infinite for what ends the run.
    as_bad_as: float = 1.0
    # The kinds of finding that are its symptoms, and so fold into it. `kind.phase` is only one about that phase.
    explains: Collection[str] = ()


class Case:
    def __init__(self, rows: Rows, summary: Summary, setting: Callable[[str], Setting]) -> None:
        self.rows = rows
        self.summary = summary
        self.setting = setting
        self.code = Code(rows)
        # By phase, of the usual steps and of all. Many rules ask, and a run may have millions.
        self._means_s: dict[str, list[float]] = {}
        self.generates = bool(generates(rows.sums).any())
        self.wall_s = summary["wall_s"] or 0.0
        # On an accelerator that we have no clock for, the host's phases say little about where the time goes.
        self.phases_are_true = rows.on_device or rows.manifest.device_kind == "cpu"

    @cached_property
    def warm_up_s(self) -> float:
        """What the first steps took beyond as many usual ones, and any run would."""
        return max(0.0, sum(self.summary["inside_s"].get(WARM_UP, {}).values()) - self.recompiling_early_s)

    @cached_property
    def recompiling_early_s(self) -> float:
        return float(self.excess_s(self.stalls[self.stalls["warm_up"]]).sum())

    @cached_property
    def running_s(self) -> float:
        """The wall time without start-up and warm-up. A long run is nothing else, so shares are judged against it."""
        return max(self.wall_s - (self.summary["time_s"][STARTUP] or 0.0) - self.warm_up_s, self.wall_s / 1000)

    @property
    def trained_s(self) -> float:
        """The wall time from the trainer's or the loop's start. Before it lie mostly imports, which few runs record."""
        return max(self.wall_s - self.summary["inside_s"].get(STARTUP, {}).get(LAUNCH, 0.0), self.running_s)

    def share(self, lost_s: float) -> float:
        """Ranks differ a little in their steps and their wall time, which must not add up to more than the run."""
        return min(1.0, lost_s / self.wall_s)

    @cached_property
    def steps(self) -> pd.DataFrame:
        return self._without_us(self.rows.steps)

    @cached_property
    def sums(self) -> pd.DataFrame:
        return self.steps if self.rows.sums is self.rows.steps else self._without_us(self.rows.sums)

    def _without_us(self, steps: pd.DataFrame) -> pd.DataFrame:
        """Without our own cost, which lies in `other`. A device's clock may have seen less of it than the host's."""
        steps = steps.copy(deep=False)
        # What one rank could not see counts as `other` on all, or that rank would seem to differ from the rest.
        for column in (f"{phase}_s" for phase in self.rows.step_phases if phase in self.rows.unseen and phase != OTHER):
            steps["other_s"], steps[column] = steps["other_s"].add(steps[column], fill_value=0), np.nan
        ours_s = np.minimum(steps["own_s"].fillna(0), steps["other_s"].fillna(0))
        steps["other_s"], steps["step_s"] = steps["other_s"] - ours_s, steps["step_s"] - ours_s
        return steps

    def outside_steps(self, phase: str, column: str) -> float:
        return float(self.rows.outside_steps[column].get(phase, 0.0))

    def _waited_for_us(self, slow: pd.DataFrame) -> "pd.Series[bool]":
        """Our cost on one rank holds up the others, in that step or in the next."""
        if self.rows.segment.ranks < 2 or slow.empty:
            return pd.Series(False, index=slow.index)
        both = (self.rows.of_steps.own_costs, self.rows.phase_spans)
        costs = pd.concat([rows[["step", "own_s"]].astype(float) for rows in both])
        own_s = costs.groupby("step")["own_s"].max()
        waits_s = slow["step"].map(own_s).fillna(0) + (slow["step"] - 1).map(own_s).fillna(0)
        return waits_s > self.excess_s(slow) / 2

    @cached_property
    def _settled(self) -> "pd.Series[bool]":
        return ~self.steps["warm_up"] & ~self.steps["profiled"]

    @cached_property
    def _typical_s(self) -> "pd.Series[float]":
        return Typical.of(self.steps).times_s(self.steps)

    def excess_s(self, steps: pd.DataFrame) -> "pd.Series[float]":
        """Not a column, since a phase of the user's may have any column's name."""
        return steps["step_s"] - self._typical_s.loc[steps.index]

    @cached_property
    def stalls(self) -> pd.DataFrame:
        """The slowest rank's row of each step that is far slower than the rest. It stands for `weight` such steps."""
        steps, typical_s = self.steps, self._typical_s
        # One recompile in the first steps is how dynamo learns which sizes vary.
        recompiled = self.rows.table("recompiles")["step"].unique()
        is_judged = self._settled | (steps["step"].isin(recompiled) & (len(recompiled) > 1))
        is_slow = steps["step_s"] > np.maximum(_STALL_FACTOR * typical_s, typical_s + STALL_LEAST_S)
        # Steps that stay slow to the end are a slowdown.
        last_quick = steps.loc[~is_slow | steps["compiled"], "step"].max()
        is_plateau = (steps["step"] > last_quick) & (steps["step"].max() - last_quick >= _PLATEAU_STEPS_LEAST)
        slow = steps[is_judged & is_slow & ~is_plateau]
        slow = slow[~self._waited_for_us(slow)]
        # The ranks that waited are as slow as the one that stalled, but they spent the time in backward.
        working_s = slow["step_s"] - slow["backward_s"].fillna(0)
        slow = slow.loc[working_s.groupby(slow["step"]).idxmax()]
        # Frequent slow steps are the run's nature, not stalls, unless we know their cause.
        explained = slow["epoch_start"] | slow["compiled"] | (slow["gc_s"] > self.excess_s(slow) / 2)
        are_few = slow["weight"][~explained].sum() <= max(2, _FEW * self.summary["steps"])
        return pd.DataFrame(slow if are_few else slow[explained])

    @cached_property
    def usual(self) -> pd.DataFrame:
        """The steady steps without the stalls."""
        steady = self.steps.iloc[: len(self.rows.steady)]
        return steady[~steady["step"].isin(self.stalls["step"])] if len(self.stalls) else steady

    def usual_stacks(self, phase: str, process: str = MAIN, rank: int | None = None) -> pd.DataFrame:
        """Without those of the first step alone, or of a stall, which are sampled far more than the rest."""
        stacks = self.code.in_phase(phase, process, rank)
        apart = [self.steps["step"].min(), *self.stalls["step"]]
        is_apart = (stacks["step"] == stacks["last_step"]) & stacks["step"].isin(apart)
        stacks = stacks[~is_apart] if phase in self.rows.step_phases else stacks
        return self._by_their_time(stacks) if (phase, process, rank) == (OTHER, MAIN, None) else stacks

    def _by_their_time(self, stacks: pd.DataFrame) -> pd.DataFrame:
        """Long work between two steps is sampled at another rate than the steps, and other ranks may wait for it."""
        spans = self.rows.phase_spans.assign(total_s=self.rows.outside_spans["total_s"])
        spans = spans[spans["name"] == OTHER]
        spans_s = spans.groupby([spans["waited_for"].fillna(spans["rank"]), "step"])["total_s"].sum()
        places = pd.MultiIndex.from_frame(stacks[["rank", "step"]].astype(float))
        own_s = pd.Series(spans_s.reindex(places).to_numpy(float), stacks.index)
        own_s = own_s.where((stacks["step"] == stacks["last_step"]) & (own_s >= LOST_LEAST_S))
        if own_s.isna().all():
            return stacks
        long = stacks[own_s.notna()].assign(own_s=own_s).groupby(["rank", "step"])
        rest_s = max(0.0, self.phase_s(OTHER) - long["own_s"].first().sum())
        factors = own_s / long["seconds"].transform("sum")
        factors = factors.fillna(rest_s / (stacks.loc[own_s.isna(), "seconds"].sum() or 1))
        return stacks.assign(seconds=stacks["seconds"] * factors, python_s=stacks["python_s"] * factors)

    def grown_phase(self, slow: pd.DataFrame, usual: pd.DataFrame) -> str:
        # A phase counts as 0 in the steps that lack it.
        growth_s = {
            phase: slow[f"{phase}_s"].fillna(0).mean() - np.nan_to_num(usual[f"{phase}_s"].fillna(0).median())
            for phase in self.rows.phases_in(slow)
        }
        return max(growth_s, key=lambda phase: growth_s[phase], default=OTHER)

    def phase_s(self, phase: str) -> float:
        """In usual steps and outside them, without our own cost."""
        in_steps_s = self.over_the_run_s(phase) if phase in self.rows.step_phases else 0.0
        return in_steps_s + self.outside_steps(phase, "total_s")

    def over_the_run_s(self, *phases: str) -> float:
        """What the phases cost in all, had every step been a usual one, and never more than they really did."""
        for phase in set(phases) - self._means_s.keys():
            usual_s = self.usual[f"{phase}_s"].sum() / max(1, len(self.usual))
            timed = self.sums["weight"][self.sums["step_s"].notna()].sum()
            self._means_s[phase] = [usual_s, self.sums[f"{phase}_s"].sum() / max(1, timed)]
        per_step_s = min(sum(self._means_s[phase][at] for phase in phases) for at in (0, 1))
        return float(min(per_step_s * self.summary["steps"], self.wall_s))


Rule = Callable[[Case], Finding | Iterable[Finding] | None]
