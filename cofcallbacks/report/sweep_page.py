"""The panels of a sweep."""

from collections import Counter
from collections.abc import Sequence

from cofcallbacks.analysis.ranking import Candidate
from cofcallbacks.report import charts, sweep_table
from cofcallbacks.report.content import plural
from cofcallbacks.report.page import Page, Panel
from cofcallbacks.schema import GIB
from cofcallbacks.schema.sweep import Metric

_ROWS_SHOWN = 2000
_COSTS = (("peak_memory_bytes", 1 / GIB, "peak memory (GiB)"), ("j_per_sample", 1.0, "joules a sample"))


def sweep_page(name: str, ranked: Sequence[Candidate], metric: Metric) -> Page:
    listing, shown = sweep_table.ranking(ranked, metric), sweep_table.varied([c.parameters for c in ranked])
    notes = sweep_table.notes(ranked, metric)
    if len(ranked) > _ROWS_SHOWN:
        notes.append(f"These are the first {_ROWS_SHOWN:,}. summary.csv has all.")
    panels = [Panel(listing.title, listing=listing._replace(rows=listing.rows[:_ROWS_SHOWN]), notes=notes, wide=True)]
    for cost, scale, title in _COSTS:
        points = [
            (sweep_table.label(candidate.parameters, shown), value * scale, speed, candidate.pareto)
            for candidate in ranked[:_ROWS_SHOWN]
            if not candidate.disturbed
            and (value := candidate.mean(cost))
            and (speed := candidate.mean("samples_per_s"))
        ]
        if points:
            panels.append(Panel(f"Speed against {title}", charts.pareto(points, title, "samples/s"), wide=True))
    statuses = Counter(candidate.status for candidate in ranked)
    best = [(sweep_table.label(ranked[0].parameters, shown), "best, tied" if ranked[0].tie else "best")]
    tiles = [*(best if ranked[0].rank else []), *((str(count), status) for status, count in statuses.items())]
    status = "unfinished" if statuses.keys() & {"pending", "stale", "incomplete", "interrupted"} else "completed"
    return Page(name, f"a sweep of {plural(len(ranked), 'configuration')}", status, tiles, panels)
