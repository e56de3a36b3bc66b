"""The panels of one run. A panel without data is left out."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from cofcallbacks.analysis import series
from cofcallbacks.analysis.memory import is_the_hosts
from cofcallbacks.analysis.phases import in_order
from cofcallbacks.analysis.run import Run
from cofcallbacks.analysis.summary_types import Summary
from cofcallbacks.analysis.wording import duration, flat, number, size
from cofcallbacks.report import charts, content, job_panels
from cofcallbacks.report.content import Listing
from cofcallbacks.report.page import Page, Panel
from cofcallbacks.schema import DATA, GENERATION


def _tiles(summary: Summary) -> list[tuple[str, str]]:
    tiles: list[tuple[float | None, Callable[[float], str], str]] = [
        (summary["wall_s"], duration, "wall time"),
        (summary["step_s"]["p50"] if summary["step_s"] else None, duration, "median step"),
        (summary["samples_per_s"], number, "samples/s"),
        (summary["tokens_per_s"], number, "tokens/s"),
        (summary["generated_tokens_per_s"], number, "generated tokens/s"),
        (summary["mfu"], "{:.1%}".format, "MFU"),
        (summary["peak_memory_bytes"], size, "peak memory"),
        (summary["energy_j"], number, "joules"),
        (summary["co2_g"], number, "g CO2"),
    ]
    return [(show(value), label) for value, show, label in tiles if value is not None]


def _pairs(title: str, values: Mapping[str, object]) -> Iterator[Panel]:
    if rows := [[name, str(value)] for name, value in flat(values).items() if value is not None]:
        yield Panel(title, listing=Listing(title, [], rows))


def _panels(run: Run) -> Iterator[Panel]:
    summary, rows = run.summary, run.rows
    facts = dict(content.facts(summary))
    timed = [f"{phase}: {facts[phase]}" for phase in (DATA, GENERATION) if phase in facts]
    colours = charts.phase_colours(in_order(summary["time_s"], rows.step_phases))

    def notes(*labels: str) -> list[str]:
        return [facts[label] for label in labels if label in facts]

    for failure in content.failures(summary)[1:]:
        yield Panel(failure.place, notes=[failure.error, *filter(None, [failure.advice])], wide=True)
    if not summary["complete"]:
        yield Panel("Missing from the record", notes=[summary["unmeasured"]["rows"]], wide=True)
    yield from job_panels.panels(summary, colours)
    if summary["ranks"] and summary["wall_s"]:
        shares = [(phase, total_s / summary["wall_s"]) for phase, total_s in summary["time_s"].items() if total_s]
        yield Panel(
            "Where the wall time went",
            listing=content.phases(summary),
            shares=shares,
            colours=colours,
            notes=[*timed, *(f"{label}: {text}" for label, text in content.inside(summary)), *notes("GPU")],
        )
    if len(table := series.phases_over_steps(rows)):
        yield Panel("Phases over steps", charts.phases_over_steps(table, colours))
    if summary["memory"] and len(table := series.memory_over_steps(rows)):
        on_device = not is_the_hosts(summary["memory"]["source"])
        chart = charts.memory(table, on_device) if len(table) > 1 else None  # One point draws no line.
        yield Panel("Memory", chart, notes=notes("memory", "split"))
    if watts := series.power_over_time(rows):
        yield Panel("Power", charts.power(watts), notes=notes("energy"))
    if len(table := series.phases_by_rank(rows)) > 1:
        yield Panel("Ranks side by side", charts.phases_by_rank(table, colours))
    for listing in content.captured(summary):
        yield Panel(listing.title, listing=listing, wide=listing.title in (content.LINES, content.MODULES))
    yield from _pairs("Settings", summary["settings"])
    yield from _pairs("Environment", summary["environment"])
    yield from _pairs("Not measured", dict(content.unmeasured(summary)))


def _name(record: Path) -> str:
    """Every default record is called `cof` or `_cof`, so its parent tells more."""
    return record.parent.name if record.name in ("cof", "_cof") else record.name


def _badge(summary: Summary) -> str:
    """Green only where all is well."""
    if summary["later_failure"]:
        return summary["later_failure"]["status"]
    if summary["status"] != "completed":
        return summary["live"] or summary["status"]
    return "unfinished" if summary["later_unfinished"] else "completed" if summary["complete"] else "incomplete"


def run_page(run: Run) -> Page:
    summary = run.summary
    failure = next(iter(content.failures(summary)), None)
    about = [summary["settings"].get("model"), summary["framework"], content.headline(summary).partition(", ")[2]]
    findings = summary["findings"] if summary["findings"] or content.is_clean(summary) else None
    subtitle = ". ".join(filter(None, [", ".join(str(part) for part in about if part), content.later_note(summary)]))
    panels, notice = list(_panels(run)), content.no_step_notice(summary)
    return Page(_name(run.path), subtitle, _badge(summary), _tiles(summary), panels, failure, findings, notice)
