"""What a segment's latest rows say: memory, power, the phases, and the course of speed and loss."""

from collections import defaultdict
from statistics import fmean, median
from typing import NamedTuple

import msgspec

from cofcallbacks.analysis.memory import is_the_hosts
from cofcallbacks.schema import warmup_steps
from cofcallbacks.schema.facts import EnergyFacts, MemoryFacts
from cofcallbacks.schema.tables import EnergyRow, MemoryRow
from cofcallbacks.store import paths
from cofcallbacks.store.reader import Segment
from cofcallbacks.watch.tails import last_rows, spread_rows

TREND_POINTS = 24
_POWER_OVER_S = 5.0


class MemoryNow(NamedTuple):
    rank: int
    on_host: bool
    # Resident on the host, allocated on a device.
    used_bytes: int
    peak_bytes: int | None
    limit_bytes: int | None


class Power(NamedTuple):
    power_w: float
    devices: int


class Trends(NamedTuple):
    """Over the whole segment, on its first rank. None where a stretch has no value."""

    steps_per_s: list[float | None]
    loss: list[float | None]


class _Step(msgspec.Struct):
    step: int
    step_s: float
    loss: float | None = None


def memory_by_rank(segment: Segment) -> dict[int, MemoryNow]:
    found = {}
    for rank, status in segment.statuses.items():
        facts = status.facts_of(MemoryFacts)
        if facts and (rows := last_rows(paths.table_file(paths.rank_dir(segment.path, rank), "memory"), MemoryRow)):
            on_host = is_the_hosts(facts.source)
            if (used_bytes := rows[-1].rss_bytes if on_host else rows[-1].ma_bytes) is not None:
                found[rank] = MemoryNow(rank, on_host, used_bytes, facts.peak_bytes, facts.limit_bytes)
    return found


def power(segment: Segment, ranks: set[int]) -> Power | None:
    """Of the whole job, as the ranks that still write have read it. None unless that is every device."""
    wanted: set[str] = set()
    by_device_w: dict[str, float] = {}
    for rank, status in segment.statuses.items():
        devices = (status.facts_of(EnergyFacts) or EnergyFacts()).devices
        if not devices:
            return None
        wanted.update(devices)
        if rank not in ranks or by_device_w.keys() >= set(devices):
            continue
        windows: dict[str, list[EnergyRow]] = defaultdict(list)
        for row in last_rows(paths.table_file(paths.rank_dir(segment.path, rank), "energy"), EnergyRow):
            if row.duration_s > 0 and row.start_s + row.duration_s >= (status.time_s or 0.0) - _POWER_OVER_S:
                windows[row.device].append(row)
        for device, rows in windows.items():
            by_device_w.setdefault(device, sum(row.energy_j for row in rows) / sum(row.duration_s for row in rows))
    if segment.missing_ranks or not wanted or wanted - by_device_w.keys():
        return None
    return Power(sum(by_device_w[device] for device in wanted), len(wanted))


def phase_means_s(segment: Segment) -> dict[str, float]:
    """Of a recent step, over the ranks. The longest first."""
    paces = [status.pace.phase_s for status in segment.statuses.values() if status.pace and status.pace.phase_s]
    means_s = {phase: fmean(each.get(phase, 0.0) for each in paces) for phase in set().union(*paces)}
    return dict(sorted(means_s.items(), key=lambda each: (-each[1], each[0])))


def trends(segment: Segment) -> Trends:
    part = paths.rank_dir(segment.path, min(segment.statuses, default=0))
    groups = spread_rows(paths.table_file(part, "steps"), _Step, TREND_POINTS)
    steps = [row.step for rows in groups for row in rows]
    warm_from = steps[0] + warmup_steps(steps[-1] - steps[0]) if steps else 0
    times_s = [[row.step_s for row in rows if row.step >= warm_from and row.step_s > 0] for rows in groups]
    losses = [[row.loss for row in rows if row.loss is not None] for rows in groups]
    return Trends(
        [1 / median(each) if each else None for each in times_s], [fmean(each) if each else None for each in losses]
    )
