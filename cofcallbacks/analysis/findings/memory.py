"""Memory that grows, or that is about to run out."""

import math

import numpy as np
from numpy.typing import NDArray

from cofcallbacks.analysis.advice.on_memory import Evidence, Remedy
from cofcallbacks.analysis.findings.case import Case, Finding
from cofcallbacks.analysis.memory import fullest_gpu, is_the_hosts, spare_gpu
from cofcallbacks.schema import GIB, MIB
from cofcallbacks.schema.facts import MemoryFacts

_POINTS_MOST = 11


def _growth_bytes_per_step(
    steps: NDArray[np.int64], levels_bytes: NDArray[np.float64], points_least: int
) -> float | None:
    """Only growth that keeps on: caches and allocators fill up once, then rest."""
    if len(steps) < points_least:
        return None
    points = np.linspace(0, len(steps) - 1, min(len(steps), _POINTS_MOST)).astype(int)
    slopes = np.diff(levels_bytes[points]) / np.maximum(1, np.diff(steps[points]))
    slope = float(np.median(slopes))
    keeps_on = (slopes > slope / 4).mean() >= 0.8 and slopes[-2:].mean() > slope / 4
    return slope if keeps_on and slope * (steps[-1] - steps[0]) >= max(64 * MIB, 0.05 * levels_bytes[0]) else None


def leak(case: Case) -> Finding | None:
    if case.summary["memory"] is None:
        return None
    samples, steps = case.rows.memory, case.rows.steps
    settled = steps.loc[~steps["warm_up"], "step"].min()
    resting = samples[samples["resting"] & (samples["step"] >= settled)]
    leaks = []
    for rank, facts in case.rows.facts(MemoryFacts).items():
        own = resting[resting["rank"] == rank]
        # The resident size wanders with the allocator's moods, so it takes more points to convict.
        for on_host, column, limit_bytes, points in (
            (is_the_hosts(facts.source), "ma_bytes", facts.limit_bytes, 3),
            (True, "rss_bytes", facts.host_limit_bytes, 6),
        ):
            levels_bytes = own[column].to_numpy(float)
            if limit_bytes and (slope := _growth_bytes_per_step(own["step"].to_numpy(), levels_bytes, points)):
                leaks.append((max(0.0, limit_bytes - levels_bytes[-1]) / slope, rank, on_host, slope, limit_bytes))
                if on_host:
                    break
    if not leaks:
        return None
    steps_left, rank, on_host, slope, limit_bytes = min(leaks)
    figures = {"step_mib": slope / MIB, "limit_bytes": limit_bytes, "steps_left": steps_left}
    evidence = Evidence.HOST_LEAK if on_host else Evidence.DEVICE_LEAK
    return Finding("memory_leak", [evidence], [Remedy.KEEP_LESS], figures, rank=rank, as_bad_as=math.inf)


def pressure(case: Case) -> Finding | None:
    memory, peak_bytes = case.summary["memory"], case.summary["peak_memory_bytes"]
    if memory is None:
        return None
    limit_bytes, retries = memory["limit_bytes"], memory.get("allocator_retries", 0)
    unused_bytes = memory["mr_bytes"] - memory["mm_bytes"]
    if gpu := fullest_gpu(memory):
        peak_bytes, limit_bytes = gpu["peak_bytes"], gpu["limit_bytes"]
    remedies = [Remedy.DEFRAGMENT]
    if peak_bytes and limit_bytes and peak_bytes >= max(GIB, 0.92 * limit_bytes):
        spare = spare_gpu(memory)
        evidence = Evidence.GPU_NEARLY_FULL if gpu else Evidence.NEARLY_FULL
        remedies = [*([Remedy.SPREAD_OVER_GPUS] if spare else []), Remedy.SMALLER_BATCHES]
        figures = {"peak_bytes": peak_bytes, "limit_bytes": limit_bytes, "share": peak_bytes / limit_bytes}
        figures |= {"gpu": gpu["index"], **spare} if gpu else {}
    elif retries >= 3 and retries >= 0.001 * case.summary["steps"]:
        evidence, figures = Evidence.RETRIES, {"retries": retries}
    elif not is_the_hosts(memory["source"]) and unused_bytes >= max(2 * GIB, 0.3 * memory["mr_bytes"]):
        evidence, figures = (
            Evidence.UNUSED_RESERVE,
            {"unused_bytes": unused_bytes, "reserved_bytes": memory["mr_bytes"]},
        )
    else:
        return None
    return Finding("memory_pressure", [evidence], remedies, figures, rank=memory["rank"], as_bad_as=1.1)


RULES = (leak, pressure)
