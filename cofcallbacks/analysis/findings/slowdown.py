"""Steps that get slower and stay so, little by little or at a jump."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cofcallbacks.analysis.advice.on_time import Evidence, Remedy
from cofcallbacks.analysis.findings.blame import blame, place_name
from cofcallbacks.analysis.findings.case import LOST_LEAST_S, Case, Change, Finding
from cofcallbacks.analysis.findings.hosts import waited_s
from cofcallbacks.analysis.findings.loading import lines_of_loading
from cofcallbacks.analysis.summary_types import Place
from cofcallbacks.schema import BACKWARD, DATA, FORWARD, FORWARD_BACKWARD, OPTIMIZER
from cofcallbacks.schema.code import MAIN, WORKER, AgeingFacts

_PIECES_MOST, _PIECE_STEPS_LEAST = 20, 5
# Neighbours on a machine cause jumps too, so a jump must be larger than a steady rise.
_RISE_LEAST, _JUMP_LEAST = 1.3, 1.5
_PASSES = (FORWARD, BACKWARD, FORWARD_BACKWARD)
_DENORMAL_SHARE_LEAST = 0.01
_MORE_WAITING = 0.05
# A line through noisy steps may miss their start by this much, and a fix must not beat the speed-up.
_BELOW_THE_START = 0.85


def _for_equal_work(case: Case) -> tuple[pd.DataFrame, float]:
    """By step, with `equal_s`, and how many steps those stand for. Longer and longer batches are no slowdown."""
    times = [f"{phase}_s" for phase in ("step", *case.rows.step_phases)]
    counts = ["padded_tokens", "elements", "samples"]
    by_step = case.usual.groupby("step")[["generated_tokens", *counts, "gc_s", *times]].mean()
    known = (by_step[count] for count in counts if (by_step[count] > 0).mean() >= 0.5)
    work, steps = next(known, pd.Series(1.0, index=by_step.index)), float(case.summary["steps"])
    if (generated := by_step["generated_tokens"] > 0).any():
        # A policy's answers grow as it learns. Only the steps that generate say how long they are.
        work, steps = by_step["generated_tokens"], steps * generated.mean()
    by_step, work = by_step[work > 0], work[work > 0]
    return by_step.assign(**{"equal s": by_step["step_s"] / work * work.mean()}), steps


def _medians_s(times_s: "pd.Series[Any]") -> NDArray[np.float64]:
    pieces = np.array_split(times_s.to_numpy(), min(_PIECES_MOST, len(times_s) // _PIECE_STEPS_LEAST))
    return np.array([np.median(piece) for piece in pieces])


def _is_steady_rise(times_s: "pd.Series[float]") -> bool:
    fifths_s = [float(np.median(fifth)) for fifth in np.array_split(times_s.to_numpy(), 5)]
    rise_s = fifths_s[-1] - fifths_s[0]
    return bool((np.diff(fifths_s) > 0.05 * rise_s).all() and fifths_s[-1] >= _RISE_LEAST * fifths_s[0])


def _jump(times_s: "pd.Series[float]", levels_s: NDArray[np.float64]) -> int | None:
    """The step from which on the steps stay slow."""
    first_s, last_s = levels_s[0], levels_s[-1]
    at = int(np.argmax(levels_s > (first_s + last_s) / 2))
    stays = at and (levels_s[at:] > first_s + (last_s - first_s) / 3).all()
    if not stays or np.median(levels_s[at:]) < _JUMP_LEAST * np.median(levels_s[:at]):
        return None
    return int(np.sign((first_s + last_s) / 2 - times_s).cumsum().idxmax()) + 1


def _is_the_scripts_doing(case: Case, by_step: pd.DataFrame, jumped_at: int | None) -> bool:
    """Whether the steps also grew without their wait for a CPU. In means, since that wait is known only as one."""
    fifth, steps = len(by_step) // 5, by_step.index
    parts = (steps[steps < jumped_at], steps[steps >= jumped_at]) if jumped_at else (steps[:fifth], steps[-fifth:])
    before, after = (case.usual[case.usual["step"].isin(part)] for part in parts)
    before_s, after_s = (waited_s(case, each).mean() for each in (before, after))
    has_more_company = after_s / after["step_s"].mean() > before_s / before["step_s"].mean() + _MORE_WAITING
    # A process that is put off also loses its caches.
    return not has_more_company or after["step_s"].mean() - after_s >= _JUMP_LEAST * (
        before["step_s"].mean() - before_s
    )


def slowdown(case: Case) -> Finding | None:
    if case.usual["step"].nunique() < 40:
        return None
    by_step, steps = _for_equal_work(case)
    if len(by_step) < 20:
        return None
    times_s, plain_s = by_step["equal s"], _medians_s(by_step["step_s"])
    levels_s = _medians_s(times_s)
    is_steady, jumped_at = _is_steady_rise(times_s), _jump(times_s, levels_s)
    first_s, last_s = levels_s[0], levels_s[-1]
    if not (is_steady or jumped_at) or plain_s[-1] < _RISE_LEAST * plain_s[0]:
        return None
    if (float(np.mean(levels_s)) - first_s) * steps < LOST_LEAST_S:
        return None
    # The growth began before the first piece, so a fix brings the steps below it.
    piece, middles = len(by_step) // len(levels_s), _medians_s(by_step.index.to_series())
    slope_s = max(0.0, levels_s[2] - first_s) / (middles[2] - middles[0]) * is_steady
    base_s = max(first_s / 10, first_s - slope_s * (middles[0] - case.rows.steps["step"].min()))
    base_s *= _BELOW_THE_START if is_steady else 1
    lost_s = min(float(times_s.mean()) * steps, case.over_the_run_s("step")) - base_s * steps

    early, late = by_step.head(piece), by_step.tail(piece)
    if not _is_the_scripts_doing(case, by_step, None if is_steady else jumped_at):
        return None
    phase, middle = case.grown_phase(late, early), np.median(middles) if is_steady else jumped_at or 0
    main, workers = (case.usual_stacks(phase, process) for process in (MAIN, WORKER))
    main, workers = main[main["last_step"] >= middle], workers[workers["last_step"] >= middle]
    lines = lines_of_loading(main, workers) if phase == DATA else blame(main)
    figures = {"first_s": first_s, "last_s": last_s, "phase": phase, **lines.figures}
    figures |= {} if is_steady else {"step": int(middle)}
    evidence = [Evidence.STEP_GREW if is_steady else Evidence.STEP_JUMPED, *lines.evidence]
    remedy = Remedy.LOOK_FOR_GROWTH if is_steady else Remedy.LOOK_FOR_A_CHANGE
    hook = case.code.hook_behind(phase, lost_s)
    explains = ["input"] if phase == DATA else [f"other.{phase}"]
    found = Finding("slowdown", evidence, [remedy], figures, lost_s, None, lines.where, explains=explains)
    if hook:
        found = found._replace(evidence=[*evidence, Evidence.IN_HOOK], figures=figures | {"owner": hook.owner})
    if late["gc_s"].fillna(0).mean() - early["gc_s"].fillna(0).mean() > (last_s - first_s) / 2:
        return found._replace(
            evidence=[evidence[0], Evidence.MOSTLY_GC], remedies=[Remedy.KEEP_FEWER_OBJECTS], where=()
        )
    return _with_known_cause(case, found._replace(owner=hook and hook.owner), phase)


def _with_known_cause(case: Case, found: Finding, phase: str) -> Finding:
    facts = next(iter(case.rows.facts(AgeingFacts).values()), AgeingFacts())
    explains = [*found.explains, f"hot_spot.{phase}"]
    if facts.piled and facts.last_hooks - facts.first_hooks >= case.summary["steps"] / 2 and phase in _PASSES:
        hook, where = facts.piled, list(found.where)
        figures = {**found.figures, "first_hooks": facts.first_hooks, "last_hooks": facts.last_hooks}
        figures["hook"] = hook.function
        if hook.file and hook.line:
            figures["hook"] = f"{hook.function} at {place_name(hook.file, hook.line)}"
            in_it = [place for place in where if (place["file"], place["function"]) == (hook.file, hook.function)]
            where = in_it or [Place(file=hook.file, line=hook.line, function=hook.function, share=None)]
        evidence = [found.evidence[0], Evidence.HOOKS_PILE_UP]
        return found._replace(
            evidence=evidence, remedies=[Remedy.REMOVE_HOOKS], figures=figures, where=where, explains=explains
        )
    is_arithmetic = phase in (*_PASSES, OPTIMIZER) and not found.owner
    if facts.denormal_share >= _DENORMAL_SHARE_LEAST and is_arithmetic:
        return found._replace(
            evidence=[found.evidence[0], Evidence.DENORMALS],
            remedies=[Remedy.FLUSH_DENORMALS],
            figures={**found.figures, "denormal_share": facts.denormal_share},
            change=Change("flush_denormal", True, False),
            explains=[*explains, f"setting.{OPTIMIZER}"],
        )
    return found
