"""Runs side by side, in the terminal."""

import string
from collections.abc import Callable
from typing import Any

from rich.console import Console

from cofcallbacks.analysis.wording import duration, number, size
from cofcallbacks.report.content import Listing
from cofcallbacks.report.terminal import plain, print_facts, print_listing
from cofcallbacks.schema import STEP_PHASES


def _verdict(run: dict[str, Any], unit: str) -> str:
    ratio = run["throughput_ratio"]
    change = f"{1 - ratio:.1%} slower than A" if ratio < 1 else f"{ratio - 1:.1%} faster than A"
    if run["exceeds_noise"] is False:
        return f"no different from A: {change} in {unit}, within the noise of {run['noise_pct']:.1f}%."
    noise = (
        f"beyond the noise of {run['noise_pct']:.1f}%"
        if run["exceeds_noise"]
        else "from too few steps to know the noise"
    )
    cause = f" The {run['phase']} phase explains {min(1, run['phase_share']):.0%} of it." if run["phase"] else ""
    return f"{change} in {unit}, {noise}.{cause}"


def print_comparison(out: Console, comparison: dict[str, Any]) -> None:
    runs = comparison["runs"]
    names = [string.ascii_uppercase[index] if index < 26 else str(index + 1) for index in range(len(runs))]
    print_facts(out, zip(names, (run["path"] for run in runs), strict=True))

    def row(label: str, values: list[Any], show: Callable[[Any], str]) -> list[str]:
        return [label, *("-" if value is None else show(value) for value in values)]

    def figure(label: str, key: str, show: Callable[[Any], str]) -> list[str]:
        return row(label, [run[key] for run in runs], show)

    rows = [
        figure("status", "status", str),
        figure("steps", "steps", number),
        figure("samples/s", "samples_per_s", number),
        figure("tokens/s", "tokens_per_s", number),
        figure("mean step", "step_s", lambda step_s: duration(step_s["mean"])),
        *(row(f"  {p}", [run["phase_s"].get(p, {}).get("mean") for run in runs], duration) for p in STEP_PHASES),
        figure("peak memory", "peak_memory_bytes", size),
        figure("J/sample", "j_per_sample", number),
    ]
    print_listing(out, Listing("Figures", ["", *names], [cells for cells in rows if set(cells[1:]) != {"-"}]))
    differences = [row(name, values, str) for name, values in comparison["differences"].items()]
    if differences:
        print_listing(out, Listing("What differs in settings and environment", ["", *names], differences))
    out.print()
    for name, run in zip(names[1:], runs[1:], strict=True):
        out.print(plain(f"{name} is {_verdict(run, comparison['judged_by'].replace('_per_', '/'))}"), style="bold")
