"""The phases and the speed of some recent steps, for the loggers and for the heartbeat."""

from collections import defaultdict
from collections.abc import Sequence

from cofcallbacks.recording.entry import Entry


def mean_phase_s(steps: Sequence[Entry]) -> dict[str, float]:
    totals_s: dict[str, float] = defaultdict(float)
    for step in steps:
        for phase, time_s in (step.device_s or step.host_s).items():
            totals_s[phase] += time_s
    return {phase: total_s / len(steps) for phase, total_s in totals_s.items()}


def rate_per_s(steps: Sequence[Entry], count: str) -> float | None:
    """One odd batch costs only its own step, but a few steps cannot stand for the rest."""
    counted = [step for step in steps if getattr(step, count) is not None]
    time_s = sum(step.duration_s for step in counted)
    if 2 * len(counted) <= len(steps) or time_s <= 0:
        return None
    return float(sum(getattr(step, count) for step in counted) / time_s)
