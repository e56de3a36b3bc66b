"""A page of panels, and its HTML."""

from dataclasses import dataclass, field

import jinja2
from plotly.offline import get_plotlyjs

from cofcallbacks.analysis.summary_types import WordedFinding
from cofcallbacks.report.charts import Chart
from cofcallbacks.report.content import Listing, PlacedFailure, is_numeric
from cofcallbacks.report.finding import shown


@dataclass
class Panel:
    title: str
    chart: Chart | None = None
    listing: Listing | None = None
    # The parts of a bar: a phase and its share.
    shares: list[tuple[str, float]] = field(default_factory=list)
    colours: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    wide: bool = False


@dataclass
class Page:
    title: str
    subtitle: str
    status: str
    # A figure and its label.
    tiles: list[tuple[str, str]]
    panels: list[Panel]
    failure: PlacedFailure | None = None
    # None on a page that has no place for them; empty for a healthy run.
    findings: list[WordedFinding] | None = None
    # A heading and its text, shown before the figures.
    notice: tuple[str, str] | None = None


_templates = jinja2.Environment(loader=jinja2.PackageLoader("cofcallbacks.report"), autoescape=True)
_templates.globals |= {"is_numeric": is_numeric, "shown": shown}


def render_panels(page: Page) -> str:
    return _templates.get_template("panels.html").render(page=page)


def render(page: Page, follow: bool = False) -> str:
    """`follow`: the page asks its server for new panels every few seconds."""
    return _templates.get_template("page.html").render(page=page, follow=follow, plotly=get_plotlyjs())
