"""A segment's manifest, and the status of each part that wrote into it."""

from collections.abc import Callable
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
    # The manifest and the statuses that are there but cannot be read, by their paths within the segment.
    damaged: tuple[str, ...] = ()

    @property
    def ranks(self) -> int:
        """Where neither the manifest nor a status says so, as many as the folders show."""
        said = (facts["ranks"] for facts in (self.manifest, *self.statuses.values()) if "ranks" in facts)
        return int(next(said, 0) or max(_rank_dirs(self.path), default=-1) + 1)

    @property
    def trained(self) -> bool:
        """Even where the steps' rows are lost."""
        had_steps = any(status.get("rows", {}).get("steps") for status in self.statuses.values())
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


def _is_status(facts: dict[str, Any]) -> bool:
    return facts.get("status") in STATUSES


def _is_rank_status(facts: dict[str, Any]) -> bool:
    kinds: dict[str, Any] = {"step": int, "phase": str, "elapsed_s": int | float}
    return _is_status(facts) and all(isinstance(facts.get(key), kind) for key, kind in kinds.items())


def read_segment(record: Path, number: int) -> Segment:
    """A file that is missing or damaged is left out, as a crash of the machine can leave any of them empty."""
    path = paths.segment_dir(record, number)
    damaged = []

    def read(file: Path, is_valid: Callable[[dict[str, Any]], bool]) -> dict[str, Any]:
        try:
            facts = paths.read_json(file)
            if not facts or is_valid(facts):
                return facts
        except InputError:
            pass
        damaged.append(file.relative_to(path).as_posix())
        return {}

    manifest = read(path / paths.MANIFEST, lambda facts: "format" in facts)
    if manifest.get("format", FORMAT) not in range(1, FORMAT + 1):
        raise InputError(
            f"{path} has format {manifest['format']}, and this cofcallbacks reads up to {FORMAT}. Upgrade cofcallbacks."
        )
    statuses = {rank: read(part / paths.STATUS, _is_rank_status) for rank, part in _rank_dirs(path).items()}
    launchers = filter(None, (read(part / paths.STATUS, _is_status) for part in _launcher_dirs(path)))
    launcher = max(launchers, key=lambda status: STATUSES.index(status["status"]), default={})
    statuses = {rank: status for rank, status in statuses.items() if status}
    return Segment(number, path, manifest, statuses, launcher, tuple(damaged))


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
