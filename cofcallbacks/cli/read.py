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
) -> None:
    """Show where the time went, and what to change."""
    from cofcallbacks.analysis.foreign_trace import summarise_trace
    from cofcallbacks.analysis.run import load_run
    from cofcallbacks.report.terminal import console, print_summary, print_trace_summary

    path, choice = path_and_segment(path, segment)
    if choice == "all":
        raise InputError("A summary is of one segment. Give its number; `all` is for `cof sql` and `cof export`.")
    run = None if path.is_file() else load_run(path, choice)
    summary = run.summary if run else summarise_trace(path)
    if as_json:
        print_json(summary)
    elif run:
        print_summary(console(), summary, run.path)
    else:
        print_trace_summary(console(), summary)
