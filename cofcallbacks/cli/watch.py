from pathlib import Path
from typing import Annotated

import typer

from cofcallbacks.cli.options import print_json, segment_choice
from cofcallbacks.errors import InputError

_STUCK_OR_DEAD, _INTERRUPTED = 3, 130


def watch(
    path: Annotated[
        Path, typer.Argument(metavar="[RUN]", help="A record, or a sweep's folder. RUN:N is its segment N.")
    ] = Path("cof_runs/latest"),
    once: Annotated[bool, typer.Option("--once", help="Print the state and exit, with 3 if stuck or dead.")] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON: one object with --once, else one a line.")
    ] = False,
    keep: Annotated[bool, typer.Option("--keep", help="Stay after the end, and follow any restart.")] = False,
    segment: Annotated[str | None, typer.Option(metavar="N", help="A segment's number. Default: the newest.")] = None,
) -> None:
    """Follow a run or a sweep: is it alive, how fast, and until when."""
    if once and keep:
        raise InputError("--once exits at once, and --keep never does. Give one.")
    try:
        from cofcallbacks.report.terminal import console
        from cofcallbacks.watch.follow import follow, look_once
        from cofcallbacks.watch.outlets import print_screen

        choice = segment_choice(segment)
        view = look_once(path, choice) if once else follow(path, choice, as_json, keep)
    except KeyboardInterrupt:
        raise typer.Exit(_INTERRUPTED) from None
    if once:
        print_json(view.facts) if as_json else print_screen(console(), view)
    if view.facts["live"] in ("stuck", "dead"):
        raise typer.Exit(_STUCK_OR_DEAD)
