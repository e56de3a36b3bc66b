"""The figures of one run, over all the trainings in it: the folds of a cross-validation, or its stages."""

import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from cofcallbacks.analysis.memory import with_workers_bytes
from cofcallbacks.analysis.ranking import FIGURES, NOISE_SHARE, SPEEDS
from cofcallbacks.analysis.rows import Rows
from cofcallbacks.analysis.summary import summarise
from cofcallbacks.analysis.summary_types import Summary, figure
from cofcallbacks.schema.facts import MemoryFacts
from cofcallbacks.schema.sweep import Result
from cofcallbacks.store.reader import Segment
from cofcallbacks.sweep.attempt import NotWhole, measured, read_segments


class _Training(NamedTuple):
    summary: Summary
    steady_steps: int

    @property
    def step_s(self) -> float | None:
        return self.summary["step_s"]["mean"] if self.summary["step_s"] else None

    @property
    def steady_s(self) -> float:
        return self.steady_steps * (self.step_s or 0.0)


def _read(segment: Segment) -> _Training:
    rows = Rows(segment)
    summary = summarise(rows, segment.number, with_findings=False)
    if not summary["complete"]:
        raise NotWhole(f"segment {segment.number}: {summary['unmeasured']['rows']}")
    if summary["status"] == "unfinished":
        raise NotWhole(f"segment {segment.number} has no end")
    return _Training(summary, rows.of_steps.with_a_row["steady"])


def _weighted(pairs: Iterable[tuple[float | None, float | None]]) -> float | None:
    total = weights = 0.0
    for value, weight in pairs:
        if value is None or weight is None:
            return None
        total, weights = total + value * weight, weights + weight
    return total / weights if weights else None


def _peak_bytes(trainings: Sequence[_Training], segments: Sequence[Segment]) -> int | None:
    """A later training that never passed its process's peak has none of its own, and stayed below that one."""
    known: int = max(training.summary["peak_memory_bytes"] or 0 for training in trainings)
    for training, segment in zip(trainings, segments, strict=True):
        if training.summary["peak_memory_bytes"] is None:
            ranks = [status.facts_of(MemoryFacts) or MemoryFacts() for status in segment.statuses.values()]
            bounds = [facts.peak_bytes or facts.inherited_peak_bytes for facts in ranks]
            if not all(bound and bound <= known * (1 + NOISE_SHARE) for bound in bounds):
                return None
    return max(
        with_workers_bytes(training.summary["memory"], training.summary["peak_memory_bytes"] or known)
        for training in trainings
    )


def _figures(segments: Sequence[Segment]) -> dict[str, float | None]:
    trainings = [_read(segment) for segment in segments]
    summaries = [training.summary for training in trainings]
    if len(summaries) == 1:
        peak_bytes = summaries[0]["peak_memory_bytes"]
        return {name: figure(summaries[0], name) for name in FIGURES} | {
            "step_s": trainings[0].step_s,
            "peak_memory_bytes": peak_bytes and with_workers_bytes(summaries[0]["memory"], peak_bytes),
        }
    timed = [training for training in trainings if training.summary["step_s"]]
    figures = {name: _weighted((figure(it.summary, name), it.steady_s) for it in timed) for name in SPEEDS}
    figures["step_s"] = _weighted((it.step_s, it.steady_steps) for it in timed)
    for unit in ("sample", "token"):
        counts = [(rate := figure(it.summary, f"{unit}s_per_s")) and rate * it.steady_s for it in timed]
        each_j = [figure(it.summary, f"j_per_{unit}") for it in timed]
        figures[f"j_per_{unit}"] = _weighted(zip(each_j, counts, strict=True))
    figures["power_w"] = _weighted((summary["power_w"], summary["wall_s"]) for summary in summaries)
    for name in ("energy_j", "wall_s"):
        parts = [figure(summary, name) for summary in summaries]
        figures[name] = None if None in parts else sum(filter(None, parts))
    return figures | {"peak_memory_bytes": _peak_bytes(trainings, segments)}


def _logged(segments: Sequence[Segment]) -> dict[str, float]:
    """The mean over the trainings of what each logged last. A score often comes from the evaluation that follows."""
    by_training: list[dict[str, float]] = [] if any(segment.trained for segment in segments) else [{}]
    for segment in segments:
        if segment.trained:
            by_training.append({})
        if by_training and (status := segment.statuses.get(0)):
            by_training[-1] |= {name: v for name, v in status.metrics.items() if isinstance(v, int | float)}
    names = dict.fromkeys(name for metrics in by_training for name in metrics)
    values = {name: [metrics[name] for metrics in by_training if name in metrics] for name in names}
    return {name: statistics.fmean(each) for name, each in values.items() if all(v - v == 0 for v in each)}


def figures_and_logged(run: Path, result: Result) -> tuple[dict[str, float | None], dict[str, float]]:
    segments = read_segments(run, result)
    for segment in segments:
        if segment.damaged:
            raise NotWhole(f"segment {segment.number}: {segment.damaged[0]} is damaged")
        if not segment.manifest or segment.missing_ranks:
            raise NotWhole(f"segment {segment.number} is missing{', in part' if segment.path.exists() else ''}")
    chosen = measured(segments)
    return _figures(chosen) if chosen else {}, _logged(segments)
