"""Which segments continue one another. docs/restarts.md gives the rules.

A training works that out as it begins, and writes it down. For a segment that did not, a reader does.
"""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from cofcallbacks.errors import InputError
from cofcallbacks.schema.origin import Link
from cofcallbacks.store import paths
from cofcallbacks.store.leg import Leg

# Hosts' clocks differ.
CLOCKS_DIFFER_S = 2.0
# A script may save once its trainer has returned, and a save in the background takes its time.
_LATE_SAVE_S = 600.0
# An optimizer does not count the steps that a gradient scaler skips: a few at first, and then one in 2,000.
_SKIPPED_FIRST, _SKIPPED_SHARE = 20, 0.001
_SLURM, _TORCHRUN = ("SLURM_JOB_ID", "SLURM_RESTART_COUNT"), ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")


class Start(NamedTuple):
    """What a training knows of itself as it begins."""

    # From the trainer or the script, or else from the optimizer.
    steps_before: int | None = None
    is_the_optimizers_count: bool = False
    # Whether the optimizer has stepped before. None for one that keeps no state.
    has_stepped: bool | None = None
    # When each file that it loaded was written, and whether a load would have been seen.
    loaded_s: Sequence[float] = ()
    sees_loads: bool = False


def _count(leg: Leg, scheduler: tuple[str, str]) -> int:
    text = str(leg.variables.get(scheduler[1], ""))
    return int(text) if text.isdecimal() else 0


def _shares_a_job(leg: Leg, other: Leg) -> bool:
    name = _SLURM[0] if _SLURM[0] in leg.variables else _TORCHRUN[0]
    return name in leg.variables and leg.variables[name] == other.variables.get(name)


def _is_a_later_start(leg: Leg, other: Leg) -> bool:
    """Of two in one job. Folds that run one after the other have the same counts."""
    if _count(leg, _SLURM) != _count(other, _SLURM):
        return _count(leg, _SLURM) > _count(other, _SLURM)
    is_one_torchrun = leg.variables.get(_TORCHRUN[0]) == other.variables.get(_TORCHRUN[0])
    return is_one_torchrun and _count(leg, _TORCHRUN) > _count(other, _TORCHRUN)


def _has_the_script_of(leg: Leg, other: Leg) -> bool:
    """A launcher's command has the interpreter first."""
    return not leg.command or leg.command[0] in (other.command if other.stage == "command" else other.command[:1])


def _has_the_command_of(leg: Leg, other: Leg) -> bool:
    """A resume may add arguments."""
    if not _has_the_script_of(leg, other):
        return False
    words = other.command[other.command.index(leg.command[0]) :] if leg.command else []
    return set(pairwise(words)) <= set(pairwise(leg.command))


def _ends_at(leg: Leg, job_step: int) -> bool:
    """Whether it saved that step, as far as its rows can tell. A loop may save once it has fetched the next batch."""
    if not leg.may_have_done(job_step):
        return False
    done = job_step - (leg.job_steps_before or 0)
    return done >= leg.steps or done in leg.saves or done + 1 in leg.saves


def _ran_at(leg: Leg, modified_s: float) -> bool:
    return leg.start_s <= leg.by_its_clock_s(modified_s) <= leg.end_s + _LATE_SAVE_S


def _saved_step(leg: Leg, modified_s: float) -> int | None:
    """How many of its steps were done in the save that wrote a file at that time."""
    time_s = leg.by_its_clock_s(modified_s)
    away_s = {done: max(save.start_s - time_s, time_s - save.end_s) for done, save in leg.saves.items()}
    nearest = min(away_s, key=lambda done: away_s[done], default=None)
    # The kernel's time for a file lags by up to one tick.
    return nearest if nearest is not None and away_s[nearest] <= 0.05 else None


def _only_writer(leg: Leg, writers: list[Leg]) -> Leg | None:
    """Of those that may have written a file. Where two ran side by side, its time does not tell them apart."""
    for chosen in (
        writers,
        [other for other in writers if other.record == leg.record],
        [other for other in writers if _has_the_command_of(leg, other)],
    ):
        if chosen and all(other.end_s <= chosen[-1].start_s for other in chosen[:-1]):
            return chosen[-1]
    return None


