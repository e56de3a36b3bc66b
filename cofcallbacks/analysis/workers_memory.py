"""The private memory of the loader's workers, and whether it grows once they have started."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from cofcallbacks.analysis.growth import Rise, is_much
from cofcallbacks.analysis.kept import epoch_starts
from cofcallbacks.analysis.memory import workers_rows
from cofcallbacks.analysis.rows import Rows
from cofcallbacks.schema.holders import DatasetObjects, HolderFacts

_POINTS_LEAST = 3


class WorkersGrowth(NamedTuple):
    rank: int
    workers: int
    rise: Rise
    level_bytes: float
    # The container that is large enough for their growth to be copies of it.
    copied: DatasetObjects | None
    ends_with_epochs: bool


def _at_work(rows: Rows, rank: int) -> pd.DataFrame:
    """Without the rows in which a worker may still be starting: its imports are no growth."""
    table = workers_rows(rows, rank)
    starts = np.unique(np.append(epoch_starts(rows, rank), rows.steps["step"].min()))
    since = table["step"] - starts[np.maximum(0, np.searchsorted(starts, table["step"], side="right") - 1)]
    has_started = (since > table["workers"]) & ~(table["step"] + 1).isin(starts)
    return table[has_started & (table["workers"] > 0)].drop_duplicates("step")


def _rise(life: pd.DataFrame, dataset: DatasetObjects | None) -> tuple[Rise, DatasetObjects | None] | None:
    steps, levels_bytes = life["step"].to_numpy(), life["workers_bytes"].to_numpy()
    grown_bytes = levels_bytes[-1] - levels_bytes[0]
    if len(life) < 2 or not is_much(grown_bytes, levels_bytes[0]):
        return None
    if np.abs(np.diff(levels_bytes)).sum() > 2 * grown_bytes:  # The batches in their queues come and go.
        return None
    rise = Rise(int(steps[0]), int(steps[-1]), grown_bytes / (steps[-1] - steps[0]), grown_bytes)
    is_large = dataset is not None and dataset.size_bytes * life["workers"].iloc[0] >= grown_bytes / 2
    # Copying slows down and stops as the pages run out, so it need not keep on.
    if is_large:
        return rise, dataset
    thirds_bytes = np.diff(np.interp(np.linspace(steps[0], steps[-1], 4), steps, levels_bytes))
    keeps_on = len(life) >= _POINTS_LEAST and thirds_bytes.min() >= grown_bytes / 6
    return (rise, None) if keeps_on else None


def workers_growth(rows: Rows) -> Iterator[WorkersGrowth]:
    """For each rank, the largest growth within the life of one set of workers."""
    host = rows.table("host")
    with_workers = set(host.loc[host["workers"].astype(float) > 0, "rank"])
    for rank in sorted(with_workers.intersection(rows.segment.statuses)) if len(rows.steps) else ():
        table, dataset = _at_work(rows, rank), rows.facts(HolderFacts).get(rank, HolderFacts()).dataset
        starts, levels_bytes = epoch_starts(rows, rank), table["workers_bytes"]
        is_new_epoch = np.diff(np.searchsorted(starts, table["step"], side="right"), prepend=0) > 0
        are_new = (table["workers"].diff() != 0) | (is_new_epoch & (levels_bytes < 0.7 * levels_bytes.shift()))
        found = [(*grew, life) for _, life in table.groupby(are_new.cumsum()) if (grew := _rise(life, dataset))]
        if found:
            rise, copied, life = max(found, key=lambda each: each[0].grown_bytes)
            workers, level_bytes = life[["workers", "workers_bytes"]].iloc[-1]
            are_renewed = bool((are_new & is_new_epoch).iloc[1:].any())
            yield WorkersGrowth(rank, int(workers), rise, level_bytes, copied, are_renewed)
