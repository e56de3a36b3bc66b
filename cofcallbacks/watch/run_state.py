"""One record, looked at again and again."""

import contextlib
import math
from dataclasses import dataclass
from pathlib import Path

from cofcallbacks.analysis.findings import hang_finding
from cofcallbacks.analysis.following import Following
from cofcallbacks.analysis.live import DEAD, RUNNING, STUCK, liveness, progress
from cofcallbacks.analysis.outcome import failure_of, status_of
from cofcallbacks.analysis.summary_types import Failure, Live, Progress, RankNow, Summary, WordedFinding
from cofcallbacks.devices.process import state_of
from cofcallbacks.schema import MIB
from cofcallbacks.schema.live import SILENT, STOPPED
from cofcallbacks.store import paths
from cofcallbacks.store.reader import Segment, main_segment, read_segment
from cofcallbacks.watch import gauges
from cofcallbacks.watch.background import Background

# Tables of this size are read in about a second.
_WAITED_FOR_BYTES = 100 * MIB
# Until the next segment: of the same process, as a test after a fit; and of a new one, as under torchrun.
_NEXT_CALL_S, _RESTART_S = 10.0, 60.0


@dataclass(frozen=True)
class RunState:
    segment: Segment
    segments: int
    status: str
    live: Live | None
    progress: Progress | None
    now: list[RankNow]
    failure: Failure | None
    findings: list[WordedFinding]
    # The latest that the background has read, and why there is none, or none that reaches to the end.
    summary: Summary | None
    why_not_all_findings: str | None
    memory: dict[int, gauges.MemoryNow]
    power: gauges.Power | None
    trends: gauges.Trends
    patience_s: float | None


def newest_segment(record: Path) -> Segment | None:
    """That has been written to. A folder is claimed a moment before that."""
    segments = (read_segment(record, number) for number in reversed(paths.segment_numbers(record)))
    return next((segment for segment in segments if segment.statuses or segment.launchers or segment.damaged), None)


def hang_of(segment: Segment, live: Live | None, now: list[RankNow]) -> list[WordedFinding]:
    is_in_trouble = live in (STUCK, DEAD) or any(each["state"] in (DEAD, STOPPED, SILENT) for each in now)
    return [found] if is_in_trouble and (found := hang_finding(segment)) else []


def _table_bytes(segment: Segment) -> int:
    with contextlib.suppress(OSError):
        return sum(file.stat().st_size for file in segment.path.glob("*/*.jsonl"))
    return 0


def _patience_s(segment: Segment, status: str) -> float:
    """For a segment that has ended or died."""
    variables = segment.manifest.environment.get("variables", {}) if segment.manifest else {}
    if status in ("unfinished", "interrupted") and "SLURM_JOB_ID" in variables:
        return math.inf  # A job that is requeued may wait for hours.
    if segment.launchers:
        return 0.0
    if status != "completed" or any(each.launched for each in segment.statuses.values()):
        return _RESTART_S
    has_gone = all(each.beat and state_of(each.beat.process) == "gone" for each in segment.statuses.values())
    return 0.0 if has_gone else _NEXT_CALL_S


class RunFollower:
    """`number` is None for whichever segment is the newest."""

    def __init__(self, record: Path, number: int | None) -> None:
        self._record, self._number = record, number
        following = Following(record)
        # It is asked for a segment's number, and told whether that has ended.
        self._reader: Background[tuple[int, bool], Summary] = Background(lambda asked: following.run(asked[0]).summary)

    def state(self, is_last: bool) -> RunState | None:
        if (segment := self._segment()) is None:
            return None
        (live, now), status = liveness(segment), status_of(segment)
        is_over = live in (None, DEAD)
        summary, why_not = self._summary(segment, is_over, is_last)
        findings = summary["findings"] if summary else []
        if live or why_not:  # A hang comes and goes faster than the background reads.
            findings = [*hang_of(segment, live, now), *(each for each in findings if each["kind"] != "hang")]
        writing = {each["rank"] for each in now if each["state"] not in (DEAD, STOPPED, SILENT)}
        return RunState(
            segment=segment,
            segments=len(paths.segment_numbers(self._record)),
            status=status,
            live=live,
            progress=progress(segment, live),
            now=now,
            failure=summary["failure"] if summary and is_over and not why_not else failure_of(segment),
            findings=findings,
            summary=summary,
            why_not_all_findings=why_not,
            memory=gauges.memory_by_rank(segment),
            power=gauges.power(segment, writing) if live in (RUNNING, STUCK) else None,
            trends=gauges.trends(segment),
            patience_s=None if not is_over else 0.0 if self._number else _patience_s(segment, status),
        )

    def close(self) -> None:
        self._reader.close()

    def _segment(self) -> Segment | None:
        if self._number is not None:
            named = read_segment(self._record, self._number)
            return named if named.statuses or named.launchers or named.damaged else None
        newest = newest_segment(self._record)
        # After a test that went well, the training is what one wants to see, as in `cof read`.
        if newest and not newest.trained and status_of(newest) == "completed":
            return main_segment(self._record)
        return newest

    def _summary(self, segment: Segment, is_over: bool, is_last: bool) -> tuple[Summary | None, str | None]:
        reader, question, why_not = self._reader, (segment.number, is_over), "the record is still being read"
        if not is_last:
            reader.keep_up(question, hurries_if_new=True)
        elif _table_bytes(segment) <= _WAITED_FOR_BYTES:
            reader.wait_for(question)
        else:
            why_not = "the record is too long to wait for; `cof read` has them all"
        if reader.answered is None or reader.answered[0] != segment.number:
            return None, why_not
        if reader.problem:
            return None, f"the record could not be read ({reader.problem})"
        return reader.answer, None if reader.answered == question else why_not
