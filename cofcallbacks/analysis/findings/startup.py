"""Time before the steps run at their pace. It is left out of the rates, and every restart pays it again."""

import re
from collections import defaultdict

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


def slow_start(case: Case) -> Finding | None:
    if case.wall_s - case.running_s < _SKIPPING_LEAST_S:
        return None
    inside_s, steps = case.summary["inside_s"], case.rows.steps
    before_s, early_s = inside_s.get(STARTUP, {}), inside_s.get(WARM_UP, {})
    set_up_s = case.outside_steps(STARTUP, "total_s")
    # Imports take as long whatever the script does, and must not hide what it could change.
    judged_s = _SHARE_LEAST * case.trained_s
    first = int(steps["step"].min())
    stacks = case.code.stacks[(case.code.stacks["phase"] == STARTUP) | (case.code.stacks["last_step"] == first)]
    stacks = stacks[(stacks["process"] == MAIN) | (stacks["phase"] == DATA)]
    main = stacks[stacks["process"] == MAIN]

    loader_s = before_s.get(LOADER, 0.0) + early_s.get(LOADER, 0.0)
    if first > 1 and case.setting("ignore_data_skip") is False and loader_s >= max(_SKIPPING_LEAST_S, judged_s):
        skipping = _finding(case, loader_s, Evidence.SKIPPED_BATCHES, Remedy.SKIP_NO_DATA, Blame())
        figures = {**skipping.figures, "steps_done": first - 1}
        lost_s = set_up_s + case.warm_up_s
        return skipping._replace(figures=figures, lost_s=lost_s, change=Change("ignore_data_skip", True))

    found = []
    if loader_s >= max(_NAMED_LEAST_S, judged_s):
        workers = stacks[stacks["process"] == WORKER]
        lines = lines_of_loading(main[main["phase"].isin([DATA, STARTUP])], workers)
        if loader_s >= _LEAST_S or lines.where:
            found.append(_finding(case, loader_s, Evidence.FIRST_BATCH, Remedy.QUICKER_FIRST_BATCH, lines))
    model_s = early_s.get(MODEL, 0.0) - case.recompiling_early_s
    has_compiled = steps.loc[steps["warm_up"], "compiled"].any() or case.rows.outside_spans["compiled"].any()
    if has_compiled and (compiling_s := model_s + before_s.get(MODEL, 0.0)) >= max(_LEAST_S, judged_s):
        found.append(_finding(case, compiling_s, Evidence.COMPILING, Remedy.CACHE_COMPILED, Blame()))
    if not found and (own := _own_code(case, main, judged_s)):
        found.append(own)
    checking_s = before_s.get(MODEL, 0.0) + before_s.get(METRICS, 0.0)
    if not found and case.summary["framework"] == "lightning" and checking_s >= max(_NAMED_LEAST_S, judged_s):
        checks = _finding(case, checking_s, Evidence.SANITY_CHECK, Remedy.NO_SANITY_CHECK, Blame())
        found.append(checks._replace(change=Change("num_sanity_val_steps", 0)))
    if not found and (preparing := _trainers_work(case, main, judged_s)):
        found.append(preparing)
    if not found and (all_s := set_up_s + model_s) >= max(_LEAST_S, judged_s):
        remedy = Remedy.SAMPLE_STACKS if case.code.stacks.empty else Remedy.READ_LINES
        found.append(_finding(case, all_s, Evidence.START_TOOK, remedy, Blame(), phase=STARTUP))
    return max(found, key=lambda finding: finding.lost_s or 0.0, default=None)


def _own_code(case: Case, stacks: pd.DataFrame, judged_s: float) -> Finding | None:
    """Start-up is sampled throughout, so its stacks' seconds are its own."""
    own = stacks[stacks["file"].notna() & ~stacks["work"].isin([TRAINER, IMPORT])]
    own = own[(own["phase"] == STARTUP) | (case.warm_up_s >= _NAMED_LEAST_S and not case.rows.steps["compiled"].any())]
    own = own[~own["call"].fillna("").str.startswith(("torch.utils.data", "torch.distributed", "multiproc"))]
    lines, hook = blame(own), case.code.hook_behind(STARTUP, 2 * _NAMED_LEAST_S)
    lost_s = max(own["seconds"].sum() / max(1, stacks["rank"].nunique()), hook.time_s if hook else 0.0)
    if lost_s < max(_NAMED_LEAST_S, judged_s) or not (lines.where or hook):
        return None
    lost_s = min(lost_s, case.wall_s - case.running_s)
    if hook and hook.time_s >= lost_s / 2:
        return _finding(case, lost_s, Evidence.HOOK_AT_START, Remedy.PREPARE_ONCE, lines, owner=hook.owner)
    return _finding(case, lost_s, Evidence.OWN_CODE_AT_START, Remedy.PREPARE_ONCE, lines)


def _trainers_work(case: Case, stacks: pd.DataFrame, judged_s: float) -> Finding | None:
    """What the trainer does before its first step, such as reading every sample for its length."""
    stacks = stacks[(stacks["phase"] == STARTUP) & stacks["work"].isin([TRAINER]) & (stacks["rank"] == 0)]
    if stacks["seconds"].sum() < max(_NAMED_LEAST_S, judged_s):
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
    costly = [name for name, (seconds, _) in functions.items() if seconds >= max(_NAMED_LEAST_S, judged_s)]
    if not costly:
        return None
    name = max(costly, key=lambda name: functions[name][1])
    remedy = (
        Remedy.GIVE_LENGTHS if "sampler" in name and case.summary["framework"] == "transformers" else Remedy.TRIM_START
    )
    return _finding(case, functions[name][0], Evidence.TRAINER_AT_START, remedy, Blame(), owner=name)
