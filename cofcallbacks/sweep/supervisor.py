"""Runs one run, as a process of its own: `python -m cofcallbacks.sweep.supervisor`, with its orders on stdin.

It adopts the run's orphans, and outlives a launcher that is killed. So the run's whole tree ends in every case.
"""

import fcntl
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from cofcallbacks.capture.processes import adopt_orphans, end_descendants, reap_orphans, signals_while_running
from cofcallbacks.capture.session import Session
from cofcallbacks.schema import STATUSES
from cofcallbacks.store.reader import read_segment
from cofcallbacks.sweep import folder
from cofcallbacks.sweep.plan import RunSpec, digest_of_files

_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_OOM_SEARCH_LINES = 5
_LATE_SIGNAL_S = 2.0


def start(spec: RunSpec, run: Path, env: dict[str, str], task: int = 0) -> "subprocess.Popen[bytes]":
    # In a session of its own, so that Ctrl-C reaches the launcher alone, which then stops each run in good order.
    process = subprocess.Popen([sys.executable, "-m", __name__], stdin=subprocess.PIPE, env=env, start_new_session=True)
    assert process.stdin
    with process.stdin as orders:
        orders.write(json.dumps([vars(spec), str(run.absolute()), task, os.getpid()]).encode())
    return process


def _program_changed(spec: RunSpec) -> bool:
    try:
        return digest_of_files(spec.program_files) != spec.program_digest
    except OSError:
        return True


def _watch(process: "subprocess.Popen[bytes]", session: Session, spec: RunSpec, parent: int) -> str | None:
    """Why the run must be ended, if it does not end by itself."""
    started_s = time.monotonic()
    for received in signals_while_running(process, _STOPS):
        session.tick()
        reap_orphans([process.pid])
        if process.poll() is not None and not received:
            break
        if received or os.getppid() != parent:
            return "interrupted"
        if spec.timeout_s and time.monotonic() - started_s > spec.timeout_s:
            return "timeout"
    return None


def _run(spec: RunSpec, run: Path, task: int, parent: int) -> dict[str, Any]:
    if _program_changed(spec):
        return {"status": "pending", "error": "the program's file has changed since the sweep began"}
    log_path = folder.task_file(run, "log.txt", task)
    session = Session(spec.command, {"PYTHONUNBUFFERED": "1", **os.environ, **spec.env}, spec.providers, run)
    with log_path.open("ab") as log:
        from_byte = log.tell()
        try:
            process = subprocess.Popen(
                session.command, cwd=spec.cwd, env=session.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        except OSError as error:
            session.discard()
            return {"status": "failed", "error": f"{session.command[0]} could not be started ({error.strerror})"}
    try:
        stop = _watch(process, session, spec, parent)
    finally:
        session.stop_clock()
        end_descendants()
    reasons = {
        "timeout": f"it ran for over timeout_s, {spec.timeout_s or 0:g} s",
        "interrupted": "the sweep was stopped",
    }
    tail = folder.log_tail(log_path, _OOM_SEARCH_LINES, from_byte)
    outcome = session.finish(process.wait(), ("interrupted", reasons[stop]) if stop else None, tail)
    # A script may catch its trainer's error and still exit with 0.
    ranks = read_segment(run, outcome["segment"]).statuses.values()
    said = [rank["status"] for rank in ranks if rank["status"] != "unfinished"]
    status = stop or max([outcome["status"], *said], key=STATUSES.index)
    # Slurm signals all of a job's processes, and the command may be gone before the signal reaches us.
    if not stop and status != "completed" and signal.sigtimedwait(_STOPS, _LATE_SIGNAL_S * (status == "interrupted")):
        status = "interrupted"
    elif not stop and status == "interrupted":
        status = "failed"  # Not by us, so a resume would not know better than to run it for ever.
    reason = outcome["error"] or (None if status == "completed" else "the trainer stopped on an error")
    result = {key: outcome[key] for key in ("exit_code", "duration_s", "segment")}
    return {"status": status, "error": reason, **result, "log": log_path.name, "log_from_byte": from_byte}


def main() -> None:
    fields, run_name, task, parent = json.load(sys.stdin)
    spec, run = RunSpec(**fields), Path(run_name)
    adopt_orphans()
    with folder.task_file(run, ".lock", task).open("w") as lock:
        # The supervisor of a killed launcher may still be ending this run, or may just have finished it.
        fcntl.flock(lock, fcntl.LOCK_EX)
        earlier = folder.task_file(run, "result.json", task)
        if not earlier.exists() or folder.read_result(run)["status"] in ("pending", "interrupted"):
            folder.write_result(run, _run(spec, run, task, parent), task)


if __name__ == "__main__":
    main()
    os._exit(0)  # Every file is closed, and the next run need not wait for the interpreter to tidy up.
