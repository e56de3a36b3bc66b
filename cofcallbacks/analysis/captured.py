"""The summary's figures from the providers below the phases: traces, collectives, links and Valgrind."""

import json
from typing import Any

import pandas as pd
from msgspec.structs import asdict

from cofcallbacks.analysis.figures import Figures
from cofcallbacks.analysis.gaps import INCOMPLETE, Gaps
from cofcallbacks.analysis.rows import Rows
from cofcallbacks.schema.facts import ProfileFacts

_TOP = 5


def records(table: pd.DataFrame) -> list[dict[str, Any]]:
    """Rows as plain Python values, with None for a null."""
    return list(json.loads(table.to_json(orient="records", double_precision=12)))


def _top(table: pd.DataFrame, by: str) -> list[dict[str, Any]]:
    return records(table.drop(columns=["segment", "rank"], errors="ignore").nlargest(_TOP, by))


def top_ops(ops: pd.DataFrame) -> list[dict[str, Any]]:
    totals = ops.groupby("name", as_index=False)[["calls", "self_cpu_s", "self_device_s"]].sum(min_count=1)
    return _top(totals, "self_device_s" if totals["self_device_s"].sum() > 0 else "self_cpu_s")


def top_kernels(kernels: pd.DataFrame) -> list[dict[str, Any]]:
    totals = kernels.groupby(["name", "kind"], as_index=False).agg(
        calls=("duration_s", "size"), duration_s=("duration_s", "sum")
    )
    return _top(totals, "duration_s")


def collective_totals(collectives: pd.DataFrame) -> list[dict[str, Any]]:
    by_op = collectives.astype({"bytes": float, "duration_s": float, "bus_bytes_per_s": float}).groupby("op")
    totals = {
        "calls": by_op.size(),
        "bytes": by_op["bytes"].sum(min_count=1).astype("Int64"),
        "mean_duration_s": by_op["duration_s"].mean(),
        "bus_bytes_per_s": by_op["bus_bytes_per_s"].median(),
    }
    return records(pd.DataFrame(totals).reset_index())


def _link_totals(links: pd.DataFrame) -> list[dict[str, Any]]:
    return records(
        links.groupby(["host", "link", "kind", "scope"], as_index=False)[["sent_bytes", "received_bytes"]].sum()
    )


def _callgrind(functions: pd.DataFrame) -> dict[str, Any]:
    return {
        "instructions": int(functions["self_instructions"].sum()),
        "costliest": _top(functions, "self_instructions"),
        "most_called": _top(functions, "calls"),
    }


def _memcheck(errors: pd.DataFrame) -> list[dict[str, Any]]:
    places = errors.groupby(["kind", "function", "file", "line"], dropna=False, as_index=False)
    return records(places.agg(errors=("what", "size"), what=("what", "first")))


_DIGESTS = {
    "ops": top_ops,
    "kernels": top_kernels,
    "collectives": collective_totals,
    "links": _link_totals,
    "massif": lambda snapshots: {"peak_heap_bytes": int(snapshots["heap_bytes"].max())},
    "callgrind": _callgrind,
    "cachegrind": lambda functions: _top(functions, "d1_misses"),
    "memcheck": _memcheck,
}


def add_captured(rows: Rows, gaps: Gaps, figures: Figures) -> None:
    profiles = rows.facts(ProfileFacts).values()
    by_rank = [asdict(facts.gpu) for facts in profiles if facts.gpu]
    gpu = None
    if by_rank:
        gpu = {key: sum(g[key] for g in by_rank) / len(by_rank) for key in ("span_s", "idle_s", "compute_s", "comm_s")}
        hidden_s = sum(g["comm_s"] * (g["overlap"] or 0) for g in by_rank) / len(by_rank)
        gpu["overlap"] = hidden_s / gpu["comm_s"] if gpu["comm_s"] else None
        if gpu["overlap"] is None:
            figures.unmeasured["gpu.overlap"] = "the trace holds no collective"
    no_trace = rows.unmeasured("profile") or "there is no trace; add CofProfiler()"
    figures.put("gpu", gpu, "the trace holds no GPU kernel" if any(facts.trace for facts in profiles) else no_trace)
    digests = {name: digest(table) for name, digest in _DIGESTS.items() if len(table := rows.table(name))}
    for name in sorted(gaps.tables.intersection(digests)):
        del digests[name]
        figures.unmeasured[f"captured.{name}"] = INCOMPLETE
    if rows.segment.launcher and "memcheck" in rows.segment.launcher.parsed:
        digests.setdefault("memcheck", [])
    figures.values["captured"] = digests
