"""Says, once, that memory will run out before the run's last step.

A reader sees how a rise ended. Here it is still going on, and may yet be a cache that fills or an epoch's outputs.
So the less is known of it, the more of the free memory it must have taken.
"""

import math
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from cofcallbacks.analysis.growth import lasting_rise
from cofcallbacks.analysis.wording import duration, size
from cofcallbacks.devices.host_memory import host_use_bytes
from cofcallbacks.devices.memory import MemoryReading
from cofcallbacks.errors import log
from cofcallbacks.masking import mask_text
from cofcallbacks.recording.probe import Context
from cofcallbacks.schema.facts import MemoryFacts
from cofcallbacks.schema.holders import Holder, culprit
from cofcallbacks.schema.live import Pace
from cofcallbacks.store.writer import Place

# Each scale has so many points, and each point stands for so many of the scale before. The last spans 4 million.
_POINTS, _COARSER, _SCALES = 64, 4, 9
_POINTS_LEAST = 4
_FALL_SHARE_MOST = 0.05
# It is judged whenever its highest level has risen by this share of the limit, and so 200 times at most.
_JUDGED_EVERY_SHARE = 0.005
# Of the memory that was free: with an owner and known epochs; without; and where a rise is short, or may be an epoch's.
_TAKEN_SURE, _TAKEN_LIKELY, _TAKEN_DOUBTFUL = 0.02, 0.1, 1 / 3
_SHORT_STEPS = 100
_CROWD_SAID_FROM = 1.5
# Where the run's end is not known.
_SOON_S = 3600.0
_SPOKEN = "leak-said"


class _Point(NamedTuple):
    step: int
    level_bytes: int
    highest_bytes: int
    # The process's, within steps too.
    peak_bytes: int
    # How many had begun, and the last step of this one.
    epochs: int
    epoch_end: int | None


class _Use(NamedTuple):
    step: int
    own_bytes: int
    # Of all who share the limit: on the host, the other ranks and the loaders' workers too.
    all_bytes: int


class _Leak(NamedTuple):
    step_bytes: float
    # How many times as fast the use of all grows.
    crowd: float
    from_step: int
    out_step: int
    holder: Holder | None


class _Levels:
    """One series, at several scales. A coarse point is the lowest of its stretch, which shows a leak under a zigzag."""

    def __init__(self, on_host: bool, limit_bytes: int) -> None:
        self.on_host, self.limit_bytes = on_host, limit_bytes
        self.highest_bytes = self.judged_bytes = 0
        self.scales: list[deque[_Point]] = [deque(maxlen=_POINTS) for _ in range(_SCALES)]
        self.by_epoch: deque[_Point] = deque(maxlen=_POINTS)
        # One for each time that it was judged.
        self.uses: list[_Use] = []
        self._count = 0

    def add(self, step: int, level_bytes: int, peak_bytes: int, epochs: int, epoch_end: int | None) -> bool:
        """Whether it is due to be judged."""
        self.highest_bytes, self._count = max(self.highest_bytes, level_bytes), self._count + 1
        self.scales[0].append(now := _Point(step, level_bytes, self.highest_bytes, peak_bytes, epochs, epoch_end))
        if not self.by_epoch or self.by_epoch[-1].epochs != epochs:
            self.by_epoch.append(now)
        elif level_bytes < self.by_epoch[-1].level_bytes:
            self.by_epoch[-1] = now
        for scale in range(1, _SCALES):
            if self._count % _COARSER**scale:
                break
            stretch = (self.scales[scale - 1][at] for at in range(-_COARSER, 0))
            self.scales[scale].append(min(stretch, key=lambda point: point.level_bytes))
        if self.highest_bytes < self.judged_bytes + _JUDGED_EVERY_SHARE * self.limit_bytes:
            return False
        self.judged_bytes = self.highest_bytes
        return self._count >= _POINTS_LEAST


def _crowd(uses: Sequence[_Use], from_step: int, ranks: int) -> float | None:
    """None until that can be told. Other programs come and go, so it is kept within what the ranks can explain."""
    if ranks == 1:
        return 1.0
    first, last = next(use for use in uses if use.step >= from_step), uses[-1]
    if last.own_bytes <= first.own_bytes:
        return None
    return min(ranks, max(1.0, (last.all_bytes - first.all_bytes) / (last.own_bytes - first.own_bytes)))


def _epoch_end(context: Context, step: int) -> int | None:
    if planned := context.job.plan.epoch_steps:
        return math.ceil(step / planned) * planned
    starts = context.pacer.epoch_starts
    return end if len(starts) == 2 and (end := 2 * starts[1] - starts[0]) >= step else None


def _share_needed(rising: Sequence[_Point], leak: _Leak, step: int) -> float:
    """Infinite for a rise that the epoch's end may well stop."""
    early, late = (
        next(point for point in reversed(rising) if point.step <= leak.from_step + share * (step - leak.from_step))
        for share in (0.25, 0.9)
    )
    has_outlasted_an_epoch = late.epochs > early.epochs
    if not has_outlasted_an_epoch and late.epoch_end is not None and leak.out_step > late.epoch_end:
        return math.inf
    knows_epochs = has_outlasted_an_epoch or late.epoch_end is not None
    if step - leak.from_step < _SHORT_STEPS or (late.epochs and not knows_epochs):
        return _TAKEN_DOUBTFUL
    return _TAKEN_SURE if leak.holder and knows_epochs else _TAKEN_LIKELY


