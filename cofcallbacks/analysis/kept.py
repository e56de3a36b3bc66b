"""What the training process keeps from step to step, and which of the recorded holders that is."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from cofcallbacks.analysis.growth import Rise, Series, freed_rises, lasting_rise
from cofcallbacks.analysis.memory import is_the_hosts
from cofcallbacks.analysis.rows import Rows
from cofcallbacks.schema.facts import MemoryFacts
from cofcallbacks.schema.holders import EVALUATIONS, Holder, HolderFacts, culprit
from cofcallbacks.schema.host import HostFacts

# A trainer's last sample follows its last epoch's end. A loop's may follow the return of the function that leaked.
_TRAINERS = ("lightning", "transformers")


class Kept(NamedTuple):
    rank: int
    on_host: bool
    rise: Rise
    level_bytes: float
    limit_bytes: int
    holder: Holder | None
    # None for a leak.
    freed_at_epochs_end: bool | None = None
    # The other ranks that leak into the same host's memory.
    beside: tuple["Kept", ...] = ()

    @property
    def free_bytes(self) -> float:
        return max(0.0, self.limit_bytes - sum(each.level_bytes for each in (self, *self.beside)))

    @property
    def shared_step_bytes(self) -> float:
        return sum(each.rise.step_bytes for each in (self, *self.beside))

    @property
    def steps_left(self) -> float:
        return self.free_bytes / self.shared_step_bytes


def epoch_starts(rows: Rows, rank: int) -> Series:
    starts = rows.epoch_starts
    return np.sort(starts.loc[starts["rank"] == rank, "step"].to_numpy(float))


def _between_steps(rows: Rows, rank: int, settled: float) -> pd.DataFrame:
    samples = rows.memory
    own = samples[samples["rank"] == rank]
    resting = own[own["resting"] & (own["step"] >= settled)].drop_duplicates("step").sort_values("step")
    has_ended = rows.manifest.framework in _TRAINERS and rows.segment.statuses[rank].status == "completed"
    last = own.iloc[-1:] if has_ended and len(resting) else own.iloc[:0]
    return pd.DataFrame(pd.concat([resting, last.assign(step=last["step"] + 1, resting=False)]))


def _by_evaluation(rows: Rows, rank: int, steps: Series, levels_bytes: Series) -> tuple[Series, Series]:
    """The first sample after each evaluation, as if taken at once. Otherwise the stairs would seem uneven."""
    spans = rows.phase_spans
    ends = spans.loc[spans["name"].isin(EVALUATIONS) & (spans["rank"] == rank), "step"].to_numpy(float) + 1
    ends = np.unique(np.append(ends, min(steps[0], rows.steps["step"].min())))
    stairs, first = np.unique(ends[np.searchsorted(ends, steps, side="right") - 1], return_index=True)
    return stairs, levels_bytes[first]


def _of_one_level(
    rows: Rows, rank: int, samples: pd.DataFrame, column: str, on_host: bool, limit_bytes: int
) -> Kept | None:
    holders = rows.facts(HolderFacts).get(rank, HolderFacts()).between_steps
    steps, levels_bytes = samples["step"].to_numpy(float), samples[column].to_numpy(float)
    resting = samples["resting"].to_numpy(bool)
    # The resident size wanders with the allocator's moods, so it takes more points to convict, or a holder.
    points = 3 if column == "ma_bytes" or culprit(holders, on_host) else 6

    def kept(rise: Rise, freed_at_epochs_end: bool | None = None) -> Kept:
        holder = culprit([holder for holder in holders if holder.step >= rise.from_step], on_host)
        return Kept(rank, on_host, rise, levels_bytes[resting][-1], limit_bytes, holder, freed_at_epochs_end)

    if not (freed := freed_rises(steps, levels_bytes, points)):
        rise = None
        if (holder := culprit(holders, on_host)) and holder.phase in EVALUATIONS:
            rise = lasting_rise(*_by_evaluation(rows, rank, steps, levels_bytes), points)
        rise = rise or lasting_rise(steps[resting], levels_bytes[resting], points)
        return kept(rise) if rise else None
    # A leak may lie beneath what is freed, or begin after it.
    lows = np.isin(steps, [steps[0], *(step for _, step in freed)])
    if rise := lasting_rise(steps[lows], levels_bytes[lows], max(4, points)):
        return kept(rise)
    largest, since = max((rise for rise, _ in freed), key=lambda rise: rise.grown_bytes), steps >= freed[-1][1]
    if (rise := lasting_rise(steps[since], levels_bytes[since], points)) and rise.grown_bytes > 2 * largest.grown_bytes:
        return kept(rise)
    starts = np.append(epoch_starts(rows, rank), steps[~resting])
    # A loop may free it only once the next epoch's first batch is there.
    at_ends = all(((starts >= rise.to_step) & (starts <= step)).any() for rise, step in freed)
    found = kept(largest._replace(from_step=freed[0][0].from_step), at_ends)
    return found if found.holder or (at_ends and column == "ma_bytes") else None


def _of_each_rank(rows: Rows, ran_out: bool) -> Iterator[Kept]:
    if rows.steps.empty or not (by_rank := rows.facts(MemoryFacts)) or rows.memory.empty:
        return
    # A run that ran out early has few steps beyond its warm-up.
    settled = rows.steps["step"].min() + 1 if ran_out else rows.steps.loc[~rows.steps["warm_up"], "step"].min()
    for rank, facts in by_rank.items():
        samples = _between_steps(rows, rank, settled)
        for column, on_host, limit_bytes in (
            ("ma_bytes", is_the_hosts(facts.source), facts.limit_bytes),
            ("rss_bytes", True, facts.host_limit_bytes),
        ):
            found = limit_bytes and len(samples) and _of_one_level(rows, rank, samples, column, on_host, limit_bytes)
            if isinstance(found, Kept):
                yield found
                if on_host:
                    break


def kept_memory(rows: Rows, ran_out: bool = False) -> list[Kept]:
    """For each rank, at most one on the device and one on the host."""
    hosts = {rank: facts.name for rank, facts in rows.facts(HostFacts).items() if facts.name}
    found: list[Kept] = []
    leaks: dict[str, list[Kept]] = defaultdict(list)
    for kept in _of_each_rank(rows, ran_out):
        is_shared = kept.on_host and kept.freed_at_epochs_end is None and kept.rank in hosts
        (leaks[hosts[kept.rank]] if is_shared else found).append(kept)
    for alike in leaks.values():
        found += [kept._replace(beside=tuple(other for other in alike if other is not kept)) for kept in alike]
    return sorted(found, key=lambda kept: kept.rank)
