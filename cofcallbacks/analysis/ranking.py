"""Ranks a sweep's configurations from the figures of their runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cofcallbacks.analysis.noise import Estimate, noise_between

SPEEDS = ("samples_per_s", "tokens_per_s", "mfu")
FIGURES = ("step_s", *SPEEDS, "peak_memory_bytes", "energy_j", "j_per_sample", "j_per_token", "power_w", "wall_s")


@dataclass
class Candidate:
    id: str
    parameters: dict[str, Any]
    status: str
    has_failed: bool
    # Of the completed repeats: our figures, and what the script logged.
    figures: list[dict[str, float | None]]
    logged: list[dict[str, Any]]
    rank: int | None = None
    tie: bool = False
    pareto: bool = False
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


def maximizes(metric: dict[str, Any]) -> bool:
    return bool(metric["goal"] == "maximize" if metric["goal"] else metric["name"] in SPEEDS)


def _mark_pareto(candidates: Sequence[Candidate]) -> None:
    """Those that no other beats in speed, memory and energy at once, as far as all of them have these figures."""

    def known(*names: str) -> str | None:
        return next((name for name in names if all(c.mean(name) is not None for c in candidates)), None)

    speed = known("samples_per_s", "tokens_per_s")
    costs = [name for name in (known("peak_memory_bytes"), known("j_per_sample", "j_per_token", "energy_j")) if name]
    if not candidates or speed is None:
        return
    points = np.array([[-(c.mean(speed) or 0), *(c.mean(name) for name in costs)] for c in candidates], dtype=float)
    front = np.empty((0, points.shape[1]))
    # In this order, only an earlier point can beat a later one.
    for index in np.lexsort(points.T[::-1]):
        point = points[index]
        if not ((front <= point).all(axis=1) & (front < point).any(axis=1)).any():
            candidates[index].pareto = True
            front = np.vstack([front, point])


def rank(candidates: Sequence[Candidate], metric: dict[str, Any]) -> list[Candidate]:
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
    _mark_pareto([c for c in candidates if not c.has_failed and (c.mean("samples_per_s") or c.mean("tokens_per_s"))])
    return ordered
