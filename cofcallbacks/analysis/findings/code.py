"""Code beside the model that takes much of the time: a callback or a logger, a line, or the garbage collector."""

import math
from collections.abc import Iterator

import pandas as pd

from cofcallbacks.analysis.advice.on_time import Evidence, Remedy
from cofcallbacks.analysis.findings.blame import Blame, Costly, blame
from cofcallbacks.analysis.findings.case import LOST_LEAST_S, Case, Change, Figures, Finding
from cofcallbacks.analysis.summary_types import Place
from cofcallbacks.schema import BACKWARD, CHECKPOINT, DATA, FORWARD, GENERATION, H2D, OTHER, SPAN_PHASES, STARTUP
from cofcallbacks.schema.code import IMPORT, LIBRARY, LOGGER, LOOP, PROGRESS_BAR, TRAINER, WAIT
from cofcallbacks.schema.tables import LAG_PHASES

_HOOK_SHARE_LEAST, _LINE_SHARE_LEAST, _GC_SHARE_LEAST, _OTHER_SHARE_LEAST = 0.15, 0.2, 0.1, 0.3
# Of a line's time, so much with the GIL makes it Python's, and not an operator's.
_PYTHON_LEAST, _ALL_PYTHON = 0.35, 0.9
_SAMPLES_LEAST = 15
# A trainer's own bookkeeping in a step. It is most of a tiny model's time, and nobody can change it.
_BOOKKEEPING_S = 0.003
_LOGGING_INTERVALS_STEPS = (50, 100, 200, 500, 1000)


def is_chore(stacks: pd.DataFrame) -> "pd.Series[bool]":
    """Whether each stack's time is Python's or another library's, and so not that of the model's arithmetic."""
    work = stacks["work"].fillna("")
    functions = stacks[work.isin(["", LOOP])].groupby(["file", "function", work == LOOP])
    python = functions["python_s"].transform("sum") >= _PYTHON_LEAST * functions["seconds"].transform("sum")
    return (work == LIBRARY) | python.reindex(stacks.index, fill_value=False).astype(bool)


def remedy_for(lines: Blame) -> Remedy:
    return Remedy.NO_COLLECTING if lines.call == "gc.collect" else Remedy.CHEAPER_LINE


def _collects_each_step(case: Case) -> bool:
    return bool(case.usual["gc_s"].notna().mean() >= 0.8)


def hooks_remedy(case: Case, hook: Costly, lines: Blame) -> tuple[Remedy, Change | None]:
    if hook.kind == PROGRESS_BAR:
        is_a_switch_off = case.summary["framework"] == "transformers"
        return Remedy.QUIETER_BAR, Change("progress_bar", is_a_switch_off, not is_a_switch_off)
    if hook.kind != LOGGER:
        return Remedy.NO_COLLECTING if lines.call == "gc.collect" else Remedy.CHEAPER_HOOK, None
    now = case.setting("log_every_n_steps")
    if hook.phase != OTHER or not isinstance(now, int | float) or hook.calls < 3:
        return Remedy.CHEAPER_LOGGER, None
    now = now if now >= 1 else case.summary["steps"] / hook.calls  # transformers takes a share of the run too.
    wanted = now * hook.time_s / (0.02 * max(case.running_s - hook.time_s, case.running_s / 100))
    proposed = next((steps for steps in _LOGGING_INTERVALS_STEPS if steps >= wanted), _LOGGING_INTERVALS_STEPS[-1])
    return (Remedy.LOG_LESS, Change("log_every_n_steps", proposed)) if proposed > now else (Remedy.CHEAPER_LOGGER, None)


