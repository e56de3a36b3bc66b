"""Memory that grows, or that is about to run out."""

from typing import Any

import numpy as np

from cofcallbacks.analysis.findings.case import Case, Finding
from cofcallbacks.analysis.memory import fullest_gpu, is_the_hosts, spreading_advice
from cofcallbacks.analysis.wording import size
from cofcallbacks.schema import GIB, MIB
from cofcallbacks.schema.facts import MemoryFacts

_POINTS_MOST = 11


def _growth_bytes_per_step(steps: Any, levels_bytes: Any, points_least: int) -> float | None:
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
        for place, column, limit_bytes, points in (
            ("Host" if is_the_hosts(facts.source) else "Device", "ma_bytes", facts.limit_bytes, 3),
            ("Host", "rss_bytes", facts.host_limit_bytes, 6),
        ):
            levels_bytes = own[column].to_numpy(float)
            if limit_bytes and (slope := _growth_bytes_per_step(own["step"].to_numpy(), levels_bytes, points)):
                leaks.append((max(0.0, limit_bytes - levels_bytes[-1]) / slope, rank, place, slope, limit_bytes))
                if place == "Host":
                    break
    if not leaks:
        return None
    steps_left, rank, place, slope, limit_bytes = min(leaks)
    evidence = (
        f"{place} memory grows by {slope / MIB:.3g} MiB a step. "
        f"At that rate the {size(limit_bytes)} last {steps_left:,.0f} more steps."
    )
    advice = "Look for a list, cache or metric that keeps something from every step. Keep loss.item(), not the loss."
    return Finding("memory_leak", int(rank), None, evidence, advice)


def pressure(case: Case) -> Finding | None:
    memory, peak_bytes = case.summary["memory"], case.summary["peak_memory_bytes"]
    if memory is None:
        return None
    limit_bytes, retries = memory["limit_bytes"], memory.get("allocator_retries", 0)
    unused_bytes = memory["mr_bytes"] - memory["mm_bytes"]
    fragmented = "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or pad batches to fewer distinct shapes."
    where = ""
    if gpu := fullest_gpu(memory):
        peak_bytes, limit_bytes, where = gpu["peak_bytes"], gpu["limit_bytes"], f" on GPU {gpu['index']}"
    if peak_bytes and peak_bytes >= max(GIB, 0.92 * limit_bytes):
        share = peak_bytes / limit_bytes
        evidence = f"The peak of {size(peak_bytes)}{where} is {share:.0%} of the {size(limit_bytes)} there are."
        advice = spreading_advice(memory) + case.words.smaller_batches()
    elif retries >= 3 and retries >= 0.001 * case.summary["steps"]:
        evidence = f"The allocator ran out and emptied its cache {retries} times, waiting for the device each time."
        advice = fragmented
    elif not is_the_hosts(memory["source"]) and unused_bytes >= max(2 * GIB, 0.3 * memory["mr_bytes"]):
        evidence = f"{size(unused_bytes)} of the {size(memory['mr_bytes'])} reserved were unused even at the peak."
        advice = fragmented
    else:
        return None
    return Finding("memory_pressure", memory["rank"], None, evidence, advice)
