from pathlib import Path
from typing import Annotated

import typer

from cofcallbacks.cli.options import RunOrSweepPath, SegmentName, segment_choice
from cofcallbacks.errors import CofError, InputError


def export(
    path: RunOrSweepPath,
    csv: Annotated[Path | None, typer.Option(metavar="DIR", help="Write CSV files here.")] = None,
    parquet: Annotated[Path | None, typer.Option(metavar="DIR", help="Write Parquet files here.")] = None,
    segment: SegmentName = None,
) -> None:
    """Write each table to a file."""
    from cofcallbacks.sweep.tables import open_tables

    folders = {kind: folder for kind, folder in (("csv", csv), ("parquet", parquet)) if folder}
    if not folders:
        raise InputError("Say where to: --csv DIR or --parquet DIR.")
    tables = open_tables(path, segment_choice(segment))
    files = [file for kind, folder in folders.items() for file in tables.export(folder.absolute(), kind)]
    if not files:
        raise CofError(f"{path} has no rows to export. `cof read` says what it holds.")
    print("\n".join(map(str, files)))
