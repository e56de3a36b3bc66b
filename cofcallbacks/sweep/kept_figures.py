"""A finished run's figures, kept in its folder, so that ranking it again reads none of its rows."""

import contextlib
import functools
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from cofcallbacks.schema import MIB, VERSION
from cofcallbacks.schema.sweep import Result
from cofcallbacks.store import paths
from cofcallbacks.sweep.attempt import NotWhole

FILE = "figures.json"
# All the code between a record's files and its figures. An upgrade from a checkout may keep the version's number.
_CODE = ("analysis", "schema", "store", "sweep")


class _Found(msgspec.Struct):
    figures: dict[str, Any]
    logged: dict[str, Any]
    why_not_whole: str | None = None


class _Kept(msgspec.Struct):
    found: _Found
    # Each is a digest of the figures, our code, and the record: its files' sizes and times, or else their contents.
    by_times: str
    by_contents: str


# For folders that cannot be written, which `cof ui` ranks again and again.
_unwritten: dict[Path, _Kept] = {}


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@functools.cache
def _our_code() -> str:
    package = Path(__file__).parents[1]
    return _digest(VERSION, *(file.read_bytes() for name in _CODE for file in sorted((package / name).rglob("*.py"))))


def _entries(folder: str, prefix: str = "") -> Iterator[tuple[str, "os.DirEntry[str]"]]:
    """The segments' folders, statuses and tables. Without pathlib, which would take most of a ranking's time."""
    with os.scandir(folder) as found:
        entries = sorted(found, key=lambda entry: entry.name)
    for entry in entries:
        name = prefix + entry.name
        if not name.startswith("segment-"):
            continue
        if entry.is_dir():
            yield name, entry
            yield from _entries(entry.path, f"{name}/")
        elif name.endswith((".json", ".jsonl")):
            yield name, entry


def _times(entry: "os.DirEntry[str]") -> tuple[int, ...]:
    stat = entry.stat()
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _contents(entry: "os.DirEntry[str]") -> str:
    digest = hashlib.sha256()
    with Path(entry.path).open("rb") as file:
        while chunk := file.read(MIB):
            digest.update(chunk)
    return digest.hexdigest()


def _read(run: Path) -> _Kept | None:
    try:
        return _unwritten.get(run) or msgspec.convert(json.loads((run / FILE).read_bytes()), _Kept)
    except (OSError, ValueError, RecursionError, msgspec.ValidationError):
        return None


def _write(run: Path, kept: _Kept) -> None:
    _unwritten[run] = kept
    with contextlib.suppress(OSError):
        paths.write_json(run / FILE, msgspec.to_builtins(kept))
        del _unwritten[run]


def _work_out(run: Path, result: Result) -> _Found:
    from cofcallbacks.sweep.trainings import figures_and_logged  # pandas and DuckDB load only now.

    try:
        # As they will be read back, without numpy's numbers.
        return _Found(*json.loads(json.dumps(figures_and_logged(run, result), default=lambda value: value.item())))
    except NotWhole as error:
        return _Found({}, {}, str(error))


def figures_of(run: Path, result: Result) -> tuple[dict[str, float | None], dict[str, float]]:
    """The run's figures and what it logged. Raises NotWhole where a part of its record is lost."""
    entries, kept = list(_entries(str(run))), _read(run)
    # Taken before any row is read, so that a change meanwhile shows the next time.
    times = [(name, entry.is_dir() or _times(entry)) for name, entry in entries]

    def seal(record: object, found: _Found) -> str:
        return _digest(_our_code(), result["segment"], result.get("segments"), record, found)

    if kept is None or kept.by_times != seal(times, kept.found):
        # A copy or a chmod changes only the times.
        contents = [(name, entry.is_dir() or _contents(entry)) for name, entry in entries]
        found = kept.found if kept and kept.by_contents == seal(contents, kept.found) else _work_out(run, result)
        kept = _Kept(found, seal(times, found), seal(contents, found))
        _write(run, kept)
    if kept.found.why_not_whole:
        raise NotWhole(kept.found.why_not_whole)
    return kept.found.figures | {"duration_s": result["duration_s"]}, dict(kept.found.logged)
