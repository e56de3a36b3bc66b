"""Judges runs against the first, by throughput, so that batch size and accumulation compare fairly.

The time outside steps is judged for the same amount of work, so that runs of different lengths do too.
"""

from collections.abc import Sequence
from typing import TypedDict, cast

import numpy as np

from cofcallbacks.analysis.advice.voice import Voice
from cofcallbacks.analysis.noise import Estimate, noise_between
from cofcallbacks.analysis.outside_time import PhaseTime, for_same_work_s
from cofcallbacks.analysis.phases import in_order
from cofcallbacks.analysis.run import Run
from cofcallbacks.analysis.summary_types import LaterFailure, Spread, Summary, figure
from cofcallbacks.analysis.wording import flat
from cofcallbacks.errors import InputError
from cofcallbacks.schema import STEP_PHASES
from cofcallbacks.schema.status import Setting

# Neighbouring steps are alike, so the noise is taken from blocks of them.
_BLOCKS = 10
# Two runs of the same code differ by more than the blocks within either do.
_NOISE_LEAST = 0.02
# Validation and saving come too rarely to show their own noise.
_OUTSIDE_NOISE_S = 0.5


class _StepsVerdict(TypedDict, total=False):
    throughput_ratio: float
    slowdown_pct: float
    noise_pct: float | None
    exceeds_noise: bool | None
    phase: str | None
    phase_share: float | None


class _WholeVerdict(TypedDict, total=False):
    overall_ratio: float | None
    overall_slowdown_pct: float | None
    outside_extra_s: float | None
    outside_phase: str | None


class ComparedRun(_StepsVerdict, _WholeVerdict):
    """The first run has no verdicts."""

    path: str
    segment: int
    segments: int
    status: str
    complete: bool
    later_failure: LaterFailure | None
    steps: int
    wall_s: float | None
    samples_per_s: float | None
    tokens_per_s: float | None
    step_s: Spread | None
    phase_s: dict[str, Spread]
    peak_memory_bytes: int | None
    j_per_sample: float | None
    outside_steps_s: dict[str, float] | None
    flaw: str | None


class Comparison(TypedDict):
    judged_by: str
    runs: list[ComparedRun]
    differences: dict[str, list[object]]


def _step_s(run: Run) -> float:
    if run.summary["step_s"] is None:
        raise InputError(f"{run.path} cannot be compared: {run.summary['unmeasured']['step_s']}.")
    return run.summary["step_s"]["mean"]


def _rate_per_s(run: Run, unit: str) -> float:
    return 1 / _step_s(run) if unit == "steps" else figure(run.summary, f"{unit}_per_s") or 0.0


def _size_of_a_step(run: Run) -> tuple[Setting, ...]:
    """What is recorded of how much work it does."""
    voice = Voice(run.summary["framework"], run.summary["settings"])
    return run.summary["ranks"], voice.setting("batch_size"), voice.setting("accumulation")


def _unit(runs: Sequence[Run]) -> str:
    for unit in ("tokens", "samples"):
        if all(_rate_per_s(run, unit) for run in runs):
            return unit
    counted_nothing = not any(run.summary["samples_per_s"] or run.summary["tokens_per_s"] for run in runs)
    if counted_nothing and all(run.summary["complete"] for run in runs) and len(set(map(_size_of_a_step, runs))) == 1:
        return "steps"
    lacking = next(run for run in runs if not run.summary["samples_per_s"])
    reason = lacking.summary["unmeasured"].get("samples_per_s", "it counted no sample")
    raise InputError(f"{lacking.path} has no throughput to compare: {reason}.")


def _spread(run: Run, unit: str) -> Estimate:
    """Of the throughput, relative to its own mean."""
    counted = run.rows.steady.assign(steps=1)[["step", "step_s", unit]].dropna()
    by_step = counted.groupby("step").agg(count=(unit, "mean"), step_s=("step_s", "mean")).to_numpy()
    blocks = np.array_split(by_step, min(_BLOCKS, len(by_step)))
    rates = np.array([block[:, 0].sum() / max(block[:, 1].sum(), 1e-12) for block in blocks])
    return Estimate.of((rates / rates.mean()).tolist())


def _per_step(run: Run, unit: str) -> float:
    return _rate_per_s(run, unit) * _step_s(run)


def _phase_costs_s(run: Run, unit: str) -> dict[str, float]:
    """Each phase's seconds for one token, sample or step."""
    return {phase: spread["mean"] / _per_step(run, unit) for phase, spread in run.summary["phase_s"].items()}


def _outside_steps_s(run: Run) -> dict[str, float] | None:
    if not run.summary["complete"]:
        return None
    totals_s = run.rows.outside_steps["total_s"]
    return {phase: float(totals_s[phase]) for phase in in_order(totals_s.index)}


