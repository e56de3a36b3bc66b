from pathlib import Path
from typing import Annotated

import typer

from cofcallbacks.cli.options import RunOrSweepPath, SegmentName, path_and_segment
from cofcallbacks.errors import CofError, InputError, log


def export(
    path: RunOrSweepPath,
    csv: Annotated[Path | None, typer.Option(metavar="DIR", help="Write CSV files here.")] = None,
    parquet: Annotated[Path | None, typer.Option(metavar="DIR", help="Write Parquet files here.")] = None,
    segment: SegmentName = None,
) -> None:
    """Write each table to a file."""
    from cofcallbacks.cli.opening import open_tables

    folders = {kind: folder for kind, folder in (("csv", csv), ("parquet", parquet)) if folder}
    if not folders:
        raise InputError("Say where to: --csv DIR or --parquet DIR.")
    for file in filter(Path.is_file, folders.values()):
        raise InputError(f"{file} is a file. Give a folder, which gets a file for each table.")
    tables = open_tables(*path_and_segment(path, segment))
    files = [file for kind, folder in folders.items() for file in tables.export(folder.absolute(), kind)]
    if not files:
        raise CofError(f"{path} has no rows to export. `cof read` says what it holds.")
    print("\n".join(map(str, files)))
    possible = (
        folder.absolute() / f"{table}.{kind}"
        for kind, folder in folders.items()
        for table in dict.fromkeys((*tables.names, "runs"))
    )
    for file in (file for file in possible if file.exists() and file not in files):
        log.warning("cof: %s was there before, and is not of this run.", file)
