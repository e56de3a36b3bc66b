"""The records in which a resumed training may have begun, where each start makes a new one."""

import glob
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_DEFAULT_NAMES = ("cof", "_cof")
# A checkpoint lies at most so deep in the folder that also holds its run's record.
_FOLDERS_UP = 3
# Each costs a few reads from a shared disk, on the thread that also keeps the heartbeat.
_NEWEST = 100


def _changed_s(record: Path) -> float:
    with suppress(OSError):
        return record.stat().st_mtime
    return 0.0


def records_near(record: Path, checkpoints: Iterable[Path], working_folder: Path) -> list[Path]:
    """Those beside it, as in `cof_runs/*` and `lightning_logs/*/cof`, and those beside a checkpoint."""
    own = record.parent if record.name in _DEFAULT_NAMES else record
    beside = []
    if not working_folder.is_relative_to(own):  # Beside the working folder lie other projects.
        pattern = Path(glob.escape(str(own.parent)), "*", record.relative_to(own))
        found = (Path(name) for name in glob.iglob(str(pattern)))  # noqa: PTH207  (It skips what cannot be read.)
        beside = sorted(filter(os.path.isdir, found), key=_changed_s)[-_NEWEST:]
    folders = (folder for checkpoint in checkpoints for folder in checkpoint.parents[:_FOLDERS_UP])
    return [*beside, *(folder / name for folder in folders for name in _DEFAULT_NAMES)]
