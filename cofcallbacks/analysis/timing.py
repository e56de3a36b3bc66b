"""The summary's times, counts and rates."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from msgspec.structs import asdict

from cofcallbacks.analysis.advice.sentences import Note
from cofcallbacks.analysis.advice.voice import Voice
from cofcallbacks.analysis.figures import Figures
from cofcallbacks.analysis.gaps import INCOMPLETE, Gaps
from cofcallbacks.analysis.outcome import status_of
from cofcallbacks.analysis.phases import in_order
from cofcallbacks.analysis.rows import Rows
from cofcallbacks.analysis.summary_types import Spread
from cofcallbacks.schema import BACKWARD, FORWARD, FORWARD_BACKWARD, H2D, OTHER, PHASES
from cofcallbacks.schema.facts import FlopsFacts
from cofcallbacks.schema.status import COUNTING, RECORDING, RankStatus

NO_STEPS = "no step was recorded"
ENDED_BEFORE_A_STEP = "the run ended before a step was written"
NO_STEP_YET = "the run is still going, or was killed, and no step has been written"
NO_STEADY_STEPS = "no step was left after the warm-up and the profiled steps"
# A step's times are each rounded to a tenth of this.
_ROUNDING_S = 1e-6
_UNCOUNTED = {"samples": Note.NO_SAMPLES, "tokens": Note.NO_TOKENS}


def why_no_steps(rows: Rows, gaps: Gaps) -> str | None:
    """None where there are some. Only a whole record of a run that completed shows that it made none."""
    if not rows.steps.empty:
        return None
    if gaps.steps or gaps.reasons:
        return INCOMPLETE
    status = status_of(rows.segment)
    if status == "completed" or rows.manifest.stage != "fit":
        return NO_STEPS
    return NO_STEP_YET if status == "unfinished" else ENDED_BEFORE_A_STEP


def _totals_s(steps: pd.DataFrame, spans: pd.DataFrame, phases: Sequence[str], clock: str) -> "pd.Series[float]":
    in_steps = pd.Series({phase: steps[f"{clock}{phase}_s"].sum(min_count=1) for phase in phases}, dtype=float)
    outside = spans.groupby("name")[f"{clock}duration_s"].sum(min_count=1).astype(float)
    return in_steps.add(outside, fill_value=0).dropna()


def _open_phases_s(rows: Rows, status: RankStatus, open_s: float) -> dict[str, float]:
    """Rows may be newer than their status, so the latest of its open time is what still lacks one."""
    if status.beat is None:
        return {OTHER if status.phase in rows.step_phases else status.phase: open_s}
    phases_s: dict[str, float] = {}
    for phase, time_s in reversed(status.beat.open_s.items()):
        if (part_s := min(time_s, open_s)) > 0:
            phases_s[phase], open_s = part_s, open_s - part_s
    return phases_s | ({OTHER: phases_s.get(OTHER, 0.0) + open_s} if open_s > 0 else {})


def phase_totals_s(rows: Rows) -> dict[str, float]:
    """Each phase's total, as the mean over the ranks that wrote rows."""
    steps, spans = rows.sums, rows.phase_spans
    totals = _totals_s(steps, spans, rows.step_phases, "")
    host_s = rows.covered_s
    if rows.on_device:
        # Stretches that got no events share out, by the host's clock, the time that the device's clock leaves over.
        untimed_steps, untimed_spans = steps[steps["step_s"].isna()], spans[spans["duration_s"].isna()]
        untimed = _totals_s(untimed_steps, untimed_spans, rows.step_phases, "host_")
        if untimed.sum() > 0:
            totals = totals.add(untimed * max(0.0, host_s.sum() - totals.sum()) / untimed.sum(), fill_value=0)
    totals_s = {str(phase): float(total) for phase, total in totals.items()}
    if any(status.status == "unfinished" for status in rows.segment.statuses.values()):
        # Rows may be newer than their status, and have a phase that it does not list yet.
        unlisted_s = steps["step_s"].sum() - sum(steps[f"{phase}_s"].sum() for phase in rows.step_phases)
        if unlisted_s > _ROUNDING_S * steps["weight"].sum():
            totals_s[OTHER] = totals_s.get(OTHER, 0.0) + float(unlisted_s)
    for rank, status in rows.segment.statuses.items():
        # A killed rank wrote no row for the step or the span that it was in.
        open_s = status.elapsed_s - host_s.get(rank, 0.0)
        if status.status == "unfinished" and open_s > 0:
            for phase, time_s in _open_phases_s(rows, status, open_s).items():
                totals_s[phase] = totals_s.get(phase, 0.0) + time_s
    ranks = len({*host_s.index, *rows.segment.statuses})
    return {phase: totals_s[phase] / ranks for phase in in_order(totals_s)}


