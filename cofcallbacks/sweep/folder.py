"""A sweep's folder. docs/sweep.md describes the layout."""

import fcntl
import functools
import os
import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cofcallbacks.errors import InputError
from cofcallbacks.masking import known_secrets, mask, mask_command
from cofcallbacks.schema import FORMAT, KIB
from cofcallbacks.store import paths
from cofcallbacks.sweep.plan import Plan, RunSpec

MANIFEST = "sweep.json"
SUMMARY = "summary.csv"

# Best first.
STATUSES = ("completed", "pending", "interrupted", "timeout", "failed", "oom")
FAILURES = STATUSES[3:]

_TAIL_BYTES = 16 * KIB


def run_dir(folder: Path, run_id: str) -> Path:
    return folder / "runs" / run_id


def task_file(run: Path, name: str, task: int) -> Path:
    """Under Slurm a run may have several tasks, and no file has two writers."""
    path = run / name
    return path.with_stem(f"{path.stem}-{task}") if task else path


@contextmanager
def sole_launcher(folder: Path) -> Iterator[None]:
    """The kernel drops the lock when its holder dies, so none is ever stale."""
    if (folder / SUMMARY).exists() and not is_sweep(folder):
        raise InputError(f"{folder} holds a {SUMMARY} that no sweep wrote. Choose another folder with -o.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("w")
    except OSError as error:
        raise InputError(f"{folder} cannot hold a sweep ({error.strerror}). Choose another folder with -o.") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another cof-sweep is running in {folder}. Wait for it, or choose another -o.") from None
        yield


def write_manifest(folder: Path, plan: Plan) -> None:
    """It names the runs of today's grid and program. Any others stay on disk, and out of the ranking."""
    read_manifest(folder)
    configurations: dict[str, dict[str, Any]] = {}
    for run in plan.runs:
        entry = configurations.setdefault(run.configuration, {"parameters": mask(run.parameters), "runs": []})
        entry["runs"].append(run.id)
    paths.write_json(folder / MANIFEST, {"format": FORMAT, "metric": plan.metric, "configurations": configurations})


def read_manifest(folder: Path) -> dict[str, Any]:
    manifest = paths.read_json(folder / MANIFEST)
    if manifest.get("format", FORMAT) not in range(1, FORMAT + 1):
        raise InputError(f"{folder} has format {manifest['format']}, newer than this cofcallbacks reads. Upgrade it.")
    return manifest


def is_sweep(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


@functools.cache
def _inherited_secrets() -> set[str]:
    """`${envvar:NAME}` may put these anywhere in a command."""
    return known_secrets([], os.environ)


def shown_command(spec: RunSpec) -> list[str]:
    return mask_command(spec.command, known_secrets([], spec.parameters | spec.env) | _inherited_secrets())


def prepare_run(run: Path, spec: RunSpec) -> None:
    run.mkdir(parents=True, exist_ok=True)
    for name, text in spec.scripts.items():
        paths.write_atomically(run / name, text)
    config = {"id": spec.id, "repeat": spec.repeat, "parameters": mask(spec.parameters), "env": mask(spec.env)}
    config |= {"command": shown_command(spec), "program_digest": spec.program_digest}
    paths.write_json(run / "config.json", config)


def read_result(run: Path) -> dict[str, Any]:
    results = [paths.read_json(path) for path in sorted(run.glob("result*.json"), reverse=True)]
    return max(results, key=lambda result: STATUSES.index(result["status"]), default={"status": "pending"})


def write_result(run: Path, result: dict[str, Any], task: int = 0) -> None:
    paths.write_json(task_file(run, "result.json", task), {**result, "ended_s": time.time()})


def forget_result(run: Path) -> None:
    """The attempt's segments and its part of the log stay."""
    for path in run.glob("result*.json"):
        path.unlink()


def log_tail(log: Path, lines: int, from_byte: int = 0) -> str:
    if not log.exists():
        return ""
    with log.open("rb") as file:
        file.seek(max(from_byte, log.stat().st_size - _TAIL_BYTES))
        text = file.read().decode("utf-8", "replace")
    # Of a progress bar, only its last state.
    shown = (line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))
    return "\n".join([line for line in shown if line.strip()][-lines:])


def append_history(folder: Path, spec: RunSpec, event: str) -> None:
    line = f"[cof-sweep {time.strftime('%Y-%m-%d %H:%M:%S')}] {spec.id} {event}: {shlex.join(shown_command(spec))}"
    with (folder / "history.cof").open("a", encoding="utf-8") as history:
        history.write(line.replace("\n", "\\n") + "\n")