def _steps_for_work_of(first: Run, run: Run, unit: str) -> float:
    """Batches that differ by no more than chance are the same, so that equal runs have equally many validations."""
    ratio = _per_step(first, unit) / _per_step(run, unit)
    return float(first.summary["steps"] * (1 if abs(ratio - 1) < _NOISE_LEAST else ratio))


def _judge_whole(first: Run, run: Run, unit: str) -> _WholeVerdict:
    """Steps and the time outside them together, had `run` done the work of `first`."""
    before_s, after_s = _outside_steps_s(first), _outside_steps_s(run)
    if before_s is None or after_s is None:
        return {"overall_ratio": None, "overall_slowdown_pct": None, "outside_extra_s": None, "outside_phase": None}
    work = _per_step(first, unit) * first.summary["steps"]
    steps = _steps_for_work_of(first, run, unit)
    extras_s = {
        phase: for_same_work_s(PhaseTime.of(first.rows, phase), PhaseTime.of(run.rows, phase), steps)
        - before_s.get(phase, 0.0)
        for phase in before_s | after_s
    }
    first_s, run_s = (work / _rate_per_s(each, unit) + sum(before_s.values()) for each in (first, run))
    extra_s = sum(extras_s.values())
    differs = abs(extra_s) > max(_OUTSIDE_NOISE_S, _NOISE_LEAST * first_s)
    ratio = first_s / (run_s + extra_s * differs)
    return {
        "overall_ratio": ratio,
        "overall_slowdown_pct": 100 * (1 - ratio),
        "outside_extra_s": extra_s,
        "outside_phase": max(extras_s, key=lambda phase: extras_s[phase] * extra_s) if differs else None,
    }


def _judge(first: Run, run: Run, unit: str) -> _StepsVerdict:
    ratio = _rate_per_s(run, unit) / _rate_per_s(first, unit)
    noise = noise_between(_spread(first, unit), _spread(run, unit))
    noise = None if noise is None else max(noise, _NOISE_LEAST)
    before_s, after_s = _phase_costs_s(first, unit), _phase_costs_s(run, unit)
    changes_s = {
        name: after_s.get(name, 0.0) - before_s.get(name, 0.0) for name in in_order(STEP_PHASES, before_s, after_s)
    }
    phase = max(changes_s, key=lambda name: changes_s[name] * (1 if ratio < 1 else -1))
    total_s = sum(changes_s.values())
    # As a factor, so that twice as fast and twice as slow are equally far from the noise.
    exceeds = None if noise is None else max(ratio, 1 / ratio) - 1 > noise
    return {
        "throughput_ratio": ratio,
        "slowdown_pct": 100 * (1 - ratio),
        "noise_pct": None if noise is None else 100 * noise,
        "exceeds_noise": exceeds,
        "phase": phase if exceeds is not False and total_s else None,
        "phase_share": changes_s[phase] / total_s if exceeds is not False and total_s else None,
    }


def _flaw(run: Run) -> str | None:
    """Why its figures may not be those of the whole of what the user ran."""
    summary = run.summary
    if summary["status"] != "completed":
        return f"is {summary['status']}"
    if not summary["complete"]:
        return f"has an incomplete record ({summary['unmeasured']['rows']})"
    if run.is_named:
        return None
    if later := summary["later_failure"]:
        return f"went wrong later, in segment {later['segment']} ({later['error']})"
    unfinished = summary["later_unfinished"]
    return f"has a later segment, {unfinished}, without an ending" if unfinished else None


def _facts(summary: Summary) -> dict[str, object]:
    job = {"framework": summary["framework"], "ranks": summary["ranks"]}
    return {**summary["settings"], **job, **flat(summary["environment"])}


def _compared(run: Run) -> ComparedRun:
    kept = {key: value for key, value in run.summary.items() if key in ComparedRun.__required_keys__}
    own = {"outside_steps_s": _outside_steps_s(run), "flaw": _flaw(run)}
    return cast(ComparedRun, {"path": str(run.path), **kept, **own})


def compare(runs: Sequence[Run]) -> Comparison:
    for run in runs:
        _step_s(run)
        run.rows.forget_tables()
    first, unit = runs[0], _unit(runs)
    facts = [_facts(run.summary) for run in runs]
    values = {name: [each.get(name) for each in facts] for known in facts for name in known}
    judged: list[ComparedRun] = [
        {**_compared(run), **_judge(first, run, unit), **_judge_whole(first, run, unit)} for run in runs[1:]
    ]
    return {
        "judged_by": f"{unit}_per_s",
        "runs": [_compared(first), *judged],
        "differences": {name: each for name, each in values.items() if any(value != each[0] for value in each)},
    }
