"""Puts a segment's summary together. docs/summary.md lists its keys."""

from typing import Any

from cofcallbacks.analysis.captured import add_captured
from cofcallbacks.analysis.energy import add_energy
from cofcallbacks.analysis.figures import Figures
from cofcallbacks.analysis.findings import find
from cofcallbacks.analysis.gaps import find_gaps
from cofcallbacks.analysis.memory import add_memory
from cofcallbacks.analysis.oom import oom_advice
from cofcallbacks.analysis.outcome import failure_of, later_outcomes, status_of
from cofcallbacks.analysis.progress import is_making_progress
from cofcallbacks.analysis.rows import Rows
from cofcallbacks.analysis.timing import add_timing
from cofcallbacks.schema import FORMAT


def summarise(rows: Rows, segments: int, with_findings: bool = True) -> dict[str, Any]:
    segment, figures = rows.segment, Figures()
    manifest, failure = segment.manifest, failure_of(segment)
    making_progress = is_making_progress(rows)
    gaps = find_gaps(rows)
    figures.values |= {
        "format": manifest.get("format", FORMAT),
        "segments": segments,
        "segment": segment.number,
        "framework": manifest.get("framework"),
        "stage": manifest.get("stage"),
        "calls": rows.fact("calls") or 1,
        "ranks": segment.ranks,
        "missing_ranks": segment.missing_ranks,
        "clock": manifest.get("clock", "host"),
        "status": status_of(segment),
        "complete": not gaps.reasons,
        "making_progress": making_progress,
        "failure": failure,
        **later_outcomes(segment),
    }
    if gaps.reasons:
        figures.unmeasured["rows"] = gaps.reason
    add_timing(rows, gaps, figures)
    add_memory(rows, figures, failure["rank"] if failure else None)
    add_energy(rows, gaps, figures)
    add_captured(rows, gaps, figures)
    summary = figures.values
    summary["metrics"] = _finite(rows.fact("metrics") or {})
    summary["settings"] = _finite(rows.fact("settings") or {})
    summary["environment"] = manifest.get("environment", {})
    summary["launcher"] = segment.launcher or None
    if failure and summary["status"] == "oom":
        failure["advice"] = oom_advice(summary)
    summary["findings"] = find(rows, summary) if with_findings else []
    noted: dict[str, str] = {}
    for status in (segment.launcher, *reversed(segment.statuses.values())):
        noted |= status.get("unmeasured", {})
        if status.get("record_failure"):
            noted["the run record"] = status["record_failure"]
    summary["unmeasured"] = noted | figures.unmeasured
    return summary


def _finite(values: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN, and a loss that diverged is worth seeing."""
    return {name: str(v) if isinstance(v, float) and v - v != 0 else v for name, v in values.items()}
