"""How a segment ended: the worst of what its ranks and its launcher say, and which rank was the cause."""

import re

from cofcallbacks.analysis.live import DEAD, liveness
from cofcallbacks.analysis.summary_types import Failure, LaterFailure, Live
from cofcallbacks.analysis.wording import some
from cofcallbacks.schema import STATUSES
from cofcallbacks.store import paths
from cofcallbacks.store.reader import Segment, read_segment
from cofcallbacks.store.silence import flush_interval_s, last_seen_s

# How gloo, NCCL and the group's store say that another rank is gone. A user's own connection can be reset too.
_PEER_IS_GONE = re.compile(
    r"gloo.*(by peer|broken pipe|socket \w* ?closed)|ncclRemoteError|remote process exited|DistNetworkError",
    re.IGNORECASE,
)
_NO_LAST_WORD = "stopped without raising an error, as after kill -9 or a crash"
# Hosts' clocks differ, and a busy disk holds a status back.
_CLOCKS_DIFFER_S = 5.0


def status_of(segment: Segment) -> str:
    statuses = [status.status for status in segment.statuses.values()]
    if segment.launcher:
        statuses.append(segment.launcher.status)
    if segment.missing_ranks or not statuses:
        statuses.append("unfinished")
    return str(max(statuses, key=STATUSES.index))


def _first_silent(segment: Segment, before_s: float = float("inf")) -> list[int]:
    """The ranks that may have been the first to die. A status is up to one interval older than the death."""
    seen_s = {rank: time_s for rank, time_s in last_seen_s(segment).items() if time_s < before_s}
    until_s = min(seen_s.values(), default=0.0) + flush_interval_s(segment)
    return [rank for rank, time_s in seen_s.items() if time_s <= until_s]


def _silent_failure(segment: Segment, suspects: list[int], error: str) -> Failure:
    """Where the suspects last stood. Of several, none is named."""
    statuses = [segment.statuses.get(rank) for rank in suspects]
    steps = {status.step if status else None for status in statuses}
    phases = {status.phase if status else None for status in statuses}
    return {
        "rank": suspects[0] if len(suspects) == 1 else None,
        "step": steps.pop() if len(steps) == 1 else None,
        "phase": phases.pop() if len(phases) == 1 else None,
        "error": error,
        "traceback": None,
    }


def _blame_a_silent_rank(segment: Segment, witness: int, seen: str, suspects: list[int]) -> Failure:
    named = f"{'Rank' if len(suspects) == 1 else 'One of the ranks'} {some(list(map(str, suspects)), ', ', 8)}"
    return _silent_failure(segment, suspects, f"{named} {_NO_LAST_WORD}. Rank {witness} then got {seen}")


def failure_of(segment: Segment) -> Failure | None:
    """The first rank to fail. The others only lose their connection to it, or are stopped by the launcher."""
    failures = {rank: status.failure for rank, status in segment.statuses.items() if status.failure}
    if not failures:
        # A signal can cut a rank short while it words its error.
        if mute := [rank for rank, status in segment.statuses.items() if status.status in ("failed", "oom")]:
            lost = f"Rank {mute[0]} raised an error, whose text was not recorded. Look in the job's own output"
            return _silent_failure(segment, [mute[0], *_first_silent(segment)], lost)
        error = segment.launcher.error if segment.launcher else None
        return _silent_failure(segment, _first_silent(segment), error) if error else None
    times_s = {rank: failure.time_s or 0.0 for rank, failure in failures.items()}
    in_order = sorted(failures, key=lambda rank: times_s[rank])
    cut_off = [rank for rank in in_order if _PEER_IS_GONE.search(failures[rank].error)]
    causes = [rank for rank in in_order if rank not in cut_off and segment.statuses[rank].status != "interrupted"]
    first = max(causes, key=lambda rank: STATUSES.index(segment.statuses[rank].status), default=in_order[0])
    if not causes:
        if cut_off:
            witness, before_s = cut_off[0], times_s[cut_off[0]] + _CLOCKS_DIFFER_S
        else:  # A signal to the whole job also ends some ranks without a word, so it takes a clear lead.
            witness, before_s = first, times_s[first] - flush_interval_s(segment) - _CLOCKS_DIFFER_S
        if suspects := _first_silent(segment, before_s) or (segment.missing_ranks if cut_off else []):
            return _blame_a_silent_rank(segment, witness, failures[witness].error, suspects)
    cause = failures[first]
    return {"rank": first, "step": cause.step, "phase": cause.phase, "error": cause.error, "traceback": cause.traceback}


def later_outcomes(segment: Segment) -> tuple[LaterFailure | None, int | None, Live | None]:
    """The latest segment after this one that failed; the latest that has not ended, and how it stands."""
    unfinished_live = None
    record, unfinished = segment.path.parent, None
    for number in reversed([number for number in paths.segment_numbers(record) if number > segment.number]):
        later = read_segment(record, number)
        status, live = status_of(later), liveness(later).live
        death = _silent_failure(later, _first_silent(later), f"It {_NO_LAST_WORD}") if live == DEAD else None
        if status != "completed" and (failure := failure_of(later) or death):
            stage = later.manifest.stage if later.manifest else None
            return {"segment": number, "stage": stage, "status": status, **failure}, unfinished, unfinished_live
        if status == "unfinished" and not unfinished:
            unfinished, unfinished_live = number, live
    return None, unfinished, unfinished_live
