"""Summaries in the terminal."""

import io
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
from cofcallbacks.analysis.wording import some
from cofcallbacks.report import content, job
from cofcallbacks.report.content import Listing, PlacedFailure
from cofcallbacks.report.finding import Shown, shown
from cofcallbacks.report.now import now_facts

_PIPED_WIDTH = 160
_CELL_CHARS_MOST = 90
# Of a screen's 24, one is the blank line above, and one the prompt below.
_CLOSING_LINES_MOST = 22
# How many findings are shown, and whether the phases get their table. The first that fits is taken.
_LAYOUTS = ((3, True), (3, False), (2, False))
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


def _print_finding(out: Console, finding: Shown) -> None:
    out.print(plain(finding.title), style="bold yellow")
    cause = "; ".join(f"{label} {text}" for label, text in finding.cause)
    lines = [finding.evidence, cause and f"Cause: {cause}", finding.advice]
    lines += [f"Change: {finding.change}"] if finding.change else []
    _print_trimmed(out, Padding.indent(Text(plain("\n".join(filter(None, lines)))), 2))


def _print_verdict(out: Console, summary: Summary, short: bool, findings_most: int | None = None) -> None:
    for failure in content.failures(summary):
        _print_failure(out, failure._replace(traceback=None) if short else failure)  # Python has just printed it.
    if note := content.later_note(summary):
        out.print(note, style="yellow")
    if not summary["complete"]:
        out.print(plain(f"Missing from the record: {summary['unmeasured']['rows']}."), style="yellow")
    if notice := content.no_step_notice(summary):
        out.print(". ".join(notice), style="bold yellow")
    findings = summary["findings"][:findings_most]
    for finding in findings:
        _print_finding(out, shown(finding))
        if not short:
            out.print()
    if rest := [finding["kind"] for finding in summary["findings"][len(findings) :]]:
        out.print(plain(f"And {content.plural(len(rest), 'more finding')}: {some(rest, ', ')}."), style="yellow")
    if content.is_clean(summary):
        out.print(content.no_findings(summary), style="green")
    if content.is_clean(summary) or (short and findings):
        out.print()
    out.print(plain(f"cofcallbacks: {content.headline(summary)}"), style="bold")


def _print_phases(out: Console, summary: Summary) -> None:
    if summary["ranks"] and (phases := content.phases(summary)).rows:
        print_listing(out, phases, titled=False)
        out.print()


def _print_closing(out: Console, summary: Summary, record: Path, findings_most: int, has_table: bool) -> None:
    _print_verdict(out, summary, True, findings_most)
    if has_table:
        _print_phases(out, summary)
    print_facts(out, [*job.brief(summary), *(content.facts if has_table else content.facts_in_brief)(summary)])
    segment = f" --segment {summary['segment']}" if summary["segments"] > 1 else ""
    out.print(plain(f"Reopen with: cof read {shlex.quote(content.nearby(record))}{segment}"), soft_wrap=True)


def _fitting_layout(width: int, summary: Summary, record: Path) -> tuple[int, bool]:
    for layout in _LAYOUTS[:-1]:
        trial = console()
        trial.file, trial.width = (text := io.StringIO()), width
        _print_closing(trial, summary, record, *layout)
        if text.getvalue().count("\n") <= _CLOSING_LINES_MOST:
            return layout
    return _LAYOUTS[-1]


def print_summary(out: Console, summary: Summary, record: Path, short: bool = False, verbose: bool = False) -> None:
    """`short`: as it closes a run, on one screen."""
    if short:
        _print_closing(out, summary, record, *_fitting_layout(out.width, summary, record))
        return
    _print_verdict(out, summary, short)
    if now := now_facts(summary):
        print_facts(out, now)
        out.print()
    _print_phases(out, summary)
    print_facts(out, [*content.inside(summary), *content.facts(summary), *job.brief(summary), *job.saving(summary)])
    for listing in filter(None, [job.time_table(summary), job.segments_table(summary)]):
        print_listing(out, listing)
    _print_details(out, summary, verbose)


def print_trace_summary(out: Console, summary: TraceSummary, verbose: bool = False) -> None:
    counts = f"{content.plural(summary['kernels'], 'kernel')}, {summary['comm_kernels']} of them NCCL"
    out.print(plain(f"{summary['trace']}: rank {summary['rank']}, {counts}"), style="bold", soft_wrap=True)
    print_facts(out, [("GPU", content.gpu_fact(summary["gpu"]))] if summary["gpu"] else [])
    _print_details(out, summary, verbose)


def _print_details(out: Console, summary: Digest, verbose: bool) -> None:
    for listing in content.captured(summary):
        print_listing(out, listing)
    reasons = content.unmeasured(summary)
    if reasons and not verbose:
        out.print(f"\n{_unmeasured_line([names for names, _ in reasons], out.width)}", style="dim", soft_wrap=True)
    elif reasons:
        out.print("\nNot measured", style="bold dim")
        for names, reason in reasons:
            _print_trimmed(out, Padding.indent(Text(plain(f"{names}: {reason}"), style="dim"), 2))


def _unmeasured_line(groups: list[str], width: int) -> str:
    """As many as fit, each standing for those that share its reason."""
    names = [plain(group.partition(", ")[0]).replace("\n", " ") for group in groups]
    lines = (f"Not measured: {some(names, ', ', most)}. --verbose says why." for most in range(len(names), 0, -1))
    return next((line for line in lines if len(line) <= width), "Some figures were not measured. --verbose says why.")
