"""A run's verdict in TensorBoard's text tab."""

import html
import re
import threading
from collections.abc import Callable, Iterator, Sequence

from cofcallbacks.analysis.summary_types import Summary
from cofcallbacks.errors import give_up
from cofcallbacks.report import content
from cofcallbacks.report.finding import shown

# Takes a tag, Markdown and a step.
Board = Callable[[str, str, int], None]

TAG = "cof_findings"
_WAIT_S = 5.0
# An underscore within a word marks nothing. At a line's start, more signs do, and so does a number with a dot.
_MARKS = re.compile(r"[\\`*\[\]#|~]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|^\d(?=\d*\.)")


def escaped(text: str) -> str:
    """On one line, and with nothing left that Markdown or HTML would act on."""
    line = " ".join("".join(each if each.isprintable() else " " for each in text).split())
    return _MARKS.sub(lambda mark: f"&#{ord(mark[0])};", html.escape(line, quote=False))


def _with_code(text: str) -> str:
    """Our sentences put names between backticks."""
    pieces = re.split(r"(`[^`]+`)", text)
    parts = (
        f"<code>{escaped(piece[1:-1])}</code>" if index % 2 else escaped(piece) for index, piece in enumerate(pieces)
    )
    return "".join(
        (" " if piece[:1].isspace() else "") + part + (" " if piece[-1:].isspace() else "")
        for piece, part in zip(pieces, parts, strict=True)
    ).strip()


def _paragraphs(summary: Summary) -> Iterator[str]:
    for failure in content.failures(summary):
        yield f"### {escaped(failure.place)}"
        yield from map(escaped, filter(None, [failure.error, failure.advice]))
    if not summary["complete"]:
        yield escaped(f"Missing from the record: {summary['unmeasured']['rows']}.")
    for finding in map(shown, summary["findings"]):
        yield f"### {escaped(finding.title)}"
        yield _with_code(finding.evidence)
        if finding.cause:
            yield "Cause: " + "; ".join(f"{label} <code>{escaped(name)}</code>" for label, name in finding.cause)
        yield _with_code(finding.advice)
        if finding.change:
            yield f"Change: <code>{escaped(finding.change)}</code>"
    if content.is_clean(summary):
        yield content.no_findings(summary)
    yield escaped(f"cofcallbacks: {content.headline(summary)}")


def post_findings(summary: Summary, boards: Sequence[Board], step: int) -> None:
    """From a thread, since a logger's disk or server may never answer."""
    markdown = "\n\n".join(_paragraphs(summary))
    errors: list[Exception] = []

    def post() -> None:
        for board in boards:
            try:
                board(TAG, markdown, step)
            except Exception as error:
                errors.append(error)

    thread = threading.Thread(target=post, name="cof-findings", daemon=True)
    try:
        thread.start()
    except RuntimeError as error:  # The interpreter is shutting down, or is out of threads.
        errors.append(error)
    else:
        thread.join(_WAIT_S)
    if errors or thread.is_alive():
        give_up("sending the findings to TensorBoard", errors[0] if errors else TimeoutError("it does not answer"))
