"""For how long each rank has written nothing, whatever the clock of the machine that asks."""

import contextlib
import time
from collections.abc import Iterable
from pathlib import Path

from cofcallbacks.schema.status import RECORDING
from cofcallbacks.store import paths
from cofcallbacks.store.reader import Segment

_DEAD_AFTER_S = 30.0
_FORMAT_1_FLUSH_INTERVAL_S = 0.5
_SILENT_FLUSHES = 6
_CLOCKS_AGREE_S = 1.0
# Rank 0 writes twice a second.
_LISTEN_S, _LOOK_S = 2.0, 0.05

# By segment that was listened to: our clock less the job's, or the newest heartbeat where no newer one came.
_offsets_s: dict[Path, float] = {}
_unanswered: dict[Path, float] = {}


def flush_interval_s(segment: Segment) -> float:
    intervals_s = (status.flush_interval_s or _FORMAT_1_FLUSH_INTERVAL_S for status in segment.statuses.values())
    return float(max(intervals_s, default=_FORMAT_1_FLUSH_INTERVAL_S))


def silent_from_s(segment: Segment) -> float:
    return _SILENT_FLUSHES * flush_interval_s(segment)


def dead_from_s(segment: Segment) -> float:
    """Where its process cannot be looked at, a rank that has been silent for this long is dead."""
    return _DEAD_AFTER_S + flush_interval_s(segment)


def last_seen_s(segment: Segment) -> dict[int, float]:
    """When each rank without an ending last wrote, by its own clock. One that we no longer record goes unseen."""
    return {
        rank: status.time_s or (segment.start_s or 0.0) + status.elapsed_s
        for rank, status in segment.statuses.items()
        if status.status == "unfinished" and RECORDING not in status.unmeasured
    }


def is_a_copy(segment: Segment) -> bool:
    with contextlib.suppress(OSError):
        for rank, status in segment.statuses.items():
            if status.beat and status.beat.inode:
                return paths.rank_dir(segment.path, rank).stat().st_ino != status.beat.inode
    return True


def _written_s(segment: Segment) -> dict[int, float]:
    """By the file system's clock, which the ranks share even where their own clocks differ."""
    written_s = {}
    for rank in last_seen_s(segment):
        with contextlib.suppress(OSError), (paths.rank_dir(segment.path, rank) / paths.STATUS).open("rb") as file:
            written_s[rank] = paths.modified_s(file)  # Opened, or NFS would answer from its cache.
    return written_s


def _newest_s(segment: Segment) -> float:
    """The heartbeat that was written last. Another may have a later time, from a clock that is ahead."""
    older_s = behind_s(segment)
    return last_seen_s(segment)[min(older_s, key=lambda rank: older_s[rank])]


def _age_s(segment: Segment) -> float:
    return segment.read_s - _offsets_s.get(segment.path, 0.0) - _newest_s(segment)


def _is_in_doubt(segment: Segment) -> bool:
    if not any(segment.statuses[rank].beat for rank in last_seen_s(segment)):
        return False
    is_fresh = -_CLOCKS_AGREE_S <= _age_s(segment) <= silent_from_s(segment)
    return not is_fresh and _unanswered.get(segment.path) != _newest_s(segment)


def listen(segments: Iterable[Segment]) -> None:
    """A heartbeat that is not fresh may be a dead job's, or come from another clock. Only a newer one tells which.

    This waits for up to 2 s, once for all of them.
    """
    waiting = {segment.path: segment for segment in segments if _is_in_doubt(segment)}
    before = {path: _written_s(segment) for path, segment in waiting.items()}
    deadline_s = time.monotonic() + _LISTEN_S
    while waiting and time.monotonic() < deadline_s:
        time.sleep(_LOOK_S)
        for path, segment in list(waiting.items()):
            if _written_s(segment) != before[path]:
                _offsets_s[path] = segment.read_s - _newest_s(segment)
                _unanswered.pop(path, None)
                del waiting[path]
    _unanswered.update({path: _newest_s(segment) for path, segment in waiting.items()})


def last_written_s(segment: Segment) -> dict[int, float]:
    """For comparing ranks. A copy's files have the time of the copying, so there it is by the ranks' own clocks."""
    if not is_a_copy(segment):
        return segment.written_s
    return {rank: status.time_s or 0.0 for rank, status in segment.statuses.items()} | last_seen_s(segment)


def behind_s(segment: Segment) -> dict[int, float]:
    """Of the ranks without an ending: how much older each one's heartbeat is than the newest."""
    written_s = last_written_s(segment)
    times_s = {rank: written_s[rank] for rank in last_seen_s(segment)}
    newest_s = max(times_s.values(), default=0.0)
    return {rank: newest_s - time_s for rank, time_s in times_s.items()}


def silence_s(segment: Segment) -> dict[int, float]:
    """By rank without an ending, as of when the segment was read. Call `listen` first."""
    if not last_seen_s(segment):
        return {}
    age_s = _age_s(segment)
    if age_s < -_CLOCKS_AGREE_S:  # From the future, and no newer one came.
        age_s = dead_from_s(segment) + _LISTEN_S
    return {rank: max(0.0, age_s) + older_s for rank, older_s in behind_s(segment).items()}
