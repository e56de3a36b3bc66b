"""Arguments that several commands take."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from cofcallbacks.errors import InputError

RunPath = Annotated[Path, typer.Argument(metavar="RUN", help="A record, or a folder with exactly one below it.")]
RunOrSweepPath = Annotated[Path, typer.Argument(metavar="RUN", help="A record, or a sweep's folder.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
SegmentName = Annotated[
    str | None,
    typer.Option(metavar="N", help="A segment's number, or `all` for tables. Default: the last that trained."),
]


def segment_choice(name: str | None) -> int | Literal["all"] | None:
    if name is None:
        return None
    if name.lower() == "all":
        return "all"
    if not name.isdecimal():
        raise InputError(f"--segment takes a number or `all`, not {name!r}.")
    return int(name)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, default=str))
