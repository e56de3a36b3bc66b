"""A sweep's folder. docs/sweep.md describes the layout."""

import fcntl
import functools
import os
import re
import shlex
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, cast

from cofcallbacks.errors import InputError
from cofcallbacks.masking import known_secrets, mask, mask_command, mask_text
from cofcallbacks.schema import FORMAT, KIB
from cofcallbacks.schema.sweep import Configuration, Result, Seen, SweepManifest
from cofcallbacks.store import paths
from cofcallbacks.sweep.plan import Plan, RunSpec

SUMMARY = "summary.csv"
JOB = "job.json"
_HISTORY = "history.cof"
# The result of a disturbed run, while it runs again.
_ASIDE = "disturbed.json"

# Best first. Once one task of a stuck run is ended, the others fail for want of it.
STATUSES = ("completed", "pending", "stale", "incomplete", "interrupted", "timeout", "failed", "stuck", "oom")
UNFINISHED, FAILURES = STATUSES[1:5], STATUSES[5:]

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
    if (folder / SUMMARY).exists() and not paths.is_sweep(folder) and not (folder / _HISTORY).exists():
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


def write_manifest(folder: Path, plan: Plan, busy_limit: float, looked: Seen) -> None:
    """It names the runs of today's grid and program. Any others stay on disk, and out of the ranking."""
    read_manifest(folder)
    configurations: dict[str, Configuration] = {}
    for run in plan.runs:
        entry = configurations.setdefault(run.configuration, {"parameters": mask(run.parameters), "runs": []})
        entry["runs"].append(run.id)
    manifest: SweepManifest = {"format": FORMAT, "metric": plan.metric, "busy_limit": busy_limit, "looked": looked}
    paths.write_json(folder / paths.SWEEP_MANIFEST, manifest | {"configurations": configurations})


def read_manifest(folder: Path) -> SweepManifest:
    manifest = paths.read_json(folder / paths.SWEEP_MANIFEST)
    if manifest.get("format", FORMAT) not in range(1, FORMAT + 1):
        raise InputError(f"{folder} has format {manifest['format']}, newer than this cofcallbacks reads. Upgrade it.")
    return cast(SweepManifest, manifest)


@functools.cache
def _inherited_secrets() -> set[str]:
    """`${envvar:NAME}` may put these anywhere in a command."""
    return known_secrets([], os.environ)


def shown_command(spec: RunSpec) -> list[str]:
    return mask_command(spec.command, known_secrets([], spec.parameters | spec.env) | _inherited_secrets())


def open_private(path: Path, mode: str) -> IO[bytes]:
    """For what may hold a credential. The mode is set before anything is written."""
    file = open(path, mode, opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
    with suppress(PermissionError):  # Some network file systems have no modes.
        os.fchmod(file.fileno(), 0o600)
    return file


def secrets_in_shell(lines: Iterable[str]) -> set[str]:
    words = [word for line in lines for word in re.sub(r"['\";]", "", line).split()]
    return {secret for secret in known_secrets(words, {}) if not secret.startswith("$")}


def _write_script(path: Path, text: str) -> None:
    path.unlink(missing_ok=True)  # A shell may still be reading it.
    with open_private(path, "wb") as script:
        script.write(text.encode("utf-8", "backslashreplace"))


def mask_scripts(run: Path, spec: RunSpec) -> None:
    """A template's own credentials stay in its scripts only for as long as the run needs them."""
    for name, text in spec.scripts.items():
        if run.exists() and (masked := mask_text(text, secrets_in_shell([text]))) != text:
            _write_script(run / name, masked)


def prepare_run(run: Path, spec: RunSpec) -> None:
    run.mkdir(parents=True, exist_ok=True)
    for name, text in spec.scripts.items():
        _write_script(run / name, text)
    config = {"id": spec.id, "repeat": spec.repeat, "parameters": mask(spec.parameters), "env": mask(spec.env)}
    config |= {"command": shown_command(spec), "program_digest": spec.program_digest}
    paths.write_json(run / "config.json", config)


def _read_result_file(path: Path) -> Result:
    try:
        result = paths.read_json(path)
    except (InputError, OSError):
        result = {}
    needed = {"ended_s", "duration_s", "segment"} if result.get("status") == "completed" else {"ended_s"}
    if result.get("status") in STATUSES and needed <= result.keys():
        return cast(Result, result)
    return {"status": "incomplete", "error": f"its {path.name} is damaged"}


def _highest(shares: Iterable[float | None]) -> float | None:
    return max((share for share in shares if share is not None), default=None)


def read_attempt(run: Path) -> Result:
    """The result of the latest start: that of its worst task, with what all its tasks saw."""
    tasks = [_read_result_file(path) for path in sorted(run.glob("result*.json"), reverse=True)]
    result = max(tasks, key=lambda task: STATUSES.index(task["status"]), default=Result(status="pending")).copy()
    if "sources" in result:
        result["sources"] = [sources for task in tasks for sources in task.get("sources", ())]
        result["segments"] = sorted({number for task in tasks for number in task.get("segments", ())})
        result["lost_share"] = _highest(task.get("lost_share") for task in tasks)
        result["lost_share_of_run"] = _highest(task.get("lost_share_of_run") for task in tasks)
    return result


def read_result(run: Path) -> Result:
    """Of a run that was disturbed and ran again, the quieter start counts."""
    latest = read_attempt(run)
    if not (run / _ASIDE).exists() or (earlier := _read_result_file(run / _ASIDE))["status"] != "completed":
        return latest
    if latest["status"] == "completed":
        return min(latest, earlier, key=lambda result: result.get("lost_share") or 0.0)
    return latest if latest["status"] in FAILURES else earlier


def set_result_aside(run: Path) -> None:
    """Makes room for another start of a run that has completed, and loses nothing if that start is cut short."""
    if (result := read_result(run))["status"] == "completed":
        paths.write_json(run / _ASIDE, result)
        forget_attempt(run)


def write_result(run: Path, result: Result, task: int = 0) -> None:
    paths.write_json(task_file(run, "result.json", task), {**result, "ended_s": time.time()})


def forget_attempt(run: Path) -> None:
    """Its segments and its part of the log stay."""
    for path in run.glob("result*.json"):
        path.unlink()


def forget_result(run: Path) -> None:
    forget_attempt(run)
    for name in (_ASIDE, JOB):
        (run / name).unlink(missing_ok=True)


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
    with (folder / _HISTORY).open("a", encoding="utf-8") as history:
        history.write(line.replace("\n", "\\n") + "\n")
