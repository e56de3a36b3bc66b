import math
import sys
from pathlib import Path
from typing import Annotated

import typer

from cofcallbacks.cli.options import AsJson, print_json
from cofcallbacks.errors import InputError

_GATE_EXCEEDED = 3


def compare(
    paths: Annotated[
        list[Path], typer.Argument(metavar="RUN RUN...", help="The first is the baseline. RUN:N is segment N.")
    ],
    max_slowdown: Annotated[
        float | None,
        typer.Option(metavar="PCT", help="Exit with 3 if a run is over PCT % slower, in its steps or overall."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Set runs side by side."""
    from cofcallbacks.analysis import comparison
    from cofcallbacks.analysis.run import load_run
    from cofcallbacks.report.comparison import label, print_comparison
    from cofcallbacks.report.terminal import console, plain

    if len(paths) < 2:
        raise InputError("Give two runs or more.")
    if max_slowdown is not None and not 0 <= max_slowdown < math.inf:
        raise InputError(f"--max-slowdown takes a percentage of 0 or more, not {max_slowdown}.")
    result = comparison.compare([load_run(path) for path in paths])
    if as_json:
        print_json(result)
    else:
        print_comparison(console(), result)
    if max_slowdown is None:
        return
    broken = [f"{label(run)} {run['flaw']}" for run in result["runs"] if run["flaw"]]
    slow = []
    for run in result["runs"][1:]:
        overall_pct = (run["overall_slowdown_pct"] or 0.0) if run["outside_phase"] else -math.inf
        slowdown_pct, where = max((run["slowdown_pct"], "in its steps"), (overall_pct, "overall"))
        if slowdown_pct > max_slowdown:
            slow.append(f"{label(run)} is {slowdown_pct:.1f}% slower {where}, and the limit is {max_slowdown:g}%")
    for reason in (*broken, *slow):
        print(plain(f"cof: the gate fails: {reason}."), file=sys.stderr)
    raise typer.Exit(_GATE_EXCEEDED if slow else int(bool(broken)))
