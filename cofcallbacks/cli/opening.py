"""Opens whatever a path holds: one record, or a sweep. Only a sweep loads the sweep package."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from cofcallbacks.analysis.query import Tables
from cofcallbacks.analysis.run import load_run
from cofcallbacks.store.paths import is_sweep
from cofcallbacks.store.run_name import SegmentChoice

if TYPE_CHECKING:
    from cofcallbacks.report.page import Page


def open_tables(path: Path, segment: SegmentChoice) -> Tables:
    if not is_sweep(path):
        return Tables([(each, None) for each in load_run(path, segment).segments])
    from cofcallbacks.sweep.tables import sweep_tables

    return sweep_tables(path, segment)


def followed_page(path: Path, segment: SegmentChoice) -> Callable[[], "Page"]:
    """It makes the first page, so that a bad path is an error now and not in the browser."""
    from cofcallbacks.report.latest_page import LatestPage

    if not is_sweep(path):
        return LatestPage(load_run(path, segment).path, segment)
    page_of(path, segment)
    return partial(page_of, path, segment)


def page_of(path: Path, segment: SegmentChoice) -> "Page":
    # Here, since a query has no use for plotly.
    from cofcallbacks.report.run_page import run_page
    from cofcallbacks.report.sweep_page import sweep_page

    if not is_sweep(path):
        return run_page(load_run(path, segment))
    from cofcallbacks.sweep.results import Results

    results = Results(path)
    return sweep_page(path.resolve().name, results.ranked(), results.metric)
