from pathlib import Path
from typing import Annotated

import typer

from cofcallbacks.cli.stuck import EndStuck, StuckAfter


def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The command, as you would type it.")],
    providers: Annotated[
        list[str] | None,
        typer.Option(
            "--providers", "-p", metavar="NAMES", help="A comma list; see `cof list`. Default: time,mem,energy,stacks."
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="DIR", help="The record. Default: cof_runs/<time>, also named latest."),
    ] = None,
    end_stuck: EndStuck = False,
    stuck_after_s: StuckAfter = None,
) -> None:
    """Record a command, with no edit to its script."""
    from cofcallbacks.capture.foreground import run_in_foreground
    from cofcallbacks.capture.providers import DEFAULT_FOR_ONE_RUN, parse

    chosen = parse(",".join(providers or DEFAULT_FOR_ONE_RUN).split(","))
    raise typer.Exit(run_in_foreground(command, chosen, output, end_stuck, stuck_after_s))
