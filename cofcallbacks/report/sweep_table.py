"""A sweep's ranking as labelled text, the same for the terminal and the page."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from cofcallbacks.analysis.ranking import FIGURES, Candidate, is_ours, maximizes
from cofcallbacks.analysis.wording import duration, number, size
from cofcallbacks.errors import suggest
from cofcallbacks.report.content import Listing
from cofcallbacks.schema.sweep import Metric

_COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "samples_per_s": ("samples/s", number),
    "tokens_per_s": ("tokens/s", number),
    "step_s": ("step", duration),
    "peak_memory_bytes": ("peak memory", size),
    "power_w": ("W", number),
    "energy_j": ("J", number),
    "j_per_sample": ("J/sample", number),
    "j_per_token": ("J/token", number),
    "duration_s": ("duration", duration),
}
_LEFT_OUT = {
    "stale": "Stale runs are left out, since they used other code",
    "incomplete": "Incomplete runs are left out, since a part of their record is lost",
}
_STUCK_SHOWN = 5
_REASONS_SHOWN = 3
_UNCOUNTED = {"samples_per_s": "samples", "tokens_per_s": "tokens"}


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def varied(configurations: Sequence[dict[str, Any]]) -> list[str]:
    """The parameters that tell the configurations apart."""
    names = dict.fromkeys(name for parameters in configurations for name in parameters)
    differing = [name for name in names if len({repr(parameters.get(name)) for parameters in configurations}) > 1]
    return differing or list(names)


def label(parameters: dict[str, Any], names: Sequence[str]) -> str:
    return " ".join(f"{name}={_text(parameters[name])}" for name in names if name in parameters)


def _cell(candidate: Candidate, name: str, with_interval: bool) -> str:
    estimate, show = candidate.estimate(name, logged=not is_ours(name)), _COLUMNS.get(name, (name, number))[1]
    if estimate is None:
        return "-"
    return show(estimate.mean) + (f" ±{show(estimate.ci95)}" if with_interval and estimate.ci95 is not None else "")


def ranking(ranked: Sequence[Candidate], metric: Metric) -> Listing:
    parameters, by = varied([candidate.parameters for candidate in ranked]), metric["name"]
    figures = [name for name in _COLUMNS if name != by and any(c.mean(name) is not None for c in ranked)]
    header = ["rank", *parameters, "status", *(_COLUMNS.get(name, (name,))[0] for name in (by, *figures)), "pareto"]
    rows = [
        [
            "-" if candidate.rank is None else f"{candidate.rank} (tie)" if candidate.tie else str(candidate.rank),
            *(_text(candidate.parameters.get(name, "")) for name in parameters),
            candidate.status + (", disturbed" if candidate.disturbed else ""),
            *(_cell(candidate, name, with_interval=name == by) for name in (by, *figures)),
            "*" if candidate.pareto else "",
        ]
        for candidate in ranked
    ]
    return Listing(f"Ranked by {by}, {'highest' if maximizes(metric) else 'lowest'} first", header, rows)


def _left_out(ranked: Sequence[Candidate]) -> list[str]:
    lines = []
    for status, heading in _LEFT_OUT.items():
        if reasons := list(dict.fromkeys(c.reason or "" for c in ranked if c.status == status)):
            more = "; and more" if len(reasons) > _REASONS_SHOWN else ""
            lines.append(f"{heading}: {'; '.join(reasons[:_REASONS_SHOWN])}{more}.")
    stuck = [candidate for candidate in ranked if candidate.status == "stuck"]
    names = varied([candidate.parameters for candidate in ranked]) if stuck else []
    lines += [f"Ended as stuck: {label(each.parameters, names)}. {each.reason}" for each in stuck[:_STUCK_SHOWN]]
    if len(stuck) > _STUCK_SHOWN:
        lines.append(f"summary.csv has the reasons for {len(stuck) - _STUCK_SHOWN:,} more.")
    return lines


def _how_to_count(name: str, done: Sequence[Candidate]) -> str:
    """Ranking by the step's time unasked would make the smallest batch the best."""
    count = _UNCOUNTED[name]
    other = next((speed for speed in _UNCOUNTED if all(candidate.mean(speed) for candidate in done)), None)
    instead = f'set "metric": {{"name": "{other or "step_s"}"}} in the grid'
    return (
        f"No run counted {count}, so none is ranked. `cof read` on a run says why. A loop without a DataLoader counts "
        f"with count({count}=...) on what cofrecord() gives. Or{'' if other else ', if all steps do equal work,'} "
        f"{instead}; the finished runs are kept."
    )


def notes(ranked: Sequence[Candidate], metric: Metric) -> list[str]:
    name, done = metric["name"], [candidate for candidate in ranked if candidate.figures]
    if done and all(candidate.estimate(name, logged=not is_ours(name)) is None for candidate in done):
        if name in _UNCOUNTED and all(candidate.mean("step_s") for candidate in done):
            return [_how_to_count(name, done), *_left_out(ranked)]
        logged = {key for candidate in done for key in candidate.logged[0]}
        measured = [key for key in (*FIGURES, "duration_s") if done[0].mean(key) is not None]
        hint = suggest(name, [*measured, *logged])
        return [f"No run has {name}, so none is ranked. Set `metric` in the grid. {hint}", *_left_out(ranked)]
    lines = _left_out(ranked)
    if any(candidate.disturbed for candidate in ranked):
        lines.append("Other work kept the disturbed runs from the CPUs, so their times are too long.")
    if any(len(candidate.figures) > 1 for candidate in done):
        lines.append("± is the 95 % interval over the repeats. A tie is a difference within that noise.")
    elif len(done) > 1:
        lines.append('Each ran once, so a small difference may be noise. "repeats": 3 gives intervals and ties.')
    if any(candidate.pareto for candidate in ranked):
        lines.append(
            "* On the Pareto front: no other is clearly better in speed, memory or energy, and as good in the rest."
        )
    return lines
