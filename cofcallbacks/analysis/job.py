"""The summary's `job`: the sums over the segments that continue one another."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import cast

from cofcallbacks.analysis.figures import Figures
from cofcallbacks.analysis.gaps import INCOMPLETE
from cofcallbacks.analysis.job_types import JobSegment, WholeJob
from cofcallbacks.analysis.leg_sums import NAMED_PHASES, Sums, energy_j_of, sums_of, sums_of_the_summary
from cofcallbacks.analysis.outcome import status_of
from cofcallbacks.analysis.rows import Rows
from cofcallbacks.analysis.saving import DOWN, KEPT, REDONE, saving_of
from cofcallbacks.schema import OTHER
from cofcallbacks.store.leg import Leg
from cofcallbacks.store.lineage import CLOCKS_DIFFER_S, Lineage
from cofcallbacks.store.reader import Segment, read_segment

_OF_STEPS = ("redone_steps", "goodput", "time_s", "saving")
_OF_THE_CLOCK = ("wall_s", "down_s", "goodput", "time_s", "saving")
_NO_COUNT = "a loop may have resumed, and nothing shows at which step; pass cofrecord(steps_done=...)"


@dataclass
class _Part:
    leg: Leg
    segment: Segment
    kept: int
    sums: Sums
    energy_j: float | None
    # Until the next one's start.
    down_s: float = 0.0

    @property
    def steps(self) -> int:
        """One that was resumed from a step has done it, whatever it wrote."""
        return max(self.leg.steps, self.kept)


def kept_steps(legs: Sequence[Leg]) -> tuple[list[int], int]:
    """How many steps of each the last one builds on, and how many of the job's first steps none of them did."""
    kept: list[int] = []
    needed: int | None = None
    for leg in reversed(legs):
        before = leg.job_steps_before
        if before is not None and (needed is None or leg.may_have_done(needed)):
            kept.append(leg.steps if needed is None else needed - before)
            needed = before
        else:
            kept.append(0)
    return kept[::-1], needed or 0


def _part(leg: Leg, kept: int, rows: Rows, figures: Figures) -> _Part:
    is_read = leg.segment.path == rows.segment.path.resolve()
    segment = rows.segment if is_read else read_segment(leg.record, leg.number)
    sums = sums_of_the_summary(leg, rows, figures) if is_read and kept == leg.steps else sums_of(leg, kept)
    return _Part(leg, segment, kept, sums, figures["energy_j"] if is_read else energy_j_of(leg, segment))


def _with_unwritten_steps(part: _Part) -> None:
    """They took as long as the others, in time that seemed to be down or to have no owner."""
    sums = part.sums
    if sums.steps_s is None or sums.redone_s is None or sums.phases_s is None or not sums.timed_steps:
        return
    unwritten, step_s = part.steps - sums.timed_steps, sums.steps_s / sums.timed_steps
    if unwritten <= 0:
        return
    from_down_s = min(part.down_s, (part.steps - part.leg.steps) * step_s)
    unowned_s = max(0.0, sums.wall_s - sums.steps_s - sum(sums.phases_s.values()))
    more_s = from_down_s + min(unowned_s, max(0, part.leg.steps - sums.timed_steps) * step_s)
    redone_s = sums.redone_s + more_s * min(1, (part.steps - part.kept) / unwritten)
    part.sums = sums._replace(wall_s=sums.wall_s + from_down_s, steps_s=sums.steps_s + more_s, redone_s=redone_s)
    part.down_s -= from_down_s


def _time_s(parts: Sequence[_Part]) -> dict[str, float]:
    time_s = dict.fromkeys((KEPT, REDONE, *NAMED_PHASES, OTHER, DOWN), 0.0)
    for part in parts:
        wall_s, steps_s, redone_s, phases_s, _ = part.sums
        owned_s = {KEPT: (steps_s or 0.0) - (redone_s or 0.0), REDONE: redone_s or 0.0, **(phases_s or {})}
        for name, part_s in {**owned_s, OTHER: max(0.0, wall_s - sum(owned_s.values())), DOWN: part.down_s}.items():
            time_s[name] += part_s
    return time_s


