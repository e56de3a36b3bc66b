"""What to change. docs/findings.md gives each rule's thresholds."""

import math

from cofcallbacks.analysis.advice.sentences import Evidence, Remedy
from cofcallbacks.analysis.advice.voice import Voice
from cofcallbacks.analysis.findings import device, memory, ranks, steps, waits
from cofcallbacks.analysis.findings.case import Case, Finding
from cofcallbacks.analysis.rows import Rows
from cofcallbacks.analysis.summary_types import Summary, WordedFinding
from cofcallbacks.schema import DATA, OTHER

_RULES = (
    waits.slow_input,
    waits.slow_validation,
    waits.slow_checkpoint,
    waits.slow_other,
    steps.stall,
    steps.slowdown,
    steps.padding,
    memory.leak,
    memory.pressure,
    ranks.straggler,
    ranks.communication,
    device.launch_bound,
    device.throttled,
)
_STRAGGLER_SYMPTOMS = ("straggler", "input", "stall", "communication", "other")
# Where a finding without a speed-up stands among those with one. A leak ends the run, so it leads.
_AS_BAD_AS = {"memory_leak": math.inf, "launch_bound": 1.3, "memory_pressure": 1.1}


def _with_hidden_loading(finding: Finding) -> Finding:
    """Where the wait for data was not seen, it may be all that a finding about `other` has found."""
    if OTHER not in (finding.kind, finding.figures.get("phase")):
        return finding
    evidence, remedies = [*finding.evidence, Evidence.LOADING_IN_OTHER], [*finding.remedies, Remedy.MARK_LOADING]
    return finding._replace(evidence=evidence, remedies=remedies)


def _worded(finding: Finding, voice: Voice) -> WordedFinding:
    return {
        "kind": finding.kind,
        "rank": finding.rank,
        "speedup": finding.speedup,
        "evidence": voice.say(finding.evidence, finding.figures),
        "advice": voice.say(finding.remedies, finding.figures),
    }


def find(rows: Rows, summary: Summary, voice: Voice) -> list[WordedFinding]:
    if rows.steps.empty or not summary["wall_s"]:
        return []
    case = Case(rows, summary, voice.setting)
    found = [finding for rule in _RULES if (finding := rule(case))]
    if DATA in rows.unseen:
        found = [_with_hidden_loading(finding) for finding in found]

    def badness(finding: Finding) -> tuple[float, bool]:
        if finding.kind == "straggler":
            return max(other.speedup or 1 for other in found if other.kind in _STRAGGLER_SYMPTOMS), True
        return finding.speedup or _AS_BAD_AS[finding.kind], False

    return [_worded(finding, voice) for finding in sorted(found, key=badness, reverse=True)]
