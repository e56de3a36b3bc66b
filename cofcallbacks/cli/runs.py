import shutil
from pathlib import Path
from typing import Annotated

import typer

from cofcallbacks.cli.options import AsJson, print_json
from cofcallbacks.errors import InputError
from cofcallbacks.store.paths import is_sweep


def runs(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="Where to look.")] = Path(),
    as_json: AsJson = False,
) -> None:
    """List the records and sweeps below a folder, the newest first."""
    from cofcallbacks.analysis.overview import list_records, records_and_sweeps
    from cofcallbacks.report.overview import print_overview
    from cofcallbacks.report.terminal import console, plain

    if not folder.is_dir():
        raise InputError(f"{folder} {'is not a folder' if folder.exists() else 'does not exist'}.")
    found = list(records_and_sweeps(folder))
    listed = list(list_records([path for path in found if not is_sweep(path)]))
    if sweeps := list(filter(is_sweep, found)):
        from cofcallbacks.sweep.overview import list_sweeps

        listed += list_sweeps(sweeps)
    listed.sort(key=lambda each: (-(each["start_s"] or 0.0), each["path"]))
    if as_json:
        print_json(listed)
    elif listed:
        print_overview(console(), listed, shutil.get_terminal_size().columns)
    else:
        print(plain(f"There is no record in or below {folder}. `cof run`, CofTimer() or cofrecord() writes one."))