class Lineage:
    def __init__(self, record: Path, working_folder: str = "", nearby: Callable[[], Iterable[Path]] = tuple) -> None:
        """`nearby` gives other records in which a job may have begun. It is called only after a sign of a restart."""
        self._record, self._working_folder, self._nearby = record.resolve(), working_folder, nearby
        self._legs: dict[tuple[Path, int], Leg] = {}
        self._earlier: dict[Leg, list[Leg]] = {}

    def leg(self, number: int, record: Path | None = None) -> Leg:
        key = record or self._record, number
        if key not in self._legs:
            self._legs[key] = Leg(*key)
        return self._legs[key]

    def links(self, legs: Iterable[Leg]) -> tuple[Link, ...]:
        return tuple(Link(os.path.relpath(leg.record, self._record), leg.number, leg.start_s) for leg in legs)

    def job_of(self, number: int) -> list[Leg]:
        """With the later segments of this record that go on from it."""
        leg = self.leg(number)
        for later in reversed([each for each in paths.segment_numbers(self._record) if each > number]):
            if leg in self.earlier(self.leg(later)):
                return self._up_to(self.leg(later))
        return self._up_to(leg)

    def earlier(self, leg: Leg) -> list[Leg]:
        """The segments of its job before it, as far as they are still there."""
        if leg not in self._earlier:
            if leg.origin:
                self._earlier[leg] = [found for link in leg.origin.continues if (found := self._linked(leg, link))]
            elif leg.stage in ("fit", "command"):
                self._earlier[leg] = self.work_out(leg, Start(leg.job_steps_before) if leg.has_begun else None)[0]
            else:
                self._earlier[leg] = []
        return self._earlier[leg]

    def work_out(self, leg: Leg, start: Start | None) -> tuple[list[Leg], int | None]:
        """The earlier segments of its job, and the steps done before it. Without `start`, it has not begun to train."""
        restarted = self._restarted(leg)
        saver, steps_before = None, start.steps_before if start else None
        if start and steps_before:
            saver, steps_before = self._saver_of_step(leg, start, steps_before)
        elif start and steps_before is None:
            saver, steps_before = self._saver_of_file(leg, start) or self._unnamed_saver(leg, start, restarted)
        # One that completed was a fold, or has been run again as a whole.
        found = set(self._up_to(restarted) if restarted and not restarted.has_completed else [])
        if saver:
            found |= {*self._up_to(saver), *self._failed_since(saver, leg)}
        return [other for other in self._before(leg) if other in found] if found else [], steps_before

    def _up_to(self, leg: Leg) -> list[Leg]:
        return [*self.earlier(leg), leg]

    def _linked(self, leg: Leg, link: Link) -> Leg | None:
        with suppress(InputError, OSError):
            found = self.leg(link.segment, (leg.record / link.record).resolve())
            return found if found.segment.start_s == link.start_s else None
        return None

    @cached_property
    def _trainings(self) -> list[Leg]:
        """In the order of their starts, with those that they name in yet other records."""
        legs = []
        for record in dict.fromkeys([self._record, *(each.resolve() for each in self._nearby())]):
            for number in paths.segment_numbers(record):
                with suppress(InputError, OSError):  # Somebody else's, or of a newer format.
                    legs.append(self.leg(number, record))
        legs = [leg for leg in legs if leg.stage == "fit" or (leg.stage == "command" and not leg.has_completed)]
        named = (other for leg in legs if leg.origin for other in self.earlier(leg))
        return sorted({*legs, *named}, key=lambda leg: (leg.start_s, leg.number))

    def _before(self, leg: Leg) -> list[Leg]:
        """Within a record, the numbers give the order even where clocks differ."""
        before = [
            other
            for other in self._trainings
            if (other.number < leg.number if other.record == leg.record else other.start_s < leg.start_s)
        ]
        return sorted(before, key=lambda other: other.number) if len({o.record for o in before}) == 1 else before

    def _ran_here_before(self, leg: Leg, other: Leg) -> bool:
        is_in_the_folder = not other.origin or other.origin.working_folder == self._working_folder
        return is_in_the_folder and other.end_s <= leg.start_s + CLOCKS_DIFFER_S and _has_the_script_of(leg, other)

    def _restarted(self, leg: Leg) -> Leg | None:
        """The one in whose place Slurm or torchrun started it."""
        if not (_count(leg, _SLURM) or _count(leg, _TORCHRUN)):
            return None
        mates = [other for other in self._before(leg) if _shares_a_job(leg, other)]
        if leg.stage != "command":
            mates = [other for other in mates if _has_the_script_of(leg, other)]
        mates = [other for other in mates if _has_the_command_of(leg, other)] or mates
        return mates[-1] if mates and _is_a_later_start(leg, mates[-1]) else None

    def _saver_of_step(self, leg: Leg, start: Start, step: int) -> tuple[Leg | None, int]:
        reached = [other for other in self._before(leg) if other.may_have_done(step)]
        skipped = int(_SKIPPED_FIRST + _SKIPPED_SHARE * step) if start.is_the_optimizers_count else 0
        for saved in (step, *range(step + 2, step + skipped + 1)):
            savers = [other for other in reached if _ends_at(other, saved)]
            writers = [other for other in savers if any(_ran_at(other, time_s) for time_s in start.loaded_s)]
            if saver := _only_writer(leg, writers) or self._by_place(leg, savers, start):
                done = saved - (saver.job_steps_before or 0)
                if saved == step or done in saver.saves or done + 1 in saver.saves:
                    return saver, saved + (saved > step and done not in saver.saves)
        # It saved in a way that we do not see.
        return next((other for other in reversed(reached) if other.record == leg.record), None), step

    def _by_place(self, leg: Leg, savers: list[Leg], start: Start) -> Leg | None:
        """Where the checkpoint's time tells nothing. A trainer's does, unless it is from somewhere else."""
        if own := [other for other in savers if other.record == leg.record]:
            return own[-1]
        if start.loaded_s and not start.is_the_optimizers_count:
            return None
        alike = [other for other in savers if self._ran_here_before(leg, other)]
        same = [other for other in alike if _has_the_command_of(leg, other)]
        # An argument may differ with each start, as a folder that is named by the time does.
        alike = same or [other for other in alike if not other.has_completed]
        # With the very same arguments it can only have found the newest checkpoint. Others may name an older one.
        return _only_writer(leg, alike) if len(alike) == 1 or (alike and alike[-1].command == leg.command) else None

    def _saver_of_file(self, leg: Leg, start: Start) -> tuple[Leg, int | None] | None:
        """Weights without an optimizer's state begin a new training, unless the same command was cut short."""
        if not start.loaded_s:
            return None
        others = [other for other in self._before(leg) if _has_the_script_of(leg, other)]
        if start.has_stepped is False:
            others = [other for other in others if not other.has_completed and other.command == leg.command]
        elif start.has_stepped is None:
            others = [other for other in others if not other.has_completed and _has_the_command_of(leg, other)]
        for time_s in sorted(start.loaded_s, reverse=True):
            if saver := _only_writer(leg, [other for other in others if _saved_step(other, time_s)]):
                before = saver.job_steps_before
                return saver, None if before is None else before + (_saved_step(saver, time_s) or 0)
            # It was killed before it wrote of this save.
            unwritten = [o for o in others if o.has_begun and 0 <= o.by_its_clock_s(time_s) - o.end_s < o.unwritten_s]
            if saver := _only_writer(leg, unwritten):
                return saver, None
        return None

    def _unnamed_saver(self, leg: Leg, start: Start, restarted: Leg | None) -> tuple[Leg | None, int | None]:
        """Of a loop that shows no step and no file. It may have resumed if there was a checkpoint to resume from."""
        is_fresh = start.has_stepped is False or (start.has_stepped is None and start.sees_loads)
        last = restarted
        if not (last or is_fresh):
            own = (self.leg(number) for number in reversed(paths.segment_numbers(leg.record)) if number < leg.number)
            last = next((other for other in own if other.has_begun), None)
        if last and start.has_stepped and _has_the_script_of(leg, last):
            return last, None
        could_resume = last and (last is restarted or (not last.has_completed and _has_the_command_of(leg, last)))
        if last and could_resume and any(other.saves for other in self._up_to(last)):
            return (None, 0) if is_fresh and last.has_completed else (last, None)
        return None, None if start.has_stepped else 0

    def _failed_since(self, saver: Leg, leg: Leg) -> list[Leg]:
        """Those that went on from the same checkpoint, or died trying. One that completed is another experiment."""
        before = self._before(leg)
        since = before[before.index(saver) + 1 :] if saver in before else []
        return [
            other
            for other in since
            if not other.has_completed
            and other.end_s <= leg.start_s + CLOCKS_DIFFER_S
            and (saver in self.earlier(other) or (not other.has_begun and self._was_a_try(leg, other)))
        ]

    def _was_a_try(self, leg: Leg, other: Leg) -> bool:
        return other.record == leg.record or (self._ran_here_before(leg, other) and _has_the_command_of(leg, other))
