"""What came of one `cof profile`: where the traces are, and the costliest operators and kernels."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich.console import Console

from cofcallbacks.analysis.captured import top_kernels, top_ops
from cofcallbacks.analysis.run import load_run
from cofcallbacks.report.content import listing, plural
from cofcallbacks.report.terminal import plain, print_listing
from cofcallbacks.schema.requests import Answer

_RANKS_LISTED = 8


def outcome(record: Path, segment: int, answers: Mapping[int, Answer]) -> dict[str, Any]:
    request, run = next(iter(answers.values())).request, load_run(record, segment)
    ranks = [
        {"rank": rank, "first_step": each.first_step, "last_step": each.last_step}
        | {"trace": each.trace and str(record / each.trace), "why_not": each.why_not}
        for rank, each in answers.items()
    ]
    found: dict[str, Any] = {"segment": segment, "request": request, "ranks": ranks}
    for name, top in (("ops", top_ops), ("kernels", top_kernels)):
        table = run.table(name)
        rows = table[table["request"].isin([request])]
        found[name] = top(rows) if len(rows) else []
    return found


def _steps(rank: Mapping[str, Any]) -> str:
    first, last = rank["first_step"], rank["last_step"]
    return f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"


def print_outcome(out: Console, record: Path, found: Mapping[str, Any], steps_asked: int) -> None:
    done = [rank for rank in found["ranks"] if rank["trace"]]
    are_alike = len(set(map(_steps, done))) == 1
    lines = [f"Profiled {_steps(done[0]) if are_alike else 'different steps'} on {plural(len(done), 'rank')}."]
    if any(rank["last_step"] - rank["first_step"] + 1 < steps_asked for rank in done):
        lines.append("A validation, a checkpoint or the end of the training closed the window early.")
    lines.append("Traces, for Perfetto or `cof read`:")
    lines += [f"  {rank['trace']}" + ("" if are_alike else f"  ({_steps(rank)})") for rank in done[:_RANKS_LISTED]]
    if len(done) > _RANKS_LISTED:
        lines.append(f"  and {len(done) - _RANKS_LISTED:,} more beside them")
    refused = [rank for rank in found["ranks"] if not rank["trace"]]
    lines += [f"Rank {rank['rank']} was not profiled: {rank['why_not']}." for rank in refused[:_RANKS_LISTED]]
    for line in lines:
        out.print(plain(line), soft_wrap=True)
    over = ", over all ranks" if len(done) > 1 else ""
    for name, title in (("ops", "Operators, by self time"), ("kernels", "Kernels")):
        if found[name]:
            print_listing(out, listing(title + over, found[name]))
    run = shlex.quote(f"{record}:{found['segment']}")
    query = f'cof sql {run} "SELECT * FROM ops WHERE request = {found["request"]}"'
    out.print(plain(f"\nAll of them: {query}"), soft_wrap=True)
