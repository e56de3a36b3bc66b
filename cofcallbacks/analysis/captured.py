"""The summary's figures from the providers below the phases: stacks, hooks, traces, collectives, links and Valgrind."""

import json
from typing import Any

import pandas as pd
from msgspec.structs import asdict

from cofcallbacks.analysis import database
from cofcallbacks.analysis.advice.frameworks import LAUNCHED_TERMS
from cofcallbacks.analysis.figures import Figures
from cofcallbacks.analysis.gaps import INCOMPLETE, Gaps
from cofcallbacks.analysis.rows import Rows
from cofcallbacks.schema.code import TRAINER
from cofcallbacks.schema.facts import ProfileFacts
from cofcallbacks.schema.tables import SUMS

_TOP = 5
_MODULES_MOST = 12
_LINES_A_PHASE = 3
_LINE_SHARE_LEAST = 0.01
_COLLECTIVE_TOTALS = """
    SELECT op, count(*) AS calls, sum(bytes)::BIGINT AS bytes, avg(duration_s) AS mean_duration_s,
        median(bus_bytes_per_s) AS bus_bytes_per_s
    FROM given WHERE op IS NOT NULL GROUP BY op ORDER BY op"""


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
    with database.connect() as connection:
        connection.register(
            "given", collectives.astype(dict.fromkeys(("bytes", "duration_s", "bus_bytes_per_s"), float))
        )
        return records(connection.execute(_COLLECTIVE_TOTALS).df())


def _top_modules(modules: pd.DataFrame) -> list[dict[str, Any]]:
    """Sums over the windows and means over the ranks, but the most bytes. Unknown in one of them is unknown."""
    figures = {"calls": "mean", "forward_s": "mean", "backward_s": "mean", "activation_bytes": "max"}
    numbers = modules.set_index(["name", "type", "rank"])[list(figures)].astype(float)
    by_rank = numbers.groupby(level=[0, 1, 2]).agg(dict.fromkeys(figures, "sum") | {"activation_bytes": "max"})
    totals = by_rank.groupby(level=[0, 1]).agg(figures).mask(numbers.isna().groupby(level=[0, 1]).any()).reset_index()
    totals["time_s"] = totals["forward_s"].fillna(0) + totals["backward_s"].fillna(0)
    top = totals.sort_values(["time_s", "activation_bytes", "name"], ascending=[False, False, True]).head(_MODULES_MOST)
    return records(top.drop(columns="time_s").round({"calls": 0}).astype({"calls": int, "activation_bytes": "Int64"}))


def _top_lines(stacks: pd.DataFrame) -> list[dict[str, Any]]:
    """The longest phase first. `seconds` is a mean over the ranks that were sampled."""
    phase, line = ["phase", "process"], ["phase", "process", "file", "line", "function"]
    stacks = stacks.assign(seconds=stacks["seconds"].astype(float) / stacks["rank"].nunique())
    # Stacks without a line of the user's are part of the phase too.
    stacks["phase_s"] = stacks.groupby(phase)["seconds"].transform("sum")
    # The line that started the trainer is beneath all of the trainer's work, and says nothing.
    own = stacks[stacks["file"].notna() & ~stacks["work"].isin([TRAINER])]
    calls = own.groupby([*line, "phase_s", "call"], dropna=False)["seconds"].sum()
    lines = calls.sort_values(ascending=False, kind="stable").reset_index()
    lines["seconds"] = lines.groupby(line, dropna=False)["seconds"].transform("sum")
    lines = lines.drop_duplicates(line).assign(share=lambda table: table["seconds"] / table["phase_s"])
    lines = lines.sort_values(["phase_s", *phase, "seconds"], ascending=[False, True, True, False])
    top = lines[lines["share"] >= _LINE_SHARE_LEAST].groupby(phase).head(_LINES_A_PHASE)
    return records(top[[*line, "call", "seconds", "share"]].astype({"line": "Int64"}))


def _top_hooks(hooks: pd.DataFrame) -> list[dict[str, Any]]:
    """Each as on the rank where it took longest: most loggers work on one rank only."""
    return _top(hooks.sort_values("seconds", ascending=False, kind="stable").drop_duplicates("name"), "seconds")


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
    "lines": _top_lines,
    "hooks": _top_hooks,
    "modules": _top_modules,
    "ops": top_ops,
    "kernels": top_kernels,
    "collectives": records,
    "links": _link_totals,
    "massif": lambda snapshots: {"peak_heap_bytes": int(snapshots["heap_bytes"].max())},
    "callgrind": _callgrind,
    "cachegrind": lambda functions: _top(functions, "d1_misses"),
    "memcheck": _memcheck,
}


def _to_digest(rows: Rows, name: str) -> pd.DataFrame:
    if name == "collectives" and rows.segment.files(name):  # There are several for each step.
        return rows.query(_COLLECTIVE_TOTALS, name)
    return rows.table("stacks" if name == "lines" else name)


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
    remedy = LAUNCHED_TERMS["add_profiler"] if rows.was_launched else "add CofProfiler()"
    no_trace = rows.unmeasured("profile") or f"there is no trace; {remedy}"
    figures.put("gpu", gpu, "the trace holds no GPU kernel" if any(facts.trace for facts in profiles) else no_trace)
    tables = {name: _to_digest(rows, name) for name in _DIGESTS}
    digests = {name: digest(tables[name]) for name, digest in _DIGESTS.items() if len(tables[name])}
    for name in sorted(name for name in digests if SUMS.get(name, name) in gaps.tables):
        del digests[name]
        figures.unmeasured[f"captured.{name}"] = INCOMPLETE
    if rows.segment.launcher and "memcheck" in rows.segment.launcher.parsed:
        digests.setdefault("memcheck", [])
    figures.values["captured"] = digests