def _of_a_hook(case: Case, hook: Costly) -> Finding | None:
    phase_s = case.phase_s(hook.phase)
    # On a device, a hook that reads a tensor waits for all that was queued. The device's clock knows what was lost.
    if hook.phase in (STARTUP, CHECKPOINT) or (case.rows.on_device and hook.phase not in (OTHER, *SPAN_PHASES)):
        return None
    time_s = min(hook.time_s, phase_s) if case.rows.on_device else hook.time_s
    # Logging costs more than the logger's calls: the trainer gathers the values, and a thread writes them.
    weight = 2 if hook.kind == LOGGER and hook.calls >= case.summary["steps"] / 10 else 1
    if weight * time_s < max(LOST_LEAST_S, _HOOK_SHARE_LEAST * case.running_s):
        return None
    lines = blame(case.code.within(hook, case.code.in_phase(hook.phase)))
    figures: Figures = {
        "owner": hook.owner,
        "lost_s": time_s,
        "share": min(1.0, time_s / case.running_s),
        "phase": hook.phase,
    }
    figures |= {"calls": hook.calls, "call_s": time_s / max(1, hook.calls), **lines.figures}
    evidence, (remedy, change) = [Evidence.HOOK_TOOK, *lines.evidence], hooks_remedy(case, hook, lines)
    kind, figures["proposed"] = (
        "setting" if change else "hot_spot" if lines.where else OTHER,
        change and change.proposed,
    )
    is_collecting = case.over_the_run_s("gc") >= time_s / 2 and _collects_each_step(case)
    if remedy == Remedy.CHEAPER_HOOK and is_collecting and not lines.where:
        remedy, evidence = Remedy.NO_COLLECTING, [*evidence, Evidence.MOSTLY_GC]
    where = list(lines.where)
    if hook.file and hook.line and not where:
        where = [Place(file=hook.file, line=hook.line, function=hook.hook, share=None)]
    # The trainer's work for it goes too, such as gathering what a logger gets.
    is_most = weight * time_s >= phase_s / 2
    lost_s = max(time_s, phase_s) if is_most and hook.phase == OTHER else time_s
    explains = [hook.phase] if is_most and hook.phase in SPAN_PHASES else []
    return Finding(kind, evidence, [remedy], figures, lost_s, None, where, hook.owner, change, explains=explains)


def _exposed_s(case: Case, phase: str, share: float) -> float:
    """What so much of the host's time in a phase costs. A device may work off its queue meanwhile."""
    if not case.rows.on_device:
        return share * case.phase_s(phase)
    host_s, *lag_s = case.rows.step_medians([f"host_{phase}_s", *([f"lag_{phase}_s"] if phase in LAG_PHASES else [])])
    return min(case.phase_s(phase), max(0.0, share * host_s - sum(lag_s)) * case.summary["steps"])


def _hot_spots(case: Case, phase: str) -> Iterator[Finding]:
    least_s = max(LOST_LEAST_S, _LINE_SHARE_LEAST * case.running_s)
    # Each operator of a loop has its part of backward, which shows no line.
    backward_s = case.phase_s(BACKWARD) if phase == FORWARD else 0.0
    if case.code.stacks.empty or case.phase_s(phase) + backward_s < least_s:
        return
    stacks = case.usual_stacks(phase)
    own = stacks[stacks["file"].notna() & ~stacks["work"].isin([TRAINER, IMPORT, WAIT])]
    # Outside the passes, an operator is no part of the model either.
    chores = own if phase == OTHER and FORWARD not in case.rows.unseen else own[is_chore(own)]
    for _, hot in chores.groupby(["file", "function"]):
        share, samples = hot["seconds"].sum() / stacks["seconds"].sum(), stacks["samples"].sum()
        time_s, lines, looped = _exposed_s(case, phase, share), blame(hot), hot[hot["work"] == LOOP]
        is_a_loop = looped["seconds"].sum() > hot["seconds"].sum() / 2
        # A loop that never lets go of the GIL runs no operator.
        has_operators = is_a_loop and looped["python_s"].sum() < _ALL_PYTHON * looped["seconds"].sum()
        behind_s = share * backward_s if has_operators and time_s else 0.0
        if time_s + behind_s < least_s or hot["samples"].sum() < _SAMPLES_LEAST or not lines.where:
            continue
        most = min(1.0, share + 2 * math.sqrt(share * max(0.0, 1 - share) / samples))
        lost_s = _exposed_s(case, phase, most) + (backward_s if behind_s else 0.0)
        figures = {"lost_s": time_s, "share": min(1.0, time_s / case.running_s), "phase": phase, **lines.figures}
        evidence = [Evidence.HOT_SPOT, *lines.evidence]
        if behind_s >= time_s:
            evidence, figures["backward_s"] = [*evidence, Evidence.BACKWARD_TOO], backward_s
        remedy = Remedy.VECTORISE if is_a_loop else remedy_for(lines)
        yield Finding("hot_spot", evidence, [remedy], figures, lost_s, where=lines.where)


