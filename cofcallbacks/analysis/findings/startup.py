"""Time before the steps run at their pace. It is left out of the rates, and every restart pays it again."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import pandas as pd

from cofcallbacks.analysis.advice.on_time import Evidence, Remedy
from cofcallbacks.analysis.findings.blame import Blame, blame
from cofcallbacks.analysis.findings.case import Case, Change, Finding
from cofcallbacks.analysis.findings.loading import lines_of_loading
from cofcallbacks.analysis.inside import WARM_UP
from cofcallbacks.schema import DATA, LOADER, METRICS, MODEL, STARTUP
from cofcallbacks.schema.code import IMPORT, MAIN, TRAINER, WORKER

_SHARE_LEAST = 0.25
# Skipping is pure waste, and a line of the user's can be changed. The rest every run has some of.
_SKIPPING_LEAST_S, _NAMED_LEAST_S, _LEAST_S = 1.0, 2.0, 5.0
_TRAINERS = re.compile("/(transformers|trl|lightning|pytorch_lightning)/")
# For the other ranks or for the workers, which are importing meanwhile.
_WAITING = re.compile("/(torch/distributed|multiprocessing)/")


def _finding(case: Case, lost_s: float, evidence: Evidence, remedy: Remedy, lines: Blame, **more: str) -> Finding:
    figures = {"lost_s": lost_s, "share": case.share(lost_s), **lines.figures, **more}
    return Finding(
        STARTUP, [evidence, *lines.evidence], [remedy], figures, lost_s, None, lines.where, more.get("owner")
    )


class _Start(NamedTuple):
    """Start-up and the warm-up steps together."""

    first_step: int
    # The training process's stacks, and those of the workers that load the first batch.
    main: pd.DataFrame
    workers: pd.DataFrame
    set_up_s: float
    loader_s: float
    # By part, before the first step.
    before_s: Mapping[str, float]
    # What the model took in the first steps beyond its usual time.
    model_s: float
    judged_s: float

    def is_much(self, time_s: float, least_s: float) -> bool:
        return time_s >= max(least_s, self.judged_s)


def _start_of(case: Case) -> _Start:
    inside_s, stacks, first = case.summary["inside_s"], case.code.stacks, int(case.rows.steps["step"].min())
    before_s, early_s = inside_s.get(STARTUP, {}), inside_s.get(WARM_UP, {})
    stacks = stacks[(stacks["phase"] == STARTUP) | (stacks["last_step"] == first)]
    return _Start(
        first_step=first,
        main=stacks[stacks["process"] == MAIN],
        workers=stacks[(stacks["process"] == WORKER) & (stacks["phase"] == DATA)],
        set_up_s=case.outside_steps(STARTUP, "total_s"),
        loader_s=before_s.get(LOADER, 0.0) + early_s.get(LOADER, 0.0),
        before_s=before_s,
        model_s=early_s.get(MODEL, 0.0) - case.recompiling_early_s,
        # Imports take as long whatever the script does, and must not hide what it could change.
        judged_s=_SHARE_LEAST * case.trained_s,
    )


def slow_start(case: Case) -> Finding | None:
    if case.wall_s - case.running_s < _SKIPPING_LEAST_S:
        return None
    start = _start_of(case)
    # A later rule would find the same time again, and say less of it.
    for rules in ([_skipping], [_first_batch, _compiling], [_own_code], [_sanity_check], [_trainers_work], [_unnamed]):
        if found := [finding for rule in rules if (finding := rule(case, start))]:
            return max(found, key=lambda finding: finding.lost_s or 0.0)
    return None


def _skipping(case: Case, start: _Start) -> Finding | None:
    skips = start.first_step > 1 and case.setting("ignore_data_skip") is False
    if not (skips and start.is_much(start.loader_s, _SKIPPING_LEAST_S)):
        return None
    found = _finding(case, start.loader_s, Evidence.SKIPPED_BATCHES, Remedy.SKIP_NO_DATA, Blame())
    figures, lost_s = {**found.figures, "steps_done": start.first_step - 1}, start.set_up_s + case.warm_up_s
    return found._replace(figures=figures, lost_s=lost_s, change=Change("ignore_data_skip", True))


def _first_batch(case: Case, start: _Start) -> Finding | None:
    if not start.is_much(start.loader_s, _NAMED_LEAST_S):
        return None
    lines = lines_of_loading(start.main[start.main["phase"].isin([DATA, STARTUP])], start.workers)
    if start.loader_s < _LEAST_S and not lines.where:
        return None
    return _finding(case, start.loader_s, Evidence.FIRST_BATCH, Remedy.QUICKER_FIRST_BATCH, lines)


def _compiling(case: Case, start: _Start) -> Finding | None:
    steps, compiling_s = case.rows.steps, start.model_s + start.before_s.get(MODEL, 0.0)
    has_compiled = steps.loc[steps["warm_up"], "compiled"].any() or case.rows.outside_spans["compiled"].any()
    if not (has_compiled and start.is_much(compiling_s, _LEAST_S)):
        return None
    return _finding(case, compiling_s, Evidence.COMPILING, Remedy.CACHE_COMPILED, Blame())


def _sanity_check(case: Case, start: _Start) -> Finding | None:
    checking_s = start.before_s.get(MODEL, 0.0) + start.before_s.get(METRICS, 0.0)
    if case.summary["framework"] != "lightning" or not start.is_much(checking_s, _NAMED_LEAST_S):
        return None
    found = _finding(case, checking_s, Evidence.SANITY_CHECK, Remedy.NO_SANITY_CHECK, Blame())
    return found._replace(change=Change("num_sanity_val_steps", 0))


def _unnamed(case: Case, start: _Start) -> Finding | None:
    if not start.is_much(all_s := start.set_up_s + start.model_s, _LEAST_S):
        return None
    remedy = Remedy.SAMPLE_STACKS if case.code.stacks.empty else Remedy.READ_LINES
    return _finding(case, all_s, Evidence.START_TOOK, remedy, Blame(), phase=STARTUP)


def _own_code(case: Case, start: _Start) -> Finding | None:
    """Start-up is sampled throughout, so its stacks' seconds are its own."""
    stacks = start.main
    own = stacks[stacks["file"].notna() & ~stacks["work"].isin([TRAINER, IMPORT])]
    own = own[(own["phase"] == STARTUP) | (case.warm_up_s >= _NAMED_LEAST_S and not case.rows.steps["compiled"].any())]
    own = own[~own["call"].fillna("").str.startswith(("torch.utils.data", "torch.distributed", "multiproc"))]
    lines, hook = blame(own), case.code.hook_behind(STARTUP, 2 * _NAMED_LEAST_S)
    lost_s = max(own["seconds"].sum() / max(1, stacks["rank"].nunique()), hook.time_s if hook else 0.0)
    if not start.is_much(lost_s, _NAMED_LEAST_S) or not (lines.where or hook):
        return None
    lost_s = min(lost_s, case.wall_s - case.running_s)
    if hook and hook.time_s >= lost_s / 2:
        return _finding(case, lost_s, Evidence.HOOK_AT_START, Remedy.PREPARE_ONCE, lines, owner=hook.owner)
    return _finding(case, lost_s, Evidence.OWN_CODE_AT_START, Remedy.PREPARE_ONCE, lines)


