"""A finding as text, the same for the terminal, the page and TensorBoard."""

import re
from pathlib import PurePath
from typing import NamedTuple

from cofcallbacks.analysis.summary_types import WordedChange, WordedFinding
from cofcallbacks.report.content import line_of_code, nearby

_PLACES_MOST = 2
_PLACE_SHARE_LEAST = 0.1
# Two gains that are closer than this are one to the reader.
_DIFFERENT = 0.02


class Shown(NamedTuple):
    title: str
    in_a_long_run: str | None
    evidence: str
    # What the evidence has not named yet: a label, and an owner or a line.
    cause: list[tuple[str, str]]
    advice: str
    change: str | None


def _mentions(text: str, name: str) -> bool:
    return re.search(rf"(?<!\w){re.escape(name)}(?!\w|\.\w)", text) is not None


def _in_a_long_run(finding: WordedFinding) -> str | None:
    whole, steady = finding["speedup"], finding["steady_speedup"]
    if not whole or not steady or abs(steady / whole - 1) < _DIFFERENT:
        return None
    return f"{steady:.2f}x in a long run" if steady > 1 else "no gain in a long run"


def _cause(finding: WordedFinding) -> list[tuple[str, str]]:
    said, owner = finding["evidence"], finding["owner"]
    cause = [("in", owner)] if owner and not _mentions(said, owner) else []
    for index, place in enumerate((finding["where"] or [])[:_PLACES_MOST]):
        share = place["share"]
        is_minor = index > 0 and share is not None and share < _PLACE_SHARE_LEAST
        if not is_minor and not _mentions(said, f"{PurePath(place['file']).name}:{place['line']}"):
            line = line_of_code(place["file"], place["line"], place["function"])
            cause.append(("at", line if share is None else f"{line} ({share:.0%})"))
    return cause


def _change(change: WordedChange | None) -> str | None:
    if change is None:
        return None
    now = "" if change["now"] is None else f" from {change['now']}"
    return f"{change['setting']}{now} to {change['proposed']}"


def shown(finding: WordedFinding) -> Shown:
    title, in_a_long_run = finding["kind"], _in_a_long_run(finding)
    if finding["speedup"]:
        title += f": up to {finding['speedup']:.2f}x faster without it"
        title += f" ({in_a_long_run})" if in_a_long_run else ""
    evidence, advice = finding["evidence"], finding["advice"]
    for file in {place["file"] for place in finding["where"] or ()}:
        evidence, advice = evidence.replace(file, nearby(file)), advice.replace(file, nearby(file))
    return Shown(title, in_a_long_run, evidence, _cause(finding), advice, _change(finding["change"]))
