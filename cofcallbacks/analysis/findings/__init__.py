"""What to change. docs/findings.md gives each rule's thresholds."""

import math
from typing import cast

import numpy as np

from cofcallbacks.analysis.advice.on_time import Evidence, Remedy
from cofcallbacks.analysis.advice.voice import Voice
from cofcallbacks.analysis.findings import (
    code,
    device,
    hang,
    loading,
    machine,
    memory,
    ranks,
    restarts,
    settings,
    slowdown,
    startup,
    steps,
    waits,
)
from cofcallbacks.analysis.findings.case import Case, Finding, Rule
from cofcallbacks.analysis.findings.folding import fold, speedup, whole_s
from cofcallbacks.analysis.live import Liveness, liveness
from cofcallbacks.analysis.rows import Rows
from cofcallbacks.analysis.summary_types import Summary, WordedFinding
from cofcallbacks.schema import DATA, OTHER
from cofcallbacks.store.reader import Segment

_RULES: tuple[Rule, ...] = (
    *memory.RULES,
    *settings.RULES,
    *machine.RULES,
    steps.diverged,
    startup.slow_start,
    loading.slow_input,
    waits.slow_validation,
    waits.slow_checkpoint,
    restarts.save_interval,
    waits.slow_generation,
    code.busy_code,
    hang.went_on,
    steps.stall,
    slowdown.slowdown,
    steps.padding,
    ranks.straggler,
    ranks.communication,
    device.launch_bound,
    device.throttled,
)


def _with_hidden_loading(finding: Finding) -> Finding:
    """Where the wait for data was not seen, it may be all that a finding about `other` has found."""
    if OTHER not in (finding.kind, finding.figures.get("phase")) or finding.where or finding.change or finding.owner:
        return finding
    evidence, remedies = [*finding.evidence, Evidence.LOADING_IN_OTHER], [*finding.remedies, Remedy.MARK_LOADING]
    return finding._replace(evidence=evidence, remedies=remedies)


def _with_determinism(finding: Finding) -> Finding:
    """torchmetrics counts by a far slower route then."""
    is_a_metric = str(finding.figures.get("call")).startswith("torchmetrics.classification")
    return finding._replace(remedies=[*finding.remedies, Remedy.MIND_DETERMINISM]) if is_a_metric else finding


def _plain(value: object) -> float | str | None:
    """numpy's numbers are no JSON, and nor is NaN."""
    plain = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(plain, float) and not math.isfinite(plain) else cast("float | str | None", plain)


def _worded(case: Case | None, finding: Finding, voice: Voice) -> WordedFinding:
    lost_s, change = finding.lost_s, finding.change
    steady_lost_s = 0.0 if finding.kind == "startup" else lost_s
    return {
        "kind": finding.kind,
        "rank": finding.rank,
        "speedup": None if lost_s is None or not case else float(speedup(whole_s(case, finding), lost_s)),
        "steady_speedup": None if steady_lost_s is None or not case else float(speedup(case.running_s, steady_lost_s)),
        "evidence": voice.say(finding.evidence, finding.figures),
        "advice": voice.say(finding.remedies, finding.figures),
        "where": list(finding.where) or None,
        "owner": finding.owner,
        "change": None
        if change is None
        else {
            "setting": voice.name(change.setting),
            "now": voice.setting(change.setting) if change.now is None else change.now,
            "proposed": change.proposed,
        },
        "figures": {name: _plain(value) for name, value in finding.figures.items()},
    }


def hang_finding(segment: Segment) -> WordedFinding | None:
    """It reads no step, and so is quick on a record of any length."""
    found = hang.hang(Rows(segment), liveness(segment))
    return found and _worded(None, found, Voice(None, {}))


def find(rows: Rows, summary: Summary, voice: Voice) -> list[WordedFinding]:
    hung = hang.hang(rows, Liveness(summary["live"], summary["now"]))
    return [*([_worded(None, hung, voice)] if hung else []), *_others(rows, summary, voice, hung)]


def _others(rows: Rows, summary: Summary, voice: Voice, hung: Finding | None) -> list[WordedFinding]:
    has_steps = not rows.steps.empty and bool(summary["wall_s"])
    if not has_steps and summary["status"] != "oom":
        return []
    case = Case(rows, summary, voice.setting)
    found: list[Finding] = []
    for rule in _RULES if has_steps else (memory.out_of_memory,):
        result = rule(case)
        found += [result] if isinstance(result, Finding) else result or ()
    found = [finding for finding in found if not (hung and hang.is_a_symptom(finding, hung))]
    if voice.setting("deterministic"):
        found = [_with_determinism(finding) for finding in found]
    if DATA in rows.unseen:
        found = [_with_hidden_loading(finding) for finding in found]
    return [_worded(case, finding, voice) for finding in fold(case, found)]
