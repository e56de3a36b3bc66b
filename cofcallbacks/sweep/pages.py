"""The page of whatever a path holds: a sweep, or one record."""

from pathlib import Path

from cofcallbacks.analysis.run import SegmentChoice, load_run
from cofcallbacks.report.page import Page
from cofcallbacks.report.run_page import run_page
from cofcallbacks.report.sweep_page import sweep_page
from cofcallbacks.sweep import folder
from cofcallbacks.sweep.results import Results


def page_of(path: Path, segment: SegmentChoice) -> Page:
    if not folder.is_sweep(path):
        return run_page(load_run(path, segment))
    results = Results(path)
    return sweep_page(path.resolve().name, results.ranked(), results.metric)
