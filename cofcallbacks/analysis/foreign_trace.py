"""The summary of a trace file that somebody else made."""

from pathlib import Path
from typing import cast

import pandas as pd

from cofcallbacks.analysis.captured import collective_totals, top_kernels, top_ops
from cofcallbacks.analysis.summary_types import GpuActivity, TraceSummary
from cofcallbacks.errors import InputError, describe
from cofcallbacks.traces.file import read_trace
from cofcallbacks.traces.tables import collective_rows, gpu_activity, kernel_rows, op_rows


def summarise_trace(path: Path) -> TraceSummary:
    trace = read_trace(path)
    try:
        gpu, ops, kernels, collectives = gpu_activity(trace), op_rows(trace), kernel_rows(trace), collective_rows(trace)
    except (AttributeError, KeyError, TypeError) as error:
        raise InputError(f"{path} has an event that torch.profiler would not write ({describe(error)}).") from None
    digests = {
        "ops": (top_ops, ops),
        "kernels": (top_kernels, kernels),
        "collectives": (collective_totals, collectives),
    }
    unmeasured = {} if gpu else {"gpu": "the trace holds no GPU kernel"}
    if gpu and gpu["overlap"] is None:
        unmeasured["gpu.overlap"] = "the trace holds no collective"
    if any(row["bytes"] is None for row in collectives):
        unmeasured["collectives.bytes"] = "the trace does not give every collective's size"
    return {
        "trace": str(path),
        "rank": trace.rank,
        "kernels": len(kernels),
        "comm_kernels": sum(kernel["kind"] == "comm" for kernel in kernels),
        "gpu": cast(GpuActivity | None, gpu),
        "captured": {name: digest(pd.DataFrame(rows)) for name, (digest, rows) in digests.items() if rows},
        "findings": [],
        "unmeasured": unmeasured,
    }
