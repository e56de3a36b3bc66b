"""The asking side of `cof profile`: find the running segment, leave each rank a request, and wait for the answers."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from cofcallbacks.analysis import live
from cofcallbacks.errors import CofError, InputError
from cofcallbacks.schema.requests import Answer, Request, RequestFacts
from cofcallbacks.schema.status import RECORDING
from cofcallbacks.store import paths, requests, silence
from cofcallbacks.store.reader import Segment, read_segment

_LOOK_INTERVAL_S = 0.2
# Until every rank has a request: the age of the status that it was planned from, the rank's next flush, and a reserve.
_LEAD_FLUSHES = 3
_QUIET_S = 3.0
# A loop does not announce its end. After so long outside it, no further step is expected.
_OUTSIDE_THE_LOOP_S = 10.0

Say = Callable[[str], None]


class NotRunning(CofError):
    """The job is stuck or dead."""

    exit_status = 3


def _segment_to_ask(record: Path, number: int | None) -> Segment:
    """The newest that is alive, and a training before an evaluation that one of its hooks has started."""
    numbers = paths.segment_numbers(record)
    if number is not None and number not in numbers:
        raise InputError(f"{record} has no segment {number}. It has: {', '.join(map(str, numbers))}.")
    segments = [read_segment(record, each) for each in reversed(numbers) if number in (None, each)]
    live.listen(segments)
    alive = [segment for segment in segments if live.liveness(segment).live in (live.RUNNING, live.STUCK)]
    trainings = [segment for segment in alive if segment.manifest and segment.manifest.stage == "fit"]
    return (trainings or alive or segments)[0]


def _why_no_steps(segment: Segment) -> str | None:
    statuses = list(segment.statuses.values())
    if all(
        s.pace and s.pace.steps_done == s.pace.total_steps and s.beat and s.beat.since_s > _QUIET_S for s in statuses
    ):
        return f"it has made all its {statuses[0].step:,} steps, and makes no more"
    if all(s.beat and s.beat.limit_s is None and s.beat.idle_s > _OUTSIDE_THE_LOOP_S for s in statuses):
        return f"it makes no more steps: after step {statuses[0].step:,} it left its loop, or stopped in a debugger"
    return None


def _check(segment: Segment, ranks: list[int]) -> None:
    """Raises where these ranks will never answer."""
    if not segment.statuses and not segment.launchers and time.time() - segment.path.stat().st_mtime < _QUIET_S:
        return  # It has only just begun.
    state, now = live.liveness(segment)
    if state is None:
        if any(RECORDING in status.unmeasured for status in segment.statuses.values()):
            raise CofError("The job is no longer recorded, so it cannot be profiled. `cof read` says why.")
        raise CofError("The job has ended, so there is no step to profile. `cof read` shows what it recorded.")
    place = f"rank {now[0]['rank']} was last in step {now[0]['step']:,} ({now[0]['phase']})"
    if state == live.DEAD:
        raise NotRunning(f"The job is dead, or this is a copy of its record: {place}. It cannot be profiled.")
    if state == live.STUCK:
        raise NotRunning(f"The job is stuck, so no step can be profiled: {place}. `cof read` says where.")
    if dead := [each["rank"] for each in now if each["state"] == live.DEAD and each["rank"] in ranks]:
        raise NotRunning(f"Rank {dead[0]} is dead, so the job cannot be profiled.")
    if why := _why_no_steps(segment):
        raise CofError(f"The job cannot be profiled: {why}.")


def _answer_of(segment: Segment, rank: int, number: int) -> Answer | None:
    status = segment.statuses.get(rank)
    if status is None:
        return None
    if (facts := status.facts_of(RequestFacts)) is None:
        return Answer(number, why_not="it was started with an older cofcallbacks, or with no callback that listens")
    if answer := next((each for each in facts.answers if each.request == number), None):
        return None if status.record_failure else answer  # Its rows may still be on their way.
    return Answer(number, why_not=facts.why_closed) if facts.why_closed else None


def shared_first_step(segment: Segment, steps: int) -> int | None:
    """One that every rank reaches only after it has heard of the request. None while their pace is not known."""
    if segment.ranks == 1:
        return 0
    paces = [status.pace for status in segment.statuses.values() if status.pace and status.pace.step_s]
    if not paces:
        return None
    lead_s = _LEAD_FLUSHES * silence.flush_interval_s(segment)
    # One step may be under way, and a window stands by for one.
    first = max(pace.steps_done + math.ceil(lead_s / (pace.step_s or math.inf)) for pace in paces) + 3
    return min(first, paces[0].total_steps - steps + 1) if paces[0].total_steps else first


class _Asking:
    def __init__(self, segment: Segment, number: int, say: Say, timeout_s: float | None) -> None:
        self._segment, self._number, self._say, self._timeout_s = segment, number, say, timeout_s
        self._started_s = time.monotonic()
        self._has_told = False
        self.answers: dict[int, Answer] = {}

    def looks(self) -> Iterator[Segment]:
        """For as long as a rank has yet to answer."""
        while True:
            before_s = time.process_time()
            segment = read_segment(self._segment.path.parent, self._segment.number)
            if not segment.path.is_dir():
                raise CofError(f"{segment.path} has been deleted.")
            found = {rank: _answer_of(segment, rank, self._number) for rank in segment.statuses}
            self.answers = {rank: answer for rank, answer in found.items() if answer}
            if found and len(self.answers) == len(found):
                return
            self._check(segment, [rank for rank in found if rank not in self.answers])
            yield segment
            self._tell_of_delay(segment)
            time.sleep(max(_LOOK_INTERVAL_S, 4 * (time.process_time() - before_s)))

    def _check(self, segment: Segment, ranks: list[int]) -> None:
        _check(segment, ranks)
        for rank, status in segment.statuses.items():
            if status.record_failure and time.monotonic() - self._started_s > _OUTSIDE_THE_LOOP_S:
                raise CofError(f"Rank {rank} cannot write to its record ({status.record_failure}).")

    def _tell_of_delay(self, segment: Segment) -> None:
        waited_s = time.monotonic() - self._started_s
        status = next((each for rank, each in segment.statuses.items() if rank not in self.answers), None)
        place = f"in {status.phase}, at step {status.step:,}" if status else "starting"
        if self._timeout_s and waited_s > self._timeout_s:
            raise CofError(f"No profile came within {self._timeout_s:g} s. The job is {place}.")
        if not self._has_told and status and status.beat and min(waited_s, status.beat.since_s) > _QUIET_S:
            self._has_told = True
            self._say(f"The job is {place}. Still waiting; Ctrl-C leaves the job alone.")


@contextlib.contextmanager
def _writing(record: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CofError(
            f"{record} cannot be written ({error.strerror}), and a job is asked through its record's folder. "
            "Run this as the job's user, on a machine that may write there."
        ) from None


def ask(
    record: Path, segment_number: int | None, steps: int, timeout_s: float | None, say: Say
) -> tuple[Segment, dict[int, Answer]]:
    """The segment that was asked, and each rank's answer."""
    segment = _segment_to_ask(record, segment_number)
    _check(segment, list(segment.statuses))
    with contextlib.ExitStack() as stack:
        with _writing(record):
            turn = requests.turn(segment.path, lambda: say("Another `cof profile` is under way. Waiting for it."))
            number = stack.enter_context(turn)
        asking, asked = _Asking(segment, number, say, timeout_s), set[int]()
        first_step = None
        for now in asking.looks():
            if first_step is None:
                if (first_step := shared_first_step(now, steps)) is None:
                    continue
                say(f"Profiling {steps} step{'s' * (steps > 1)} of segment {segment.number}.")
            for rank in now.statuses.keys() - asked:
                part = paths.rank_dir(segment.path, rank)
                stack.callback(requests.withdraw, part)
                with _writing(record):
                    requests.put(part, Request(number, steps, first_step))
                asked.add(rank)
        return segment, asking.answers