def _spread_s(rows: Rows, column: str) -> Spread:
    """Over the steady steps. One that lacks the phase counts as 0."""
    p50, p95 = np.percentile(rows.steady[column].fillna(0), [50, 95])
    mean = rows.steady_sums[column].sum() / rows.steady_sums["weight"].sum()
    return {"mean": float(mean), "p50": float(p50), "p95": float(p95), "max": float(rows.of_steps.longest_s[column])}


def sharing_ranks(rows: Rows) -> float:
    """How many ranks work on the same batch."""
    return (rows.manifest.ranks or 1) / (rows.manifest.data_ranks or 1)


def total(rows: Rows, steps: pd.DataFrame, count: str) -> int | None:
    """Over all ranks, with a batch that several ranks share counted once."""
    return None if steps.empty or steps[count].isna().any() else round(steps[count].sum() / sharing_ranks(rows))


def rate_per_s(rows: Rows, count: str) -> float | None:
    """The sum of the ranks' own rates, which stays right where a rank lacks some rows or some counts."""
    by_rank = rows.counted(count).groupby("rank")[[count, "step_s"]].sum()
    if len(by_rank) < max(1, rows.segment.ranks) or (by_rank["step_s"] <= 0).any():
        return None
    return float((by_rank[count] / by_rank["step_s"]).sum() / sharing_ranks(rows))


def _add_wall_alone(rows: Rows, figures: Figures) -> None:
    """Where rows are missing, the statuses still know how long the run took, but not on what."""
    elapsed_s = [status.elapsed_s for status in rows.segment.statuses.values() if RECORDING not in status.unmeasured]
    figures.put("wall_s", float(np.mean(elapsed_s)) if elapsed_s else None, INCOMPLETE)
    phases = in_order(PHASES, rows.step_phases, rows.phase_spans["name"].dropna())
    figures.values["time_s"] = dict.fromkeys(phase for phase in phases if phase != FORWARD_BACKWARD)
    figures.unmeasured |= {f"time_s.{phase}": INCOMPLETE for phase in figures["time_s"]}


def _add_phases(rows: Rows, figures: Figures, voice: Voice, no_steps: str | None) -> None:
    totals_s = phase_totals_s(rows)
    launcher_s = rows.segment.launcher.duration_s if rows.segment.launcher else None
    if not totals_s and launcher_s is not None:
        totals_s = {OTHER: launcher_s}
    figures.put("wall_s", sum(totals_s.values()) if totals_s else None, "the run ended before it wrote anything")
    time_s: dict[str, float | None] = {phase: totals_s.get(phase, 0.0) for phase in in_order(PHASES, totals_s)}
    unknown: dict[str, str] = {}
    if FORWARD_BACKWARD not in totals_s:
        del time_s[FORWARD_BACKWARD]
    elif FORWARD not in totals_s:
        unknown |= dict.fromkeys((FORWARD, BACKWARD), "the code calls backward() itself; see forward_backward")
    if H2D not in totals_s:
        unknown[H2D] = voice.say([Note.NO_COPY])
    unknown |= {phase: reason for phase, reason in rows.unseen.items() if not totals_s.get(phase)}
    if no_steps and rows.manifest.stage == "fit":
        # Without a step's row, nothing shows why a phase has no time. That of a step cut short lies in `other`.
        lacking = (phase for phase in rows.step_phases if phase in time_s and phase not in (*totals_s, OTHER))
        unknown |= dict.fromkeys(unknown if no_steps == NO_STEPS else (*unknown, *lacking), no_steps)
    if not rows.segment.statuses:
        unknown = {phase: rows.absent("CofTimer") for phase in time_s if phase not in totals_s}
    figures.values["time_s"] = {
        phase: None if phase in unknown else time_s[phase] for phase in in_order(time_s, unknown)
    }
    figures.unmeasured |= {f"time_s.{phase}": reason for phase, reason in unknown.items()}


