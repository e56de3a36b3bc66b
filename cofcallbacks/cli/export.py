import json
from pathlib import Path
from typing import Annotated

import typer

from cofcallbacks.cli.options import RunOrSweepPath, SegmentName, path_and_segment
from cofcallbacks.errors import CofError, InputError, log
from cofcallbacks.store.paths import is_sweep
from cofcallbacks.store.run_name import SegmentChoice


def export(
    path: RunOrSweepPath,
    csv: Annotated[Path | None, typer.Option(metavar="DIR", help="Write CSV files here.")] = None,
    parquet: Annotated[Path | None, typer.Option(metavar="DIR", help="Write Parquet files here.")] = None,
    speedscope: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the sampled stacks here, for speedscope.")
    ] = None,
    segment: SegmentName = None,
) -> None:
    """Write each table to a file, or the sampled stacks as a flame graph."""
    folders = {kind: folder for kind, folder in (("csv", csv), ("parquet", parquet)) if folder}
    if not folders and not speedscope:
        raise InputError("Say where to: --csv DIR, --parquet DIR or --speedscope FILE.")
    for file in filter(Path.is_file, folders.values()):
        raise InputError(f"{file} is a file. Give a folder, which gets a file for each table.")
    if speedscope:
        _export_stacks(*path_and_segment(path, segment), speedscope)
    if folders:
        _export_tables(*path_and_segment(path, segment), folders)


def _export_stacks(path: Path, segment: SegmentChoice, file: Path) -> None:
    from cofcallbacks.analysis.run import load_run
    from cofcallbacks.analysis.speedscope import speedscope_file

    if is_sweep(path):
        raise InputError(f"{path} is a sweep, and --speedscope takes one run. Name a folder below {path / 'runs'}.")
    if file.is_dir():
        raise InputError(f"{file} is a folder. Give --speedscope a file, such as stacks.json.")
    document = speedscope_file(load_run(path, segment))
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(document))
    print(file.absolute())


def _export_tables(path: Path, segment: SegmentChoice, folders: dict[str, Path]) -> None:
    from cofcallbacks.cli.opening import open_tables

    tables = open_tables(path, segment)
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
