"""A segment's manifest, and the status of each part that wrote into it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cofcallbacks.errors import InputError
from cofcallbacks.schema import FORMAT, STATUSES
from cofcallbacks.store import paths


@dataclass(frozen=True)
class Segment:
    number: int
    path: Path
    manifest: dict[str, Any]
    statuses: dict[int, dict[str, Any]]
    # Written by `cof run` and `cof-sweep`; empty otherwise.
    launcher: dict[str, Any]

    @property
    def trained(self) -> bool:
        return any(self.path.glob(f"rank-*/{paths.table_file(Path(), 'steps')}"))

    @property
    def missing_ranks(self) -> list[int]:
        return [rank for rank in range(self.manifest.get("ranks", 0)) if rank not in self.statuses]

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


def read_segment(record: Path, number: int) -> Segment:
    path = paths.segment_dir(record, number)
    manifest = paths.read_json(path / paths.MANIFEST)
    if manifest.get("format", FORMAT) not in range(1, FORMAT + 1):
        raise InputError(
            f"{path} has format {manifest['format']}, and this cofcallbacks reads up to {FORMAT}. Upgrade cofcallbacks."
        )
    statuses = {rank: paths.read_json(part / paths.STATUS) for rank, part in _rank_dirs(path).items()}
    launchers = filter(None, (paths.read_json(part / paths.STATUS) for part in _launcher_dirs(path)))
    launcher = max(launchers, key=lambda status: STATUSES.index(status["status"]), default={})
    return Segment(number, path, manifest, {rank: status for rank, status in statuses.items() if status}, launcher)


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
