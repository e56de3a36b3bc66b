"""Summaries in the terminal."""

import re
import shlex
from collections.abc import Iterable
from pathlib import Path

from rich import box
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from cofcallbacks.analysis.summary_types import Digest, Summary, TraceSummary
from cofcallbacks.report import content
from cofcallbacks.report.content import Listing, PlacedFailure

_PIPED_WIDTH = 160
_CELL_CHARS_MOST = 90
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def console(stderr: bool = False) -> Console:
    # No markup: names and messages are the user's text.
    made = Console(stderr=stderr, markup=False, highlight=False, emoji=False, force_jupyter=False)
    if not made.is_terminal:
        made.width = _PIPED_WIDTH
    return made


def plain(text: str) -> str:
    """Without the characters that a terminal would take for commands."""
    return _CONTROL.sub("?", text)


def _print_trimmed(out: Console, block: RenderableType) -> None:
    """rich pads each line to the block's width, which wraps in a narrower window and clutters a log."""
    for segments in out.render_lines(block, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        out.print(line, soft_wrap=True)


def print_listing(out: Console, listing: Listing, titled: bool = True) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, name in enumerate(listing.header):
        numeric = content.is_numeric(listing, index)
        table.add_column(Text(plain(name)), justify="right" if numeric else "left", overflow="fold")
    for row in listing.rows:
        cells = (cell if len(cell) <= _CELL_CHARS_MOST else cell[: _CELL_CHARS_MOST - 1] + "…" for cell in row)
        table.add_row(*(Text(plain(cell)) for cell in cells))
    if titled:
        out.print(f"\n{listing.title}", style="bold")
    _print_trimmed(out, table)


def print_facts(out: Console, facts: Iterable[tuple[str, str]], style: str = "") -> None:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold")
    grid.add_column(overflow="fold")
    for label, text in facts:
        grid.add_row(Text(plain(label)), Text(plain(text)), style=style)
    if grid.rows:
        _print_trimmed(out, grid)


def _print_failure(out: Console, failure: PlacedFailure) -> None:
    out.print(plain(f"{failure.place}: {failure.error}"), style="bold red", soft_wrap=True)
    if failure.traceback:
        out.print(plain(failure.traceback.rstrip()), style="dim", soft_wrap=True)
    if failure.advice:
        out.print(plain(failure.advice), style="yellow")
    out.print()


def print_summary(out: Console, summary: Summary, record: Path, short: bool = False) -> None:
    for failure in content.failures(summary):
        _print_failure(out, failure._replace(traceback=None) if short else failure)  # Python has just printed it.
    if note := content.later_note(summary):
        out.print(note, style="yellow")
    out.print(plain(f"cofcallbacks: {content.headline(summary)}"), style="bold")
    if not summary["complete"]:
        out.print(plain(f"Missing from the record: {summary['unmeasured']['rows']}."), style="yellow")
    if notice := content.no_step_notice(summary):
        out.print(". ".join(notice), style="bold yellow")
    if summary["ranks"] and (phases := content.phases(summary)).rows:
        print_listing(out, phases, titled=False)
        out.print()
    print_facts(out, content.facts(summary))
    for finding in summary["findings"]:
        out.print(f"\n{content.finding_title(finding)}", style="bold yellow")
        _print_trimmed(out, Padding.indent(Text(plain(f"{finding['evidence']}\n{finding['advice']}")), 2))
    if content.is_clean(summary):
        so_far = " so far" if summary["making_progress"] else ""
        out.print(f"\nNo findings{so_far}: nothing stands out in this run.", style="green")
    if short:
        segment = f" --segment {summary['segment']}" if summary["segments"] > 1 else ""
        out.print(plain(f"Reopen with: cof read {shlex.quote(_nearby(record))}{segment}"), soft_wrap=True)
    else:
        _print_details(out, summary)


def print_trace_summary(out: Console, summary: TraceSummary) -> None:
    counts = f"{content.plural(summary['kernels'], 'kernel')}, {summary['comm_kernels']} of them NCCL"
    out.print(plain(f"{summary['trace']}: rank {summary['rank']}, {counts}"), style="bold", soft_wrap=True)
    print_facts(out, [("GPU", content.gpu_fact(summary["gpu"]))] if summary["gpu"] else [])
    _print_details(out, summary)


def _print_details(out: Console, summary: Digest) -> None:
    for listing in content.captured(summary):
        print_listing(out, listing)
    reasons = content.unmeasured(summary)
    if reasons:
        out.print("\nNot measured", style="bold dim")
        for names, reason in reasons:
            _print_trimmed(out, Padding.indent(Text(plain(f"{names}: {reason}"), style="dim"), 2))


def _nearby(record: Path) -> str:
    return str(record.relative_to(Path.cwd()) if record.is_relative_to(Path.cwd()) else record)
