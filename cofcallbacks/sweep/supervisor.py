"""Runs one run, as a process of its own: `python -m cofcallbacks.sweep.supervisor`, with its orders on stdin.

It adopts the run's orphans, and outlives a launcher that is killed. So the run's whole tree ends in every case.
"""

import fcntl
import json
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from cofcallbacks.analysis.advice.sentences import Note
from cofcallbacks.analysis.advice.voice import Voice
from cofcallbacks.capture.child import Child
from cofcallbacks.capture.processes import adopt_orphans, end_descendants, reap_orphans
from cofcallbacks.capture.session import ENDED_AS_STUCK, Session
from cofcallbacks.schema import STATUSES
from cofcallbacks.schema.status import Status
from cofcallbacks.schema.sweep import Result
from cofcallbacks.store import paths
from cofcallbacks.store.reader import Segment
from cofcallbacks.sweep import folder
from cofcallbacks.sweep.attempt import measured, read_segments
from cofcallbacks.sweep.cpu_wait import CpuWait, lost_share
from cofcallbacks.sweep.plan import RunSpec
from cofcallbacks.sweep.source_log import SourceLog
from cofcallbacks.sweep.sources import digest_of_files

STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_OOM_SEARCH_LINES = 5
_LATE_SIGNAL_S = 2.0
_ALWAYS = [(0.0, math.inf)]


def start(spec: RunSpec, run: Path, env: dict[str, str], task: int = 0, umask: int = -1) -> "subprocess.Popen[bytes]":
    # In a session of its own, so that Ctrl-C reaches the launcher alone, which then stops each run in good order.
    command = [sys.executable, "-m", __name__]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, env=env, start_new_session=True, umask=umask)
    assert process.stdin
    with process.stdin as orders:
        orders.write(json.dumps([vars(spec), str(run.absolute()), task, os.getpid()]).encode())
    return process


def _program_changed(spec: RunSpec) -> bool:
    try:
        return digest_of_files(spec.program_files) != spec.program_digest
    except OSError:
        return True


def _watch(
    child: Child, session: Session, polls: Sequence[Callable[[], None]], spec: RunSpec, parent: int
) -> str | None:
    """Why the run must be ended, if it does not end by itself."""
    deadline_s = time.monotonic() + (spec.timeout_s or math.inf)

    def why_stop(received: signal.struct_siginfo | None) -> str | None:
        if received or os.getppid() != parent:
            return "interrupted"
        if time.monotonic() > deadline_s:
            return "timeout"
        return "stuck" if session.why_stuck() else None

    return child.watch(STOPS, [*polls, lambda: reap_orphans([child.pid])], why_stop)


def _periods(segments: Sequence[Segment]) -> list[tuple[float, float]]:
    """When the figures were taken. Others may load the machine at any other time."""
    periods = [
        (start_s, start_s + max(status.elapsed_s for status in segment.statuses.values()))
        for segment in measured(segments)
        if segment.statuses and (start_s := segment.start_s)
    ]
    return periods or _ALWAYS


def _trained_apart(segments: Sequence[Segment], tasks: int) -> str | None:
    largest = max((segment for segment in segments if segment.trained), key=lambda segment: segment.ranks, default=None)
    if largest is None or largest.ranks >= tasks:
        return None
    voice = Voice(largest.manifest.framework if largest.manifest else None, {})
    return f"its {tasks} Slurm tasks did not train together. {voice.say([Note.NO_PROCESS_GROUP])}"


def _run(spec: RunSpec, run: Path, task: int, parent: int) -> Result:
    if _program_changed(spec):
        return {"status": "pending", "error": "the program's file has changed since the sweep began"}
    log_path = folder.task_file(run, "log.txt", task)
    earlier = max(paths.segment_numbers(run), default=0)
    words = [*spec.command, *spec.env.values(), *spec.scripts.values()]
    sources = SourceLog(folder.task_file(run, ".opened", task), spec.cwd, run.parent, words)
    # The other tasks of a Slurm job are no strangers. Those on this node descend from the same slurmstepd.
    tasks = int(os.environ.get("SLURM_NTASKS", 1))
    waits = CpuWait(psutil.Process(parent).ppid() if tasks > 1 else os.getpid())
    env = {"PYTHONUNBUFFERED": "1", **os.environ, **spec.env, **sources.env}
    session = Session(
        spec.command, env, spec.providers, run, end_stuck=spec.end_stuck, stuck_after_s=spec.stuck_after_s
    )
    with folder.open_private(log_path, "ab") as log:
        from_byte = log.tell()
        try:
            child = Child(session.command, session.env, spec.cwd, log)
        except OSError as error:
            session.discard()
            sources.finish()
            return {"status": "failed", "error": f"{session.command[0]} could not be started ({error.strerror})"}
    try:
        first_here = tasks == 1 or os.environ.get("SLURM_LOCALID") == "0"
        polls = [session.tick, sources.poll, *([waits.poll] if first_here else [])]
        stop = _watch(child, session, polls, spec, parent)
    finally:
        session.stop_clock()
        end_descendants()
    endings: dict[str | None, tuple[Status, str]] = {
        "timeout": ("interrupted", f"it ran for over timeout_s, {spec.timeout_s or 0:g} s"),
        "interrupted": ("interrupted", "the sweep was stopped"),
        "stuck": ENDED_AS_STUCK,
    }
    tail = folder.log_tail(log_path, _OOM_SEARCH_LINES, from_byte)
    number, outcome, _ = session.finish(child, endings.get(stop), tail)
    result: Result = {"exit_code": outcome.exit_code, "duration_s": outcome.duration_s or 0.0, "segment": number}
    result["segments"] = [each for each in paths.segment_numbers(run) if each > earlier]
    segments = read_segments(run, result)
    # A script may catch its training's error and still exit with 0.
    ranks = [rank for segment in segments for rank in segment.statuses.values()]
    said = [rank.status for rank in ranks if rank.status != "unfinished"]
    status = stop or max([outcome.status, *said], key=STATUSES.index)
    # Slurm signals all of a job's processes, and the command may be gone before the signal reaches us.
    if not stop and status != "completed" and signal.sigtimedwait(STOPS, _LATE_SIGNAL_S * (status == "interrupted")):
        status = "interrupted"
    elif not stop and status == "interrupted":
        status = "failed"  # Not by us, so a resume would not know better than to run it for ever.
    reason = outcome.error or (None if status == "completed" else "the training stopped on an error")
    if status == "stuck":
        reason = session.why_stuck()
    elif status == "completed" and (reason := _trained_apart(segments, tasks)):
        status = "failed"
    result["sources"] = [sources.finish(any(segment.trained for segment in segments))]
    result["lost_share"] = lost_share(waits.intervals, _periods(segments))
    result["lost_share_of_run"] = lost_share(waits.intervals, _ALWAYS)
    return {"status": status, "error": reason, **result, "log": log_path.name, "log_from_byte": from_byte}


def main() -> None:
    fields, run_name, task, parent = json.load(sys.stdin)
    spec, run = RunSpec(**fields), Path(run_name)
    adopt_orphans()
    with folder.task_file(run, ".lock", task).open("w") as lock:
        # The supervisor of a killed launcher may still be ending this run, or may just have finished it.
        fcntl.flock(lock, fcntl.LOCK_EX)
        earlier = folder.task_file(run, "result.json", task)
        if not earlier.exists() or folder.read_attempt(run)["status"] in folder.UNFINISHED:
            folder.write_result(run, _run(spec, run, task, parent), task)


if __name__ == "__main__":
    main()
    os._exit(0)  # Every file is closed, and the next run need not wait for the interpreter to tidy up.
