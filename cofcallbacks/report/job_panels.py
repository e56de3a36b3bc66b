"""The page's panels for a job that was restarted."""

from collections.abc import Iterator, Mapping

from cofcallbacks.analysis.summary_types import Summary
from cofcallbacks.report import job
from cofcallbacks.report.page import Panel

_COLOURS = {"kept steps": "#2e9e6b", "redone steps": "#f2a63b", "down": "#4a4f57"}


def panels(summary: Summary, phase_colours: Mapping[str, str]) -> Iterator[Panel]:
    if notes := [f"{label}: {text}" for label, text in (*job.brief(summary), *job.saving(summary))]:
        colours = {**phase_colours, **_COLOURS}
        yield Panel(
            "The whole job",
            listing=job.time_table(summary),
            shares=job.shares(summary),
            colours=colours,
            notes=notes,
            wide=True,
        )
    if listing := job.segments_table(summary):
        yield Panel(listing.title, listing=listing, wide=True)
