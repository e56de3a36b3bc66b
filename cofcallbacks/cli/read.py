from pathlib import Path
from typing import Annotated

import typer

from cofcallbacks.cli.options import AsJson, SegmentName, path_and_segment, print_json
from cofcallbacks.errors import InputError


def read(
    path: Annotated[
        Path, typer.Argument(metavar="RUN", help="A record, a folder above one, or a Chrome trace. RUN:N is segment N.")
    ],
    as_json: AsJson = False,
    segment: SegmentName = None,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Say what was not measured, and why.")] = False,
) -> None:
    """Show where the time went, and what to change."""
    from cofcallbacks.analysis.foreign_trace import summarise_trace
    from cofcallbacks.analysis.run import load_run
    from cofcallbacks.report.terminal import console, print_summary, print_trace_summary

    path, choice = path_and_segment(path, segment)
    if choice == "all":
        raise InputError("A summary is of one segment. Give its number; `all` is for `cof sql` and `cof export`.")
    if path.is_file():
        trace = summarise_trace(path)
        return print_json(trace) if as_json else print_trace_summary(console(), trace, verbose)
    run = load_run(path, choice)
    return print_json(run.summary) if as_json else print_summary(console(), run.summary, run.path, verbose=verbose)
