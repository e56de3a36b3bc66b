"""A sweep's folder, looked at again and again."""

import contextlib
import fcntl
import heapq
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from cofcallbacks.analysis.live import DEAD, RUNNING, STUCK, listen, liveness, progress
from cofcallbacks.analysis.outcome import failure_of
from cofcallbacks.analysis.ranking import is_ours
from cofcallbacks.analysis.summary_types import Live, Progress, WordedFinding
from cofcallbacks.report.sweep_table import label, varied
from cofcallbacks.store import paths
from cofcallbacks.store.reader import Segment
from cofcallbacks.sweep import folder
from cofcallbacks.sweep.results import Results
from cofcallbacks.watch.background import Background
from cofcallbacks.watch.run_state import hang_of, newest_segment

DONE, FAILED, WAITING = "done", "failed", "waiting"


@dataclass
class SweepRun:
    id: str
    name: str
    # Done, failed or waiting; or, once started, running, stuck or dead.
    state: str = WAITING
    error: str | None = None
    # Until its end, or until now.
    duration_s: float | None = None
    is_queued: bool = False
    progress: Progress | None = None
    findings: list[WordedFinding] = field(default_factory=list)


class Best(NamedTuple):
    name: str
    parameters: dict[str, Any]
    metric: str
    value: float


class SweepState(NamedTuple):
    runs: list[SweepRun]
    status: str
    live: Live | None
    eta_s: float | None
    best: Best | None
    why_no_best: str | None


def time_left_s(runs: Sequence[SweepRun], slots: int) -> float | None:
    """A run that cannot say for itself is taken to last as long as the others. Each takes the first free slot."""
    going = [run for run in runs if run.state == RUNNING]
    if any(run.state == STUCK for run in runs):
        return None
    known_s = {run.id: eta_s for run in going if run.progress and (eta_s := run.progress["eta_s"]) is not None}
    durations_s = [run.duration_s for run in runs if run.state == DONE and run.duration_s is not None]
    durations_s = durations_s or [(run.duration_s or 0.0) + known_s[run.id] for run in going if run.id in known_s]
    if not durations_s or not slots:
        return None
    usual_s = fmean(durations_s)
    free_s = [known_s.get(run.id, max(0.0, usual_s - (run.duration_s or 0.0))) for run in going]
    free_s = sorted(free_s + [0.0] * (slots - len(going)))
    for _ in range(sum(run.state == WAITING for run in runs)):
        heapq.heapreplace(free_s, free_s[0] + usual_s)
    return max(free_s)


def _is_locked(place: Path) -> bool:
    """A launcher holds the lock in the sweep's folder, and a supervisor that in its run's."""
    try:
        with (place / ".lock").open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _modified_s(path: Path) -> float | None:
    with contextlib.suppress(OSError):
        return path.stat().st_mtime
    return None


class _Ranking:
    """In the background. It keeps the figures of the finished runs for as long as the manifest stays the same."""

    def __init__(self, output: Path) -> None:
        self._output = output
        self._results: dict[float | None, Results] = {}

    def best(self, asked: tuple[float | None, int]) -> Best | None:
        results = self._results.get(asked[0]) or Results(self._output)
        self._results = {asked[0]: results}
        ranked, metric = results.ranked(), results.metric["name"]
        if not ranked or ranked[0].rank is None or (value := ranked[0].mean(metric, not is_ours(metric))) is None:
            return None
        parameters = ranked[0].parameters
        return Best(label(parameters, varied([each.parameters for each in ranked])), parameters, metric, value)


