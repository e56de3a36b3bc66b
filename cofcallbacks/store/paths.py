"""Where things lie in a record. docs/record.md describes the layout."""

import json
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from cofcallbacks.errors import InputError

MANIFEST = "manifest.json"
STATUS = "status.json"
LAUNCHER = "launcher"
TENSORBOARD = "tensorboard"
TRACES = "traces"
SWEEP_MANIFEST = "sweep.json"

_SEGMENT = re.compile(r"segment-(\d+)")
_RECORDS_LISTED = 20


def segment_dir(record: Path, segment: int) -> Path:
    return record / f"segment-{segment}"


def rank_dir(segment_path: Path, rank: int) -> Path:
    return segment_path / f"rank-{rank}"


def table_file(part: Path, table: str) -> Path:
    return part / f"{table}.jsonl"


def segment_numbers(record: Path) -> list[int]:
    names = (_SEGMENT.fullmatch(path.name) for path in record.glob("segment-*/"))
    return sorted(int(name[1]) for name in names if name)


def is_sweep(folder: Path) -> bool:
    return (folder / SWEEP_MANIFEST).is_file()


def claim_segment(record: Path) -> int:
    """Take the next free number. Making the folder is the claim, so two processes never get the same one."""
    record.mkdir(parents=True, exist_ok=True)
    segment = max(segment_numbers(record), default=0) + 1
    while True:
        try:
            segment_dir(record, segment).mkdir()
        except FileExistsError:
            segment += 1
        else:
            return segment


def timed_record() -> Path:
    return Path("cof_runs") / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"


def link_as_latest(record: Path) -> None:
    """`latest`, beside the record. Anything of that name but a link is the user's."""
    link = record.with_name("latest")
    if link.exists() and not link.is_symlink():
        return
    draft = link.with_name(f".{link.name}.{record.name}")
    draft.symlink_to(record.name, target_is_directory=True)
    try:
        draft.replace(link)
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
        draft.replace(path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise


def modified_s(file: IO[bytes]) -> float:
    return os.fstat(file.fileno()).st_mtime


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, json.dumps(value, default=str) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """The object in one of our files; empty where the file was never written."""
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}). Restore it from a copy, or remove it.") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} is damaged (not a JSON object). Restore it from a copy, or remove it.")
    return value


def find_record(path: Path, prefer: Callable[[Path], bool] | None = None) -> Path:
    """`path` itself, or the only record below it, or the only one of several that is preferred."""
    if not path.is_dir():
        problem = "is not a folder" if path.exists() else "does not exist"
        raise InputError(f"{path} {problem}. Give a run's record, such as lightning_logs/version_0/cof.")
    records = []
    for folder, subfolders, _ in os.walk(path):
        if any(_SEGMENT.fullmatch(name) for name in subfolders):
            records.append(Path(folder))
            subfolders.clear()
    if not records:
        raise InputError(f"There is no record in or below {path}. `cof run`, CofTimer() or cofrecord() writes one.")
    if len(records) > 1 and prefer and len(preferred := list(filter(prefer, records))) == 1:
        return preferred[0]
    if len(records) > 1:
        listed = "".join(f"\n  {record}" for record in sorted(records)[:_RECORDS_LISTED])
        more = "\n  ..." if len(records) > _RECORDS_LISTED else ""
        raise InputError(f"{path} holds {len(records)} records. Name one:{listed}{more}")
    return records[0]