def _listed(part: _Part, before: _Part | None, are_placed: bool) -> JobSegment:
    steps_before = part.leg.job_steps_before if part.steps else None
    return {
        "record": str(part.leg.record),
        "segment": part.leg.number,
        "status": status_of(part.segment),
        "start_s": part.segment.start_s,
        "wall_s": part.sums.wall_s,
        "down_s": before.down_s if before else None,
        "first_step": None if steps_before is None else steps_before + 1,
        "last_step": None if steps_before is None else steps_before + part.steps,
        "redone_steps": part.steps - part.kept if are_placed else None,
        "energy_j": part.energy_j,
    }


def _sums(parts: Sequence[_Part], are_placed: bool) -> WholeJob:
    time_s = _time_s(parts)
    wall_s, energies_j = sum(time_s.values()), [part.energy_j for part in parts]
    failed = [part for part in parts if part.steps > part.kept and not part.leg.has_completed]
    lost_s = sum(part.sums.redone_s or 0.0 for part in failed)
    last = next((part.leg for part in reversed(parts) if part.leg.has_begun), None)
    steps_before = last.job_steps_before if last else 0
    return {
        "wall_s": wall_s,
        "restarts": len(parts) - 1,
        "down_s": time_s[DOWN],
        "steps": None if steps_before is None else steps_before + (last.steps if last else 0),
        "redone_steps": sum(part.steps - part.kept for part in parts),
        "goodput": time_s[KEPT] / wall_s if wall_s else None,
        "energy_j": None if None in energies_j else sum(filter(None, energies_j)),
        "time_s": time_s,
        "saving": saving_of([p.leg for p in parts], time_s, sum(p.steps for p in parts), len(failed), lost_s),
        "segments": [_listed(part, before, are_placed) for before, part in pairwise([None, *parts]) if part],
    }


def add_job(rows: Rows, figures: Figures) -> None:
    lineage = Lineage(rows.segment.path.parent)
    legs = lineage.job_of(rows.segment.number) if rows.manifest.stage in ("fit", "command") else []
    if not any(leg.stage == "fit" for leg in legs):
        return
    are_placed = all(leg.job_steps_before is not None for leg in legs if leg.has_begun)
    kept, unrecorded = kept_steps(legs) if are_placed else ([leg.steps for leg in legs], 0)
    parts = [_part(leg, steps, rows, figures) for leg, steps in zip(legs, kept, strict=True)]
    # By key, why it is null. A later reason takes the place of an earlier one.
    reasons: dict[str, str] = {}
    for part, following in pairwise(parts):
        down_s = following.leg.start_s - part.leg.start_s - part.sums.wall_s
        if down_s < -CLOCKS_DIFFER_S:
            reasons |= dict.fromkeys(_OF_THE_CLOCK, "a segment began before the last one ended: their clocks differ")
        part.down_s = max(0.0, down_s)
        _with_unwritten_steps(part)
    job = _sums(parts, are_placed)
    if job["goodput"] is None:
        reasons["goodput"] = "the run ended before it wrote anything"
    if job["energy_j"] is None:
        reasons["energy_j"] = figures.unmeasured.get("energy_j", "another of its segments was not measured throughout")
    if any(part.sums.steps_s is None for part in parts):
        reasons |= dict.fromkeys(("goodput", "time_s", "saving"), INCOMPLETE)
    if not are_placed:
        reasons |= dict.fromkeys(_OF_STEPS if job["steps"] is not None else ("steps", *_OF_STEPS), _NO_COUNT)
    first = next((leg for leg in legs if leg.has_begun), None)
    is_broken = legs[-1].origin and len(legs[-1].origin.continues) > len(legs) - 1
    if unrecorded or is_broken or (first and first.job_steps_before != 0):
        reason = "it was resumed, and the record of its earlier steps was not found"
        reasons |= dict.fromkeys(("restarts", "energy_j", *_OF_STEPS, *_OF_THE_CLOCK), reason)
    figures.values["job"] = cast("dict[str, object]", job) | dict.fromkeys(reasons)
    figures.unmeasured |= {f"job.{key}": reason for key, reason in reasons.items()}