def _will_rest(holder: Holder | None, room_bytes: float) -> bool:
    """A container with a greatest length, which it has the room to reach."""
    return holder is not None and holder.items_most is not None and holder.items_most * holder.item_bytes < room_bytes


def _is_before_the_end(pace: Pace, step: int, out_step: int) -> bool:
    left_s = None if pace.step_s is None else (out_step - step) * pace.step_s
    if pace.total_steps is not None:
        return out_step < pace.total_steps
    return left_s is not None and left_s < (_SOON_S if pace.eta_s is None else pace.eta_s)


def _say_if_first(text: str, place: Place) -> None:
    """Ranks run the same code, and hundreds would each print the line."""
    try:
        (place.part.parent / _SPOKEN).touch(exist_ok=False)
    except FileExistsError:
        return
    except OSError:  # Better twice than never.
        pass
    log.warning(text)


class LeakAlarm:
    def __init__(self, facts: MemoryFacts, on_device: bool) -> None:
        self._facts = facts
        self._allocated = _Levels(not on_device, facts.limit_bytes or 0)
        self._resident = _Levels(True, facts.host_limit_bytes or 0)
        self._has_spoken = False

    def rested(self, context: Context, reading: MemoryReading, step: int, holders: Sequence[Holder]) -> None:
        """With each reading between two steps."""
        self._allocated.limit_bytes = self._facts.limit_bytes or 0  # It grows when the process takes another GPU.
        epoch = context.pacer.epochs, _epoch_end(context, step)
        for levels, level_bytes, peak_bytes in (
            (self._allocated, reading.ma_bytes, self._facts.peak_bytes or 0),
            (self._resident, reading.rss_bytes, 0),
        ):
            if self._has_spoken or not levels.limit_bytes or not levels.add(step, level_bytes, peak_bytes, *epoch):
                continue
            with context.cost.timed():
                all_bytes = host_use_bytes() if levels.on_host else level_bytes
                levels.uses.append(_Use(step, level_bytes, all_bytes))
                used_bytes = max(level_bytes, reading.rss_bytes * levels.on_host)
                ranks = context.job.ranks if levels.on_host else 1
                series = (*levels.scales, levels.by_epoch)
                leaks = (self._leak(levels, points, used_bytes, ranks, holders) for points in series)
                leak = min(filter(None, leaks), key=lambda leak: leak.out_step, default=None)
                if leak and _is_before_the_end(pace := context.pacer.read(), step, leak.out_step):
                    self._say(context, levels, leak, pace, step)

    def _leak(
        self, levels: _Levels, points: deque[_Point], used_bytes: int, ranks: int, holders: Sequence[Holder]
    ) -> _Leak | None:
        if len(points) < _POINTS_LEAST:
            return None
        steps, levels_bytes = np.array([point[:2] for point in points], float).T
        if (rise := lasting_rise(steps, levels_bytes, _POINTS_LEAST)) is None:
            return None
        if (crowd := _crowd(levels.uses, rise.from_step, ranks)) is None:
            return None
        step, _, all_bytes = levels.uses[-1]
        rising = [point for point in points if point.step >= rise.from_step]
        # The teeth of a zigzag are steeper than the leak beneath them, which coarser points will show.
        levels_bytes = levels_bytes[-len(rising) :]
        if (np.maximum.accumulate(levels_bytes) - levels_bytes).max() > _FALL_SHARE_MOST * rise.grown_bytes:
            return None
        # Memory that was reached and freed before is no growth.
        grown_bytes = int(crowd * (levels.highest_bytes - rising[0].highest_bytes))
        # It is a step's peak that runs out. One from before the rise may be that of loading the model.
        peak_bytes = levels.scales[0][-1].peak_bytes
        in_step_bytes = max(0, peak_bytes - used_bytes) if peak_bytes > rising[0].peak_bytes else 0
        used_bytes = max(used_bytes, all_bytes) + int(crowd * in_step_bytes)
        free_bytes = max(0, levels.limit_bytes - used_bytes)
        holder = culprit([each for each in holders if each.step >= rise.from_step], levels.on_host)
        leak = _Leak(rise.step_bytes, crowd, rise.from_step, step + int(free_bytes / crowd / rise.step_bytes), holder)
        if _will_rest(holder, (grown_bytes + free_bytes) / crowd):
            return None
        return leak if grown_bytes > _share_needed(rising, leak, step) * (grown_bytes + free_bytes) else None

    def _say(self, context: Context, levels: _Levels, leak: _Leak, pace: Pace, step: int) -> None:
        self._has_spoken, job = True, context.job
        text = (
            f"cofcallbacks: memory leak{f' on rank {job.rank}' * (job.ranks > 1)}: "
            f"{'host' if levels.on_host else 'device'} memory grows by {size(leak.step_bytes)} a step"
        )
        if leak.crowd >= _CROWD_SAID_FROM:
            text += f", and by {size(leak.crowd * leak.step_bytes)} over all ranks on its host"
        text += f". At that rate its {size(levels.limit_bytes)} run out by about step {leak.out_step:,}"
        text += f" of {pace.total_steps:,}" if pace.total_steps else ""
        text += f", in {duration((leak.out_step - step) * pace.step_s)}." if pace.step_s else "."
        if holder := leak.holder:
            parts = ", ".join(f"`{part}`" for part in holder.parts)
            text += mask_text(f" `{holder.owner}` holds it{parts and f', in {parts}'}.")
        text += " Training goes on."
        if job.ranks > 1:
            context.out.save(partial(_say_if_first, text))
        else:
            log.warning(text)
