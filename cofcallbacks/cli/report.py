from pathlib import Path
from typing import Annotated

import typer

from cofcallbacks.cli.options import RunOrSweepPath, SegmentName, path_and_segment
from cofcallbacks.errors import InputError


def report(
    path: RunOrSweepPath,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE")] = Path("report.html"),
    segment: SegmentName = None,
) -> None:
    """Write the panels as one HTML file that works offline."""
    from cofcallbacks.cli.opening import page_of
    from cofcallbacks.report.page import render
    from cofcallbacks.store.paths import write_atomically

    if output.is_dir():
        raise InputError(f"{output} is a folder. Give -o a file's name, such as {output / 'report.html'}.")
    html = render(page_of(*path_and_segment(path, segment)))
    output.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(output, html)
    print(output)
