"""A segment's manifest, and the status of each part that wrote into it."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from msgspec import ValidationError, convert

from cofcallbacks.errors import InputError
from cofcallbacks.schema import FORMAT, STATUSES
from cofcallbacks.schema.facts import FACTS
from cofcallbacks.schema.status import LauncherStatus, Manifest, RankStatus
from cofcallbacks.store import paths
from cofcallbacks.store.flat_status import migrated

_Parsed = TypeVar("_Parsed")
_TAKEN_COLUMN = re.compile(r"step|start|gc|own|(host|lag)_.*")
# A sweep has a table `runs` of its own.
_TABLE_NAME = re.compile(r"(?!runs$)[a-z][a-z0-9_]*")


@dataclass(frozen=True)
class Segment:
    number: int
    path: Path
    manifest: Manifest | None
    statuses: dict[int, RankStatus]
    # Written by `cof run` and `cof-sweep`. Several where each node or task of a job ran a launcher of its own.
    launchers: tuple[LauncherStatus, ...]
    # The manifest and the statuses that are there but cannot be read, by their paths within the segment.
    damaged: tuple[str, ...] = ()
    # When the statuses were read, by our clock; and when each was written, by the file system's.
    read_s: float = field(default_factory=time.time)
    written_s: dict[int, float] = field(default_factory=dict)

    @property
    def launcher(self) -> LauncherStatus | None:
        """The one with the worst status."""
        return max(self.launchers, key=lambda status: STATUSES.index(status.status), default=None)

    @property
    def ranks(self) -> int:
        """Where neither the manifest nor a status says so, as many as the folders show."""
        said = (part.ranks for part in (self.manifest, *self.statuses.values()) if part and part.ranks)
        return next(said, 0) or max(_rank_dirs(self.path), default=-1) + 1

    @property
    def start_s(self) -> float | None:
        return self.manifest.start_s if self.manifest else None

    @property
    def trained(self) -> bool:
        """Even where the steps' rows are lost."""
        had_steps = any(status.rows and status.rows.get("steps") for status in self.statuses.values())
        return had_steps or any(self.path.glob(f"rank-*/{paths.table_file(Path(), 'steps')}"))

    @property
    def missing_ranks(self) -> list[int]:
        return [rank for rank in range(self.ranks) if rank not in self.statuses]

    def files(self, table: str) -> list[tuple[int | None, Path]]:
        """Each file of the table with its rank. What the launcher measured belongs to no rank."""
        parts = [*_rank_dirs(self.path).items(), *((None, part) for part in _launcher_dirs(self.path))]
        files = [(rank, paths.table_file(part, table)) for rank, part in parts]
        return [(rank, file) for rank, file in files if file.exists() and file.stat().st_size]


def _rank_dirs(segment_path: Path) -> dict[int, Path]:
    numbered = ((path.name.removeprefix("rank-"), path) for path in segment_path.glob("rank-*"))
    return dict(sorted((int(rank), path) for rank, path in numbered if rank.isdigit()))


def _launcher_dirs(segment_path: Path) -> list[Path]:
    """Several where each node of a job ran a launcher of its own."""
    return sorted(segment_path.glob(f"{paths.LAUNCHER}*"))


def _rank_status(content: dict[str, Any]) -> RankStatus:
    status = convert(migrated(content), RankStatus)
    for kind in FACTS:  # Facts that do not fit raise here, and not in the middle of an analysis.
        status.facts_of(kind)
    # These names become columns and files.
    if not all(name.isprintable() and not _TAKEN_COLUMN.fullmatch(name) for name in status.phases):
        raise ValidationError("a phase cannot have a column of its own")
    if not all(_TABLE_NAME.fullmatch(name) and "".join(each).isprintable() for name, each in status.tables.items()):
        raise ValidationError("a table cannot be named so")
    return status


def _manifest(content: dict[str, Any], segment_path: Path) -> Manifest:
    # First, since a newer manifest need not fit our class.
    if content.get("format", FORMAT) not in range(1, FORMAT + 1):
        raise InputError(
            f"{segment_path} has format {content['format']}, and this cofcallbacks reads up to {FORMAT}. "
            "Upgrade cofcallbacks."
        )
    return convert(content, Manifest)


def read_segment(record: Path, number: int, only_rank: int | None = None) -> Segment:
    """A file that is missing or damaged is left out, as a crash of the machine can leave any of them empty."""
    path = paths.segment_dir(record, number)
    damaged = []

    def read(file: Path, parse: Callable[[dict[str, Any]], _Parsed]) -> _Parsed | None:
        try:
            content = paths.read_json(file)  # Not with msgspec, which refuses the NaN of a loss that diverged.
        except InputError:
            pass
        else:
            with suppress(ValidationError):
                return parse(content) if content else None
        damaged.append(file.relative_to(path).as_posix())
        return None

    manifest = read(path / paths.MANIFEST, partial(_manifest, segment_path=path))
    parts = _rank_dirs(path).items() if only_rank is None else [(only_rank, paths.rank_dir(path, only_rank))]
    statuses, written_s = {}, {}
    for rank, part in parts:
        if status := read(part / paths.STATUS, _rank_status):
            statuses[rank], written_s[rank] = status, 0.0
            with suppress(OSError):  # The folder has just been deleted.
                written_s[rank] = (part / paths.STATUS).stat().st_mtime
    launchers = [read(part / paths.STATUS, partial(convert, type=LauncherStatus)) for part in _launcher_dirs(path)]
    return Segment(
        number, path, manifest, statuses, tuple(filter(None, launchers)), tuple(damaged), time.time(), written_s
    )


def main_segment(record: Path, after: int = 0) -> Segment | None:
    """The last segment that trained, or else the last one."""
    last = None
    for number in reversed(paths.segment_numbers(record)):
        if number <= after:
            break
        segment = read_segment(record, number)
        if segment.trained:
            return segment
        last = last or segment
    return last
