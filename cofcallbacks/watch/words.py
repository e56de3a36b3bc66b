"""What the views of a run and of a sweep say alike."""

from collections.abc import Sequence

from rich.text import Text

from cofcallbacks.analysis.summary_types import Progress, WordedFinding
from cofcallbacks.analysis.wording import duration, number
from cofcallbacks.report.content import plural
from cofcallbacks.report.finding import shown
from cofcallbacks.watch.pen import BAD, DIM, GOOD, WARN, Pen

# A heading, its text and the heading's style.
Notice = tuple[str, str, str]

_STYLES = {"running": GOOD, "completed": GOOD, "interrupted": WARN, "unfinished": WARN, "waiting": WARN}
_TABLE_FROM_LINES = 8


def style_of(state: str) -> str:
    return _STYLES.get(state, BAD)


def speeds(progress: Progress) -> list[str]:
    rates = {"tokens/s": progress["tokens_per_s"], "samples/s": progress["samples_per_s"]}
    step = [f"{duration(step_s)} a step"] if (step_s := progress["step_s"]) else []
    return [*(f"{number(rate)} {unit}" for unit, rate in rates.items() if rate), *step]


def notice_of(finding: WordedFinding) -> Notice:
    said = shown(finding)
    gain = f" (up to {finding['speedup']:.2f}x faster without it)" if finding["speedup"] else ""
    cause = "; ".join(f"{label} {text}" for label, text in said.cause)
    text = " ".join(filter(None, [said.evidence, cause and f"Cause: {cause}.", said.advice]))
    return f"{finding['kind']}{gain}:", text, BAD if finding["kind"] in ("hang", "diverged") else f"bold {WARN}"


def notice_lines(pen: Pen, notices: Sequence[Notice], room: int) -> list[Text]:
    """Each gets a line, and what room is left goes to the first ones. The last line counts any that get none."""
    fitting = notices if len(notices) <= room else notices[: max(1, room - 1)]
    rest = [pen.line((f"and {plural(len(notices) - len(fitting), 'more finding')}", DIM))] * (fitting != notices)
    lines: list[Text] = []
    for at, notice in enumerate(fitting):
        lines += pen.paragraph(*notice, max(1, room - len(lines) - len(rest) - (len(fitting) - at - 1)))
    return [*lines, *rest][: max(0, room)]


def body(pen: Pen, notices: Sequence[Notice], rows: int, room: int) -> tuple[list[Text], int]:
    """Shares the room below the figures: the notices' lines, and how many of a table's rows fit under them."""
    table_least = min(rows + 2, 6, room // 2) if rows and room >= _TABLE_FROM_LINES else 0
    lines = notice_lines(pen, notices, room - table_least - 1)
    lines = [pen.line(), *lines] if lines else []
    fit = room - len(lines) - 2  # A blank line, and the header.
    return lines, rows if rows <= fit else max(0, fit - 1)
