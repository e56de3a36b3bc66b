"""Whether a segment is running, stuck or dead, and where each rank stands. It reads statuses only, so it is quick."""

import math
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from cofcallbacks.analysis.summary_types import Live, Progress, RankNow
from cofcallbacks.devices.process import state_of
from cofcallbacks.schema import STATUSES
from cofcallbacks.schema.live import SILENT, STOPPED
from cofcallbacks.store import paths, silence
from cofcallbacks.store.reader import Segment, read_segment
from cofcallbacks.store.waits import is_stuck, standings

RUNNING, STUCK, DEAD = "running", "stuck", "dead"
# Of a rank only, which may also be silent or stopped. One that waits is held up by another's work.
WAITING, ENDED = "waiting", "ended"


class Liveness(NamedTuple):
    live: Live | None
    # The laggard first. Empty once the segment has ended.
    now: list[RankNow]


def listen(segments: Iterable[Segment]) -> None:
    """For asking about many. Those from other machines take up to 2 s, and so take that together."""
    silence.listen(segment for segment in segments if not _is_over(segment))


def _is_over(segment: Segment) -> bool:
    beats = [segment.statuses[rank].beat for rank in silence.last_seen_s(segment)]
    return bool(segment.launchers) or all(beat and state_of(beat.process) == "gone" for beat in beats)


def _states(segment: Segment, silent_s: dict[int, float]) -> tuple[dict[int, str], bool]:
    """Of the ranks without an ending, and whether the job is stuck."""
    alive, dead = standings(segment, silent_s, state_of, silence.is_a_copy(segment))
    states = dict.fromkeys(silent_s, RUNNING) | dict.fromkeys(dead, DEAD)
    in_time = [each for each in alive.values() if not each.is_overdue]
    stuck = {rank for rank, standing in alive.items() if is_stuck(standing, in_time)}
    for rank, standing in alive.items():
        if standing.is_stopped or standing.is_silent:
            states[rank] = STOPPED if standing.is_stopped else SILENT
        elif standing.is_overdue:
            states[rank] = STUCK if rank in stuck else WAITING
    return states, bool(stuck)


def liveness(segment: Segment) -> Liveness:
    if segment.launchers:
        return Liveness(None, [])
    listen([segment])
    silent_s = silence.silence_s(segment)
    states, is_hung = _states(segment, silent_s)
    lives = any(state != DEAD for state in states.values())
    worst = max((status.status for status in segment.statuses.values()), key=STATUSES.index, default=None)
    if not lives and (not states or worst != "unfinished"):
        return Liveness(None, [])
    if lives and not any(status.beat for status in segment.statuses.values()):
        return Liveness(None, [])  # In format 1, a rank that hangs writes as one that runs.
    now: list[RankNow] = []
    for rank, status in segment.statuses.items():
        beat, state = status.beat, states.get(rank, ENDED)
        # A dead rank's phase ended with it.
        more_s = silent_s[rank] if state in (SILENT, STOPPED) else 0.0
        now.append(
            {
                "rank": rank,
                "host": beat.process.host if beat else None,
                "pid": beat.process.pid if beat else None,
                "step": status.step,
                "phase": status.phase,
                "since_s": beat.since_s + more_s if beat else None,
                "state": state,
                "silent_s": silent_s.get(rank),
            }
        )
    order = (DEAD, STOPPED, SILENT, STUCK, RUNNING, WAITING, ENDED)
    now.sort(key=lambda each: (order.index(each["state"]), each["step"], -(each["since_s"] or 0.0)))
    return Liveness("dead" if not lives else "stuck" if is_hung else "running", now)


def is_alive(record: Path) -> bool:
    return liveness(read_segment(record, paths.segment_numbers(record)[-1])).live in (RUNNING, STUCK)


def progress(segment: Segment, live: Live | None) -> Progress | None:
    """None where no rank said how it goes, as in format 1. Only a job that is running has a time left."""
    paces = [status.pace for status in segment.statuses.values() if status.pace]
    if not paces:
        return None
    manifest = segment.manifest
    data_ranks = (manifest.data_ranks if manifest else None) or segment.ranks

    def rate_per_s(rates: list[float | None]) -> float | None:
        return None if None in rates else fmean(rate or 0.0 for rate in rates) * data_ranks

    losses = [pace.loss for pace in paces if pace.loss is not None]
    loss = sum(losses) / len(losses) if losses else None
    # The freshest: rank 0 writes most often.
    first = paces[0]
    return {
        "step": first.steps_before + first.steps_done,
        "total_steps": None if first.total_steps is None else first.steps_before + first.total_steps,
        "eta_s": first.eta_s if live == RUNNING else None,
        "step_s": first.step_s,
        "samples_per_s": rate_per_s([pace.samples_per_s for pace in paces]),
        "tokens_per_s": rate_per_s([pace.tokens_per_s for pace in paces]),
        "loss": loss if loss is None or math.isfinite(loss) else str(loss),
    }