class SweepFollower:
    def __init__(self, output: Path) -> None:
        self._output = output
        # It is told when the manifest was written, and how many runs have ended.
        self._ranking: Background[tuple[float | None, int], Best | None] = Background(_Ranking(output).best)
        self._manifest_s: float | None = None
        self._places: dict[str, tuple[str, Path]] = {}
        # With the time of its folder, which changes when its result does.
        self._ended: dict[str, tuple[float, SweepRun]] = {}
        self._slots = 0

    def state(self, is_last: bool) -> SweepState:
        self._read_manifest()
        found = [self._run(run_id, *place) for run_id, place in self._places.items()]
        listen(segment for _, segment in found if segment)
        for run, segment in found:
            if segment:
                _add_segment(run, segment)
        runs = [run for run, _ in found]
        states = {run.state for run in runs}
        self._slots = max(self._slots, sum(run.state in (RUNNING, STUCK) for run in runs))
        # The launcher's lock last: for the instant that we try it, no launcher could start.
        goes_on = RUNNING in states or any(run.is_queued for run in runs) or _is_locked(self._output)
        live: Live | None = "stuck" if STUCK in states else "running" if goes_on else "dead" if DEAD in states else None
        status = "interrupted" if WAITING in states else "failed" if FAILED in states else "completed"
        question = (self._manifest_s, sum(run.state in (DONE, FAILED) for run in runs))
        ranking = self._ranking
        if is_last:
            ranking.wait_for(question)
        elif ranking.answered != question or ranking.problem:
            ranking.keep_up(question)
        eta_s = time_left_s(runs, self._slots) if live == RUNNING else None
        return SweepState(runs, "unfinished" if live else status, live, eta_s, ranking.answer, ranking.problem)

    def close(self) -> None:
        self._ranking.close()

    def _read_manifest(self) -> None:
        if (modified_s := _modified_s(self._output / paths.SWEEP_MANIFEST)) in (self._manifest_s, None):
            return
        configurations = folder.read_manifest(self._output).get("configurations", {}).values()
        names = varied([each["parameters"] for each in configurations])
        self._manifest_s, self._ended, self._slots = modified_s, {}, 0
        self._places = {
            run_id: (
                (label(each["parameters"], names) or run_id) + f" (repeat {repeat})" * (repeat > 1),
                folder.run_dir(self._output, run_id),
            )
            for each in configurations
            for repeat, run_id in enumerate(each["runs"], 1)
        }

    def _run(self, run_id: str, name: str, place: Path) -> tuple[SweepRun, Segment | None]:
        """With the segment that it may be writing."""
        run = SweepRun(run_id, name)
        if (modified_s := _modified_s(place)) is None:
            return run, None
        if (ended := self._ended.get(run_id)) and ended[0] == modified_s:
            return ended[1], None
        # Before the result, or a run that ends in between would seem to wait.
        is_supervised = _is_locked(place)
        # A disturbed run has a result set aside, which counts unless it is running again.
        result = folder.read_attempt(place) if is_supervised else folder.read_result(place)
        if result["status"] not in folder.UNFINISHED:
            run.state = DONE if result["status"] == "completed" else FAILED
            run.duration_s, run.error = result.get("duration_s"), result.get("error")
            # The result has only the exit status.
            if (
                result["status"] in ("failed", "oom")
                and (last := newest_segment(place))
                and (cause := failure_of(last))
            ):
                run.error = cause["error"]
            if folder.read_attempt(place)["status"] == result["status"]:
                self._ended[run_id] = (modified_s, run)
            return run, None
        run.state = RUNNING if is_supervised else WAITING
        run.is_queued = not is_supervised and result["status"] == "pending" and (place / folder.JOB).exists()
        if (started_s := _modified_s(place / ".lock")) is None:
            return run, None
        run.duration_s = max(0.0, time.time() - started_s)
        segment = newest_segment(place) if is_supervised or result["status"] == "pending" else None
        is_this_starts = segment and max(segment.written_s.values(), default=0.0) >= started_s
        return run, segment if is_this_starts else None


def _add_segment(run: SweepRun, segment: Segment) -> None:
    """Not every file system shows a lock to other machines, so a heartbeat also tells that a run has started."""
    live, now = liveness(segment)
    if live:
        run.state, run.is_queued = live, False
        run.progress, run.findings = progress(segment, live), hang_of(segment, live, now)
