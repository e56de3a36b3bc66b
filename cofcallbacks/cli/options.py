"""Arguments that several commands take."""

import json
from pathlib import Path
from typing import Annotated

import typer

from cofcallbacks.errors import InputError
from cofcallbacks.store.run_name import SegmentChoice, split_segment

RunOrSweepPath = Annotated[
    Path, typer.Argument(metavar="RUN", help="A record, or a sweep's folder. RUN:N is its segment N.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
SegmentName = Annotated[
    str | None,
    typer.Option(metavar="N", help="A segment's number, or `all` for tables. Default: the last that trained."),
]


def segment_choice(name: str | None) -> SegmentChoice:
    if name is None:
        return None
    if name.lower() == "all":
        return "all"
    if not name.isdecimal():
        raise InputError(f"--segment takes a number or `all`, not {name!r}.")
    return int(name)


def path_and_segment(path: Path, segment: str | None) -> tuple[Path, SegmentChoice]:
    return split_segment(path, segment_choice(segment))


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=str))
