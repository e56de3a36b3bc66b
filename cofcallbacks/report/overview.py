"""The list of records, in the terminal."""

import time
from collections.abc import Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from cofcallbacks.analysis.overview import DAMAGED, Listed
from cofcallbacks.analysis.wording import duration, number
from cofcallbacks.report.content import nearby
from cofcallbacks.report.terminal import plain

_HEADER = ("record", "started", "status", "speed", "finding", "command")
_COMMAND_LEAST = 20
_GAP = "  "
_STYLES = {"completed": "green", "running": "cyan", **dict.fromkeys(("stuck", "dead", "failed", "oom", DAMAGED), "red")}


def _speed(listed: Listed) -> str:
    rates = {"tokens/s": listed["tokens_per_s"], "samples/s": listed["samples_per_s"]}
    by_step = f"{duration(listed['step_s'])}/step" if listed["step_s"] else "-"
    return next((f"{number(rate)} {unit}" for unit, rate in rates.items() if rate), by_step)


def _cells(listed: Listed) -> list[str]:
    runs = listed["runs"]
    cells = [
        nearby(listed["path"]),
        time.strftime("%Y-%m-%d %H:%M", time.localtime(listed["start_s"])) if listed["start_s"] else "-",
        listed["status"],
        _speed(listed),
        f"sweep {runs.get('completed', 0)}/{sum(runs.values())}" if runs else listed["finding"] or "-",
        listed["command"] or listed["error"] or "-",
    ]
    return [" ".join(plain(cell).split()) for cell in cells]


def _lines(widths: Sequence[int], width: int) -> list[list[int]]:
    """The columns of each line. Those for which there is no room go on in the next."""
    lines: list[list[int]] = [[]]
    used = 0
    for column, needed in enumerate([*widths[:-1], min(widths[-1], _COMMAND_LEAST)]):
        if lines[-1] and used + needed > width:
            lines.append([])
            used = len(_GAP)
        lines[-1].append(column)
        used += needed + len(_GAP)
    return lines


def print_overview(out: Console, records: Sequence[Listed], width: int) -> None:
    """Only the command is ever cut short, so that a record's name can be copied."""
    rows = [list(_HEADER), *map(_cells, records)]
    widths = [max(cell_len(row[column]) for row in rows) for column in range(len(_HEADER))]
    lines = _lines(widths, width)
    for row in rows:
        styles = ["bold"] * len(row) if row is rows[0] else ["", "", _STYLES.get(row[2], "yellow"), "", "yellow", "dim"]
        for columns in lines:
            line = Text("" if columns is lines[0] else _GAP)
            for column in columns:
                line.append(row[column] + " " * (widths[column] - cell_len(row[column])) + _GAP, styles[column])
            line.rstrip()
            if columns is lines[-1]:
                line.truncate(width, overflow="ellipsis")
            out.print(line, soft_wrap=True)
