"""Compares the ranks of a stuck job, and picks those that the others wait for."""

from collections import defaultdict
from collections.abc import Sequence

from cofcallbacks.analysis.advice.on_hangs import Evidence, Remedy
from cofcallbacks.analysis.live import DEAD, ENDED, RUNNING, STUCK, WAITING
from cofcallbacks.analysis.standstill import Stand
from cofcallbacks.schema import BACKWARD, FORWARD, FORWARD_BACKWARD, OPTIMIZER
from cofcallbacks.schema.live import COLLECTIVE, DEVICE, LOADER, SILENT, STOPPED

_MODELS_PHASES = (FORWARD, BACKWARD, FORWARD_BACKWARD, OPTIMIZER)
# A collective that has come this often is part of the loop.
_USUAL_FROM = 3

# The ranks at fault, what is said of them, and the remedy.
Verdict = tuple[Sequence[Stand], Evidence, Remedy]


def waits_for_others(stand: Stand) -> bool:
    return stand.state in (STUCK, WAITING) and stand.doing == COLLECTIVE


def _is_usual(stand: Stand) -> bool:
    return stand.collective is not None and stand.collective.like_it_here >= _USUAL_FROM


def _has_a_line(stand: Stand) -> bool:
    return bool(stand.thread and stand.thread.file)


def _kind(stand: Stand) -> object:
    if each := stand.collective:
        return each.group, each.number, each.op, each.bytes
    # Without the Flight Recorder, only their places tell them apart.
    return stand.thread and (stand.thread.file, stand.thread.line)


def _odd_ones(waiting: Sequence[Stand]) -> Verdict:
    """All wait in collectives. The fewest that differ are at fault, and of as many, those that left their routine."""
    kinds: dict[object, list[Stand]] = defaultdict(list)
    for stand in waiting:
        kinds[_kind(stand)].append(stand)
    groups = [alike[0].collective and alike[0].collective.group for alike in kinds.values()]
    # Those of another group only wait for ranks that are held up in this one.
    rivals = [alike for alike, group in zip(kinds.values(), groups, strict=True) if groups.count(group) > 1]

    def oddness(alike: list[Stand]) -> tuple[int, bool, bool, int]:
        first = alike[0]
        return (
            len(alike),
            _is_usual(first),
            first.phase in _MODELS_PHASES,
            first.collective.like_it_here if first.collective else 0,
        )

    if len(kinds) == 1:
        return waiting, Evidence.ALL_WAIT, Remedy.CHECK_THE_NETWORK
    odd = min(rivals or kinds.values(), key=oddness)
    rest, own = [stand for stand in waiting if stand not in odd], odd[0].collective
    is_ahead = odd[0].step > rest[0].step
    # A call that the trainer makes by itself cannot be left out, so there the user's call is the one too many.
    may_be_left_out = _is_usual(rest[0]) and (_has_a_line(rest[0]) or not _has_a_line(odd[0]))
    has_skipped = own and not _is_usual(odd[0]) and own.like_it >= _USUAL_FROM and (is_ahead or may_be_left_out)
    return odd, Evidence.SKIPPED if has_skipped else Evidence.ENTERED_ANOTHER, Remedy.SAME_COLLECTIVES


def verdict_on(ranks: Sequence[Stand]) -> Verdict:
    overdue = [stand for stand in ranks if stand.state in (STUCK, WAITING)]
    waiting, last_step = (
        [stand for stand in ranks if waits_for_others(stand)],
        max((s.step for s in overdue), default=0),
    )
    tests: list[Verdict] = [
        ([s for s in ranks if s.state == DEAD], Evidence.DIED, Remedy.FIND_THE_KILLER),
        ([s for s in ranks if s.state == STOPPED], Evidence.STOPPED, Remedy.CONTINUE),
        ([s for s in ranks if s.state == SILENT], Evidence.SILENT, Remedy.LOOK_FROM_OUTSIDE),
        ([s for s in overdue if s.doing == LOADER], Evidence.IN_LOADER, Remedy.MEND_LOADING),
        ([s for s in overdue if s.doing not in (COLLECTIVE, DEVICE)], Evidence.STANDS, Remedy.MEND_THE_LINE),
        ([s for s in overdue if s.doing == DEVICE], Evidence.ON_DEVICE, Remedy.CHECK_THE_DEVICE),
        ([s for s in ranks if s.state == ENDED], Evidence.ENDED, Remedy.SAME_STEPS),
        ([s for s in ranks if s.state == RUNNING and s.step > last_step], Evidence.WENT_AHEAD, Remedy.SAME_COLLECTIVES),
    ]
    return next((verdict for verdict in tests if verdict[0]), None) or _odd_ones(waiting)