def freezing(case: Case) -> tuple[Remedy, Change | None]:
    if case.setting("gc_freeze"):
        return Remedy.FEWER_NEW_OBJECTS, None
    return Remedy.FREEZE_GC, Change("gc_freeze", True, False)


def _collections(case: Case) -> Finding | None:
    lost_s = case.over_the_run_s("gc")
    if lost_s < max(LOST_LEAST_S, _GC_SHARE_LEAST * case.running_s):
        return None
    figures = {"lost_s": lost_s, "share": min(1.0, lost_s / case.running_s)}
    if _collects_each_step(case):
        return Finding("setting", [Evidence.GC_TOOK], [Remedy.NO_COLLECTING], figures, lost_s)
    remedy, change = freezing(case)
    return Finding("setting", [Evidence.GC_TOOK], [remedy], figures, lost_s, change=change)


def _unowned(case: Case, named_s: float) -> Finding | None:
    between_s, within_s = case.outside_steps(OTHER, "total_s"), case.over_the_run_s(OTHER)
    lost_s = between_s + within_s - named_s
    has_a_trainer = case.summary["framework"] in ("lightning", "transformers")
    bookkeeping_s = _BOOKKEEPING_S * case.summary["steps"] * has_a_trainer
    if lost_s - bookkeeping_s < max(4 * LOST_LEAST_S, _OTHER_SHARE_LEAST * case.running_s):
        return None
    lines = blame(case.usual_stacks(OTHER)) if not named_s else Blame()
    evidence = Evidence.OTHER_IN_STEPS if within_s > between_s else Evidence.OTHER_BETWEEN_STEPS
    figures = {"lost_s": lost_s, "share": min(1.0, lost_s / case.running_s), "phase": OTHER, **lines.figures}
    remedy = Remedy.SAMPLE_STACKS if case.code.stacks.empty else Remedy.READ_LINES
    return Finding(OTHER, [evidence, *lines.evidence], [remedy], figures, lost_s, where=lines.where)


def busy_code(case: Case) -> list[Finding]:
    if case.usual.empty or not case.phases_are_true:
        return []
    found = [finding for hook in case.code.hooks if (finding := _of_a_hook(case, hook))]
    named = {(place["file"], place["line"]) for finding in found for place in finding.where}
    phases = [phase for phase in case.rows.step_phases if phase not in (DATA, H2D, GENERATION, *SPAN_PHASES)]
    spots = (spot for phase in phases for spot in _hot_spots(case, phase))
    found += [spot for spot in spots if (spot.where[0]["file"], spot.where[0]["line"]) not in named]
    collections = _collections(case)
    if collections and not any(Remedy.NO_COLLECTING in finding.remedies for finding in found):
        # The collector runs in whichever line allocates, so automatic collections are not that line's fault.
        found = [each for each in found if (each.lost_s or 0) > 2 * (collections.lost_s or 0)] + [collections]
    named_s = sum(each.lost_s or 0.0 for each in found if each.figures.get("phase", OTHER) == OTHER)
    return [*found, *filter(None, [_unowned(case, named_s)])]