def _trainers_work(case: Case, start: _Start) -> Finding | None:
    """What the trainer does before its first step, such as reading every sample for its length."""
    stacks = start.main
    stacks = stacks[(stacks["phase"] == STARTUP) & stacks["work"].isin([TRAINER]) & (stacks["rank"] == 0)]
    if not start.is_much(stacks["seconds"].sum(), _NAMED_LEAST_S):
        return None
    # By function, its seconds and how deep it lies.
    functions: dict[str, list[float]] = defaultdict(lambda: [0.0, 0])
    for stack, seconds in case.code.through(stacks):
        if not any(_WAITING.search(file) for file, _ in stack):
            names = [
                name for file, name in reversed(stack) if _TRAINERS.search(file) and not name.startswith(("<", "__"))
            ]
            for depth, name in enumerate(dict.fromkeys(names)):
                functions[name] = [functions[name][0] + seconds, depth]
    costly = [name for name, (seconds, _) in functions.items() if start.is_much(seconds, _NAMED_LEAST_S)]
    if not costly:
        return None
    name = max(costly, key=lambda name: functions[name][1])
    remedy = (
        Remedy.GIVE_LENGTHS if "sampler" in name and case.summary["framework"] == "transformers" else Remedy.TRIM_START
    )
    return _finding(case, functions[name][0], Evidence.TRAINER_AT_START, remedy, Blame(), owner=name)
