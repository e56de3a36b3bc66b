"""The summary's memory figures."""

import pandas as pd
from msgspec.structs import asdict

from cofcallbacks.analysis.figures import Figures
from cofcallbacks.analysis.gaps import INCOMPLETE
from cofcallbacks.analysis.rows import Rows
from cofcallbacks.analysis.summary_types import GpuPeak, Memory
from cofcallbacks.schema.facts import MemoryFacts
from cofcallbacks.schema.status import RECORDING

SPLIT = ("parameters", "gradients", "optimizer", "activations")


def is_the_hosts(source: str | None) -> bool:
    """Whether memory from this source is the host's. Any other is a device's, with an allocator that reserves."""
    return source in ("mallinfo2", "rss")


def _known_gpus(memory: Memory) -> list[GpuPeak]:
    return [gpu for gpu in memory.get("devices", ()) if gpu["peak_bytes"] and gpu["limit_bytes"]]


def _fill(gpu: GpuPeak) -> float:
    return gpu["peak_bytes"] / gpu["limit_bytes"]


def fullest_gpu(memory: Memory) -> GpuPeak | None:
    """Where one process uses several GPUs, its other figures are sums, but it is one GPU that runs out."""
    return max(_known_gpus(memory), key=_fill, default=None)


def spare_gpu(memory: Memory) -> dict[str, float]:
    """The figures of the emptiest GPU. None at all where the GPUs are about equally full."""
    gpus = sorted(_known_gpus(memory), key=_fill)
    if not gpus or _fill(gpus[0]) > 0.7 * _fill(gpus[-1]):
        return {}
    return {
        "emptiest_gpu": gpus[0]["index"],
        "emptiest_peak_bytes": gpus[0]["peak_bytes"],
        "emptiest_limit_bytes": gpus[0]["limit_bytes"],
    }


def workers_rows(rows: Rows, rank: int) -> pd.DataFrame:
    """The windows in which the workers were measured, in order."""
    table = rows.table("host")
    own = table[table["rank"] == rank].sort_values("start_s")
    return own[["step", "workers", "workers_bytes"]].dropna().astype(float)


def _workers(rows: Rows, rank: int, figures: Figures) -> dict[str, int | None]:
    table, status = workers_rows(rows, rank), rows.segment.statuses[rank]
    has_some = any(status.settings.get(name) for name in ("num_workers", "dataloader_num_workers"))
    if table.empty or (has_some and not table["workers"].any()):
        reason = rows.unmeasured("host.workers") or rows.unmeasured("host") or "no sample of the workers was recorded"
        figures.unmeasured |= dict.fromkeys(("memory.workers", "memory.workers_bytes"), reason)
        return {"workers": None, "workers_bytes": None}
    most = table.sort_values(["workers_bytes", "workers"]).iloc[-1]
    return {name: int(most[name]) for name in ("workers", "workers_bytes")}


def with_workers_bytes(memory: Memory | None, peak_bytes: int) -> int:
    """The workers take from the same memory as the training process only where that trains on the host."""
    return peak_bytes + ((memory["workers_bytes"] or 0) if memory and is_the_hosts(memory["source"]) else 0)


def _add_launchers_peak(rows: Rows, figures: Figures) -> None:
    launchers = rows.segment.launchers
    figures.lack(rows.absent("CofMem"), "memory")
    if unknown := next((launcher for launcher in launchers if launcher.peak_memory_bytes is None), None):
        absent = rows.absent("CofMem") if "mem" in unknown.providers else "mem was not among the providers"
        figures.lack(unknown.unmeasured.get("memory", absent), "peak_memory_bytes", "memory")
    else:
        figures.values["peak_memory_bytes"] = max(launcher.peak_memory_bytes or 0 for launcher in launchers)


def add_memory(rows: Rows, figures: Figures, failed_rank: int | None) -> None:
    if rows.segment.launchers and not rows.segment.ranks:
        _add_launchers_peak(rows, figures)
        return
    by_rank = rows.facts(MemoryFacts)
    if not by_rank or (samples := rows.memory).empty:
        absent = "no sample of the memory can be read" if by_rank else rows.absent("CofMem")
        figures.lack(rows.unmeasured("memory") or absent, "peak_memory_bytes", "memory")
        return
    worst = max(by_rank, key=lambda rank: by_rank[rank].peak_bytes or 0)
    peak_bytes = by_rank[worst].peak_bytes
    # A rank that never passed its inherited peak may still have been the worst.
    if any(facts.peak_bytes is None for facts in by_rank.values()):
        peak_bytes = None
    reason = "the run never passed the peak that its process had reached before; CofMem(reset_peak=True) measures it"
    if rows.segment.missing_ranks or rows.unmeasured(RECORDING):
        peak_bytes, reason = None, INCOMPLETE
    figures.put("peak_memory_bytes", peak_bytes, rows.unmeasured("memory") or reason)

    rank = failed_rank if failed_rank in by_rank else worst
    facts, own = by_rank[rank], samples[samples["rank"] == rank]
    last = (own if len(own) else samples).iloc[-1]
    figures.values["memory"] = {
        "rank": rank,
        **{name: int(last[name]) for name in ("ma_bytes", "mm_bytes", "mr_bytes", "rss_bytes")},
        **{name: getattr(facts, name) for name in ("source", "limit_bytes", "peak_phase", "peak_step")},
        **{f"{part}_bytes": getattr(facts, f"{part}_bytes") for part in SPLIT},
        **_workers(rows, rank, figures),
        **{name: value for name in ("allocator_retries", "snapshot") if (value := getattr(facts, name)) is not None},
        **({"devices": [asdict(gpu) for gpu in facts.devices]} if facts.devices else {}),
    }
    if facts.peak_phase is None and peak_bytes is not None:
        figures.unmeasured["memory.peak_phase"] = (
            "the peak was set before the run, or in a step that was not sampled throughout"
        )
