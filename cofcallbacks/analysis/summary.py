"""Puts a segment's summary together. docs/summary.md lists its keys."""

import math
from typing import Any, cast

from msgspec.structs import asdict

from cofcallbacks.analysis.advice.sentences import Note
from cofcallbacks.analysis.advice.voice import Voice
from cofcallbacks.analysis.captured import add_captured
from cofcallbacks.analysis.energy import add_energy
from cofcallbacks.analysis.figures import Figures
from cofcallbacks.analysis.findings import find
from cofcallbacks.analysis.gaps import find_gaps
from cofcallbacks.analysis.generation import add_generation
from cofcallbacks.analysis.inside import add_inside
from cofcallbacks.analysis.job import add_job
from cofcallbacks.analysis.live import liveness, progress
from cofcallbacks.analysis.memory import add_memory
from cofcallbacks.analysis.oom import oom_advice
from cofcallbacks.analysis.outcome import failure_of, later_outcomes, status_of
from cofcallbacks.analysis.rows import Rows
from cofcallbacks.analysis.summary_types import Summary
from cofcallbacks.analysis.timing import add_timing
from cofcallbacks.schema.facts import FACTS
from cofcallbacks.schema.status import LAST_STEP, RECORD, LauncherStatus, RankStatus


def summarise(rows: Rows, segments: int, with_findings: bool = True) -> Summary:
    with rows.in_one_database():
        return _summary(rows, segments, with_findings)


def _summary(rows: Rows, segments: int, with_findings: bool) -> Summary:
    segment, figures = rows.segment, Figures()
    manifest, failure = rows.manifest, failure_of(segment)
    statuses = list(segment.statuses.values())
    settings = _finite(next((status.settings for status in statuses if status.settings), {}))
    voice = Voice(manifest.framework, settings, rows.was_launched)
    live, now = liveness(segment)
    gaps = find_gaps(rows)
    later_failure, later_unfinished, later_live = later_outcomes(segment)
    figures.values |= {
        "format": manifest.format,
        "segments": segments,
        "segment": segment.number,
        "framework": manifest.framework,
        "stage": manifest.stage,
        "calls": statuses[0].calls if statuses else 1,
        "ranks": segment.ranks,
        "missing_ranks": segment.missing_ranks,
        "clock": manifest.clock,
        "status": status_of(segment),
        "complete": not gaps.reasons,
        "live": live,
        "progress": progress(segment, live),
        "now": now,
        "failure": failure,
        "later_failure": later_failure,
        "later_unfinished": later_unfinished,
        "later_live": later_live,
    }
    if live and (pace := figures["progress"]) and pace["total_steps"] is None:
        figures.unmeasured[LAST_STEP] = rows.unmeasured(LAST_STEP) or voice.say([Note.NO_LAST_STEP])
    if gaps.reasons:
        figures.unmeasured["rows"] = gaps.reason
    add_timing(rows, gaps, figures, voice)
    add_inside(rows, figures)
    add_generation(rows, gaps, figures)
    add_memory(rows, figures, failure["rank"] if failure else None)
    add_energy(rows, gaps, figures)
    add_captured(rows, gaps, figures)
    figures.values["job"] = None
    if with_findings:  # A sweep ranks its runs without either.
        add_job(rows, figures)
    summary = cast(Summary, figures.values)
    summary["probes"] = _further_facts(statuses)
    summary["metrics"] = _finite(next((status.metrics for status in statuses if status.metrics), {}))
    summary["settings"] = settings
    summary["environment"] = manifest.environment
    summary["launcher"] = _launcher(segment.launcher) if segment.launcher else None
    if failure and summary["status"] == "oom":
        failure["advice"] = oom_advice(rows, summary, voice)
    summary["findings"] = find(rows, summary, voice) if with_findings else []
    noted = dict(segment.launcher.unmeasured) if segment.launcher else {}
    for status in reversed(statuses):
        noted |= status.unmeasured
        if status.record_failure:
            noted[RECORD] = status.record_failure
    summary["unmeasured"] = noted | figures.unmeasured
    return summary


def _launcher(status: LauncherStatus) -> dict[str, Any]:
    optional = ("unmeasured", "parsed", "peak_memory_bytes", "energy_devices")
    return {name: value for name, value in asdict(status).items() if value or name not in optional}


def _further_facts(statuses: list[RankStatus]) -> dict[str, object]:
    """Those that none of our classes describes, each from the lowest rank that has it."""
    known = {kind.key for kind in FACTS}
    facts = {key: value for status in reversed(statuses) for key, value in status.facts.items() if key not in known}
    return {key: _finite(facts[key]) for key in sorted(facts)}


def _finite(value: Any) -> Any:
    """JSON has no NaN, and a loss that diverged is worth seeing."""
    if isinstance(value, dict):
        return {name: _finite(each) for name, each in value.items()}
    if isinstance(value, list):
        return [_finite(each) for each in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
