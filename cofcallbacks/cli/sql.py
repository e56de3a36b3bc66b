import decimal
import json
import math
from collections.abc import Iterator
from itertools import islice
from typing import Annotated

import typer

from cofcallbacks.cli.options import AsJson, RunOrSweepPath, SegmentName, path_and_segment

_ROWS_PRINTED = 1000
# Beyond so many, running the query again to count its rows is quicker than fetching them.
_ROWS_FETCHED = 50_000


def sql(
    path: RunOrSweepPath,
    query: Annotated[str, typer.Argument(metavar="QUERY", help="In DuckDB's SQL.")],
    as_json: AsJson = False,
    segment: SegmentName = None,
) -> None:
    """Query the tables."""
    from cofcallbacks.cli.opening import open_tables
    from cofcallbacks.report.content import Listing
    from cofcallbacks.report.terminal import console, print_listing

    tables = open_tables(*path_and_segment(path, segment))
    columns, rows = tables.stream(query)
    if as_json:
        # A join gives some names twice, and an object can hold each only once.
        keys = [name if columns.index(name) == place else f"{name}_{place}" for place, name in enumerate(columns)]
        _print_as_they_come(dict(zip(keys, map(_for_json, row), strict=True)) for row in rows)
        return
    out, shown = console(), [list(map(_for_people, row)) for row in islice(rows, _ROWS_PRINTED)]
    print_listing(out, Listing("", columns, shown), titled=False)
    if (more := sum(1 for _ in islice(rows, _ROWS_FETCHED))) == _ROWS_FETCHED:
        more = tables.count(query) - _ROWS_PRINTED
    if more:
        out.print(f"... and {more:,} more rows. --json prints them all.")


def _print_as_they_come(rows: Iterator[dict[str, object]]) -> None:
    """As one JSON array."""
    before = "["
    while batch := list(islice(rows, _ROWS_PRINTED)):
        print(before, json.dumps(batch, indent=2, default=str)[1:-2], sep="", end="")
        before = ","
    print("[]" if before == "[" else "\n]")


def _for_json(value: object) -> object:
    if isinstance(value, float | decimal.Decimal):
        return float(value) if math.isfinite(value) else None
    return value


def _for_people(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.6g}" if abs(value) < 1e6 else f"{value:.3f}"
    return "-" if value is None else str(value)
