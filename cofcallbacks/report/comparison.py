"""Runs side by side, in the terminal."""

import string
from collections.abc import Callable
from typing import Any

from rich.console import Console

from cofcallbacks.analysis.comparison import ComparedRun, Comparison
from cofcallbacks.analysis.phases import in_order
from cofcallbacks.analysis.summary_types import Spread
from cofcallbacks.analysis.wording import duration, number, size
from cofcallbacks.report.content import Listing
from cofcallbacks.report.terminal import plain, print_facts, print_listing


def label(run: ComparedRun) -> str:
    return f"{run['path']}:{run['segment']}" if run["segments"] > 1 else str(run["path"])


def _mean(spread: Spread) -> str:
    return duration(spread["mean"])


def _change(ratio: float) -> str:
    return f"{1 - ratio:.1%} slower than A" if ratio < 1 else f"{ratio - 1:.1%} faster than A"


def _steps_verdict(run: ComparedRun, unit: str) -> str:
    change = _change(run["throughput_ratio"])
    if run["exceeds_noise"] is False:
        return f"no different from A: {change} in {unit}, within the noise of {run['noise_pct']:.1f}%."
    noise = (
        f"beyond the noise of {run['noise_pct']:.1f}%"
        if run["exceeds_noise"]
        else "from too few steps to know the noise"
    )
    cause = f" The {run['phase']} phase explains {min(1, run['phase_share'] or 0):.0%} of it." if run["phase"] else ""
    return f"{change} in {unit}, {noise}.{cause}"


def _verdict(run: ComparedRun, unit: str) -> str:
    steps = _steps_verdict(run, unit)
    if run["overall_ratio"] is None:
        return f"known only in part. The steps that can be read are {steps}"
    if run["outside_phase"] is None or run["outside_extra_s"] is None:
        return steps
    extra = f"{duration(abs(run['outside_extra_s']))} {'more' if run['outside_extra_s'] > 0 else 'less'}"
    if run["exceeds_noise"] is False:
        steps = "equally fast, within the noise."
    return (
        f"{_change(run['overall_ratio'])} overall. For the same work it spends {extra} outside steps, "
        f"most of that in {run['outside_phase']}. Its steps are {steps}"
    )


def print_comparison(out: Console, comparison: Comparison) -> None:
    runs = comparison["runs"]
    names = [string.ascii_uppercase[index] if index < 26 else str(index + 1) for index in range(len(runs))]
    print_facts(out, zip(names, map(label, runs), strict=True))

    def row(name: str, values: list[Any], show: Callable[[Any], str]) -> list[str]:
        return [name, *("-" if value is None else show(value) for value in values)]

    def figure(name: str, key: str, show: Callable[[Any], str]) -> list[str]:
        return row(name, [run.get(key) for run in runs], show)

    outside_s = [run["outside_steps_s"] or {} for run in runs]
    in_steps = in_order(*(run["phase_s"] for run in runs))
    rows = [
        figure("status", "status", str),
        figure("steps", "steps", number),
        figure("wall time", "wall_s", duration),
        figure("samples/s", "samples_per_s", number),
        figure("tokens/s", "tokens_per_s", number),
        figure("mean step", "step_s", _mean),
        *(row(f"  {phase}", [run["phase_s"].get(phase) for run in runs], _mean) for phase in in_steps),
        figure("outside steps", "outside_steps_s", lambda totals_s: duration(sum(totals_s.values()))),
        *(
            row(f"  {phase}", [totals_s.get(phase) for totals_s in outside_s], duration)
            for phase in in_order(*outside_s)
        ),
        figure("peak memory", "peak_memory_bytes", size),
        figure("J/sample", "j_per_sample", number),
    ]
    print_listing(out, Listing("Figures", ["", *names], [cells for cells in rows if set(cells[1:]) != {"-"}]))
    differences = [row(name, values, str) for name, values in comparison["differences"].items()]
    if differences:
        print_listing(out, Listing("What differs in settings and environment", ["", *names], differences))
    out.print()
    if comparison["judged_by"] == "steps_per_s":
        out.print(
            "No run counted samples or tokens. The verdict holds only if their steps do equal work.", style="yellow"
        )
    for name, run in zip(names, runs, strict=True):
        if run["flaw"]:
            out.print(plain(f"{name} {run['flaw']}."), style="yellow")
    for name, run in zip(names[1:], runs[1:], strict=True):
        out.print(plain(f"{name} is {_verdict(run, comparison['judged_by'].replace('_per_', '/'))}"), style="bold")