def _add_mfu(rows: Rows, figures: Figures, no_steady: str | None) -> None:
    flops, steady = next(iter(rows.facts(FlopsFacts).values()), None), rows.steady_sums
    figures.values["mfu_basis"] = asdict(flops) if flops else None
    if no_steady or not flops:
        figures.lack(no_steady or rows.unmeasured("mfu") or rows.absent("CofTimer"), "mfu")
        return
    counted = steady if flops.per == "steps" else rows.counted(flops.per)
    units = counted["weight" if flops.per == "steps" else flops.per].sum()
    mfu = float(np.float64(units) * flops.flops / flops.peak_flops / max(counted["step_s"].sum(), 1e-12))
    reason = f"the FLOPs are known per {flops.per}, and those were not counted"
    figures.put("mfu", mfu if len(counted) else None, reason)


def _why_uncounted(rows: Rows, count: str, voice: Voice) -> str:
    said = (status.why_uncounted.get(count) for status in rows.segment.statuses.values())
    reason = rows.unmeasured(COUNTING) or next(filter(None, said), voice.say([_UNCOUNTED[count]]))
    unknown = rows.sums[count].isna()
    if unknown.all() or not unknown.any():
        return reason
    steps = rows.of_steps.with_a_row
    return f"{steps[f'without {count}']:,} of {steps['any']:,} steps went uncounted: {reason}"


def _add_own_cost(rows: Rows, figures: Figures) -> None:
    """Of the rank where it is highest, since the others wait for that one."""
    statuses = rows.segment.statuses.values()
    own_cost_s = max((status.own_cost_s for status in statuses if status.own_cost_s is not None), default=None)
    figures.put("own_cost_s", own_cost_s, "format 1 did not record it" if statuses else rows.absent("CofTimer"))


def add_timing(rows: Rows, gaps: Gaps, figures: Figures, voice: Voice) -> None:
    steps, steady = rows.sums, rows.steady_sums
    figures.values["steps"] = gaps.steps
    no_steps = why_no_steps(rows, gaps)
    if gaps.in_time:
        _add_wall_alone(rows, figures)
    else:
        _add_phases(rows, figures, voice, no_steps)
    no_steady = no_steps or (NO_STEADY_STEPS if steady.empty else None)
    figures.put("step_s", None if no_steady else _spread_s(rows, "step_s"), no_steady or "")
    figures.values["phase_s"] = {phase: _spread_s(rows, f"{phase}_s") for phase in rows.phases_in(steady)}
    lacking = "some ranks wrote no steps" if 0 < steps["rank"].nunique() < rows.segment.ranks else None
    # Only the manifest says which ranks share a batch.
    if not rows.segment.manifest and not any(status.ranks == 1 for status in rows.segment.statuses.values()):
        lacking = INCOMPLETE
    partial = INCOMPLETE if "steps" in gaps.tables else None
    no_rate = no_steady or lacking
    if not no_rate and steady["rank"].nunique() < rows.segment.ranks:
        no_rate = partial or "some ranks wrote no step after the warm-up"
    for count in _UNCOUNTED:
        uncounted = _why_uncounted(rows, count, voice)
        counted = None if lacking or partial else total(rows, steps, count)
        figures.put(count, counted, no_steps or lacking or partial or uncounted)
        figures.put(f"{count}_per_s", None if no_rate else rate_per_s(rows, count), no_rate or uncounted)
    _add_mfu(rows, figures, no_steady)
    _add_own_cost(rows, figures)
    if rows.on_device and (untimed := int(steps.loc[steps["step_s"].isna(), "weight"].sum())):
        figures.unmeasured["device_times"] = f"{untimed} steps got no events, and have the host's times only"
    kind = rows.manifest.device_kind
    if kind != "cpu" and not rows.on_device:
        figures.unmeasured["device_times"] = f"{kind} has no clock here; phases are the host's time to enqueue work"
