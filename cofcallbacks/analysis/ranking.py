"""Ranks a sweep's configurations from the figures of their runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from cofcallbacks.analysis.noise import Estimate, noise_between
from cofcallbacks.schema.sweep import Metric

SPEEDS = ("samples_per_s", "tokens_per_s", "mfu")
FIGURES = ("step_s", *SPEEDS, "peak_memory_bytes", "energy_j", "j_per_sample", "j_per_token", "power_w", "wall_s")
# Two starts of one configuration differ by about this much in speed, in the resident size and in energy.
NOISE_SHARE = 0.03


@dataclass
class Candidate:
    id: str
    parameters: dict[str, Any]
    status: str
    has_failed: bool
    # Of the completed repeats: our figures, and what the script logged.
    figures: list[dict[str, float | None]]
    logged: list[dict[str, float]]
    rank: int | None = None
    tie: bool = False
    pareto: bool = False
    # Why `status` is not `completed`.
    reason: str | None = None
    # Other work slowed every completed repeat.
    disturbed: bool = False
    _estimates: dict[str, Estimate | None] = field(default_factory=dict)

    def estimate(self, name: str, logged: bool = False) -> Estimate | None:
        """None unless every completed repeat has a number for it."""
        key = f"{logged}{name}"
        if key not in self._estimates:
            values = [repeat.get(name) for repeat in (self.logged if logged else self.figures)]
            numbers = [float(value) for value in values if isinstance(value, int | float)]
            self._estimates[key] = Estimate.of(numbers) if numbers and len(numbers) == len(values) else None
        return self._estimates[key]

    def mean(self, name: str, logged: bool = False) -> float | None:
        estimate = self.estimate(name, logged)
        return estimate and estimate.mean


def is_ours(name: str) -> bool:
    return name in (*FIGURES, "duration_s")


def maximizes(metric: Metric) -> bool:
    return bool(metric["goal"] == "maximize" if metric["goal"] else metric["name"] in SPEEDS)


def _lead(first: Candidate, second: Candidate, name: str) -> int:
    """1 where the first is the better, -1 where the second is, and 0 where the difference may be noise."""
    one, other = first.estimate(name), second.estimate(name)
    assert one and other
    gain = (one.mean - other.mean) * (1 if name in SPEEDS else -1)
    if abs(gain) <= NOISE_SHARE * max(one.mean, other.mean) or abs(gain) <= (noise_between(one, other) or 0.0):
        return 0
    return 1 if gain > 0 else -1


def _mark_pareto(candidates: Sequence[Candidate]) -> None:
    """Those that no other beats in speed, memory and energy at once, as far as all of them have these figures."""

    def known(*names: str) -> str | None:
        return next((name for name in names if all(c.mean(name) is not None for c in candidates)), None)

    speed = known("samples_per_s", "tokens_per_s")
    costs = [name for name in (known("peak_memory_bytes"), known("j_per_sample", "j_per_token", "energy_j")) if name]
    if not candidates or speed is None:
        return
    # Each group holds those that cannot be told from its first, which is its fastest.
    front: list[list[Candidate]] = []
    for candidate in sorted(candidates, key=lambda candidate: -(candidate.mean(speed) or 0)):
        leads = [(group, {_lead(candidate, group[0], name) for name in (speed, *costs)}) for group in front]
        if any(-1 in signs and 1 not in signs for _, signs in leads):
            continue
        if equal := next((group for group, signs in leads if signs == {0}), None):
            equal.append(candidate)
        else:
            front = [*(group for group, signs in leads if -1 in signs), [candidate]]
    for group in front:
        for candidate in group:
            candidate.pareto = True


def rank(candidates: Sequence[Candidate], metric: Metric) -> list[Candidate]:
    """Best first. A configuration that failed even once follows all that never did, and gets no rank."""
    name, sign = metric["name"], -1 if maximizes(metric) else 1

    def estimate(candidate: Candidate) -> Estimate | None:
        return candidate.estimate(name, logged=not is_ours(name))

    def order(candidate: Candidate) -> tuple[bool, bool, float]:
        found = estimate(candidate)
        return candidate.has_failed, found is None, sign * found.mean if found else 0.0

    ordered = sorted(candidates, key=order)
    leader: tuple[Candidate, Estimate] | None = None
    for place, candidate in enumerate(ordered, 1):
        found = estimate(candidate)
        if found is None or candidate.has_failed:
            break
        # Against the best of the group, not the neighbour: a chain of small steps is no tie.
        if leader and abs(found.mean - leader[1].mean) <= (noise_between(found, leader[1]) or 0.0):
            candidate.rank, candidate.tie, leader[0].tie = leader[0].rank, True, True
        else:
            candidate.rank, leader = place, (candidate, found)
    sound = [candidate for candidate in candidates if not candidate.has_failed and not candidate.disturbed]
    _mark_pareto([c for c in sound if c.mean("samples_per_s") or c.mean("tokens_per_s")])
    return ordered
