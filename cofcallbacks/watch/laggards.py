"""The order of the ranks on the screen."""

from statistics import median_low
from typing import NamedTuple

from cofcallbacks.analysis.live import ENDED, RUNNING, WAITING
from cofcallbacks.analysis.summary_types import RankNow
from cofcallbacks.schema import BACKWARD, FORWARD, FORWARD_BACKWARD
from cofcallbacks.store.reader import Segment

# A smaller lead is noise, and would shuffle the rows at each refresh.
_LATE_SHARE_OF_STEP = 0.1
# Ranks wait for one another in these. A delay in an earlier phase is the cause of such a wait.
_WAITED_IN = {FORWARD: 1, BACKWARD: 2, FORWARD_BACKWARD: 2}


class Lag(NamedTuple):
    """How much longer a rank's recent steps spent in a phase than the median rank's."""

    phase: str
    extra_s: float


def lags(segment: Segment) -> dict[int, Lag]:
    by_rank = {rank: each.pace.phase_s for rank, each in segment.statuses.items() if each.pace and each.pace.phase_s}
    if len(by_rank) < 2:
        return {}
    steps_s = {rank: sum(phase_s.values()) for rank, phase_s in by_rank.items()}
    usual_step_s = median_low(steps_s.values())
    least_s = _LATE_SHARE_OF_STEP * usual_step_s
    found: list[tuple[int, int, Lag]] = []
    for phase in set().union(*by_rank.values()):
        usual_s = median_low(phase_s.get(phase, 0.0) for phase_s in by_rank.values())
        for rank, phase_s in by_rank.items():
            # One whose whole step is longer has not been waiting for the others.
            turn = 0 if steps_s[rank] - usual_step_s > least_s else _WAITED_IN.get(phase, 0)
            if (extra_s := phase_s.get(phase, 0.0) - usual_s) > least_s and turn < _WAITED_IN[BACKWARD]:
                found.append((turn, rank, Lag(phase, extra_s)))
    first = min((turn for turn, _, _ in found), default=0)
    return {rank: lag for turn, rank, lag in sorted(found, key=lambda each: each[2].extra_s) if turn == first}


def laggard_first(now: list[RankNow], late: dict[int, Lag], blamed: int | None) -> list[RankNow]:
    """Ranks write at different moments, so the steps of those that run well say nothing of who is behind."""

    def place(each: RankNow) -> tuple[bool, int, float]:
        rank, state = each["rank"], each["state"]
        if state != RUNNING:
            return rank != blamed, {WAITING: 3, ENDED: 4}.get(state, 0), 0.0
        return (rank != blamed, 1, -late[rank].extra_s) if rank in late else (rank != blamed, 2, rank)

    return sorted(now, key=place)
