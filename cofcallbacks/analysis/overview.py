"""The records below a folder, each in a few words."""

import os
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypedDict

import duckdb

from cofcallbacks.analysis.live import listen
from cofcallbacks.analysis.run import Run
from cofcallbacks.errors import CofError
from cofcallbacks.store import paths

DAMAGED = "damaged"
# What a damaged record can raise.
READING_ERRORS = (CofError, OSError, ValueError, KeyError, TypeError, duckdb.Error)
_SKIPPED = (".git", "node_modules", "site-packages", "__pycache__")


class Listed(TypedDict):
    path: str
    # `run` or `sweep`.
    kind: str
    start_s: float | None
    command: str | None
    # The summary's `live` while there is one, and else its `status`.
    status: str
    steps: int | None
    restarts: int | None
    samples_per_s: float | None
    tokens_per_s: float | None
    step_s: float | None
    # The first one's kind.
    finding: str | None
    # Of a sweep: how many runs have each status.
    runs: dict[str, int] | None
    error: str | None


def blank(path: Path, kind: str, error: Exception | None = None) -> Listed:
    return {
        "path": str(path),
        "kind": kind,
        "start_s": None,
        "command": None,
        "status": DAMAGED,
        "steps": None,
        "restarts": None,
        "samples_per_s": None,
        "tokens_per_s": None,
        "step_s": None,
        "finding": None,
        "runs": None,
        "error": None if error is None else str(error),
    }


def records_and_sweeps(folder: Path) -> Iterator[Path]:
    """Links are followed, since runs often lie on another disk. Each is given once, by its own name if it can be."""
    seen: set[Path] = set()
    tops = [folder]
    for top in tops:
        for name, subfolders, _ in os.walk(top):
            path = Path(name)
            is_new = path.resolve() not in seen
            seen.add(path.resolve())
            has_segments = any(each.startswith("segment-") for each in subfolders) and paths.segment_numbers(path)
            if is_found := has_segments or os.path.isfile(path / paths.SWEEP_MANIFEST):  # noqa: PTH113  (It never raises.)
                yield from [path] * is_new
            subfolders[:] = [] if is_found or not is_new else sorted(set(subfolders).difference(_SKIPPED))
            links = (path / each for each in subfolders if os.path.islink(path / each))  # noqa: PTH114
            tops += [link for link in links if not folder.resolve().is_relative_to(link.resolve())]


def _listed(path: Path, run: Run) -> Listed:
    summary = run.summary
    job, later = summary["job"], summary["later_failure"]
    command = (summary["launcher"] or {}).get("command") or summary["environment"].get("command")
    failure = later or summary["failure"]
    status = summary["live"] or summary["status"]
    if later:  # One without an ending is a failure only once it is dead.
        status = "dead" if later["status"] == "unfinished" else later["status"]
    elif summary["later_unfinished"]:
        status = Run(run.path, summary["later_unfinished"]).summary["live"] or "unfinished"
    elif not run.rows.segment.manifest and not run.rows.segment.statuses:
        status = DAMAGED
    elif status == "completed" and not summary["complete"]:
        status = "incomplete"
    return blank(path, "run") | {
        "start_s": run.rows.segment.start_s,
        "command": shlex.join(command) if command else None,
        "status": status,
        "steps": (job and job["steps"]) or summary["steps"],
        "restarts": job["restarts"] if job else None,
        "samples_per_s": summary["samples_per_s"],
        "tokens_per_s": summary["tokens_per_s"],
        "step_s": summary["step_s"]["mean"] if summary["step_s"] else None,
        "finding": summary["findings"][0]["kind"] if summary["findings"] else None,
        "error": failure["error"] if failure else summary["unmeasured"].get("rows"),
    }


def list_records(records: Sequence[Path]) -> Iterator[Listed]:
    runs: dict[Path, Run] = {}
    for path in records:
        try:
            runs[path] = Run(path.absolute())
        except READING_ERRORS as error:
            yield blank(path, "run", error)
    listen(run.rows.segment for run in runs.values())
    for path in list(runs):
        run = runs.pop(path)  # So that only one record's rows are held at a time.
        try:
            # Opened anew where it may be running: the records before it may have taken a while.
            yield _listed(path, run if run.rows.segment.launchers else Run(run.path))
        except READING_ERRORS as error:
            yield blank(path, "run", error)
