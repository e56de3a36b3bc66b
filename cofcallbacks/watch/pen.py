"""Lines that fit a terminal, in the characters that it can show."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from cofcallbacks.report.terminal import plain

Part = str | tuple[str, str]

LABEL_CELLS = 8
GOOD, WARN, BAD, DIM, BOLD = "green", "yellow", "bold red", "dim", "bold"


@dataclass(frozen=True)
class Pen:
    width: int
    height: int
    is_ascii: bool

    def safe(self, text: str) -> str:
        text = plain(text).replace("\n", " ").replace("\t", " ")
        encoding = "ascii" if self.is_ascii else "utf-8"
        return text.encode(encoding, "backslashreplace").decode(encoding)

    def cut(self, text: str, cells: int, keeps_end: bool = False) -> str:
        text, dots = self.safe(text), "..." if self.is_ascii else "…"
        if cell_len(text) <= cells:
            return text
        if keeps_end:
            return dots + set_cell_size(text[::-1], max(0, cells - len(dots)))[::-1]
        return set_cell_size(text, max(0, cells - len(dots))) + dots

    def line(self, *parts: Part) -> Text:
        styled = ((part, "") if isinstance(part, str) else part for part in parts)
        line = Text.assemble(*((self.safe(text), style) for text, style in styled), no_wrap=True, overflow="crop")
        line.rstrip()
        if line.cell_len > self.width:
            line.plain = set_cell_size(self.cut(line.plain, self.width), self.width)
        return line

    def labelled(self, label: str, *parts: Part) -> Text:
        return self.line((label.ljust(LABEL_CELLS), BOLD), *parts)

    def title(self, name: str, *state: Part) -> Text:
        """The state is what must not be cut."""
        right = self.line(*state)
        room = self.width - right.cell_len - 2
        if room < LABEL_CELLS:
            return right
        name = self.cut(name, room, keeps_end=True)
        return self.line((name, BOLD), " " * (room + 2 - cell_len(name)), *state)

    def paragraph(self, heading: str, text: str, style: str, lines_most: int) -> list[Text]:
        wrapped = textwrap.wrap(self.safe(f"{heading} {text}"), max(8, self.width), subsequent_indent="  ")
        if len(wrapped) > lines_most > 0:
            wrapped[lines_most - 1] += " " + wrapped[lines_most].lstrip()
        lines = [self.line(each) for each in wrapped[: max(0, lines_most)]]
        if lines:
            lines[0].stylize(style, 0, len(self.safe(heading)))
        return lines

    def bar(self, share: float, cells: int, style: str) -> list[Part]:
        done = math.floor(min(1.0, max(0.0, share)) * cells)
        full, empty = "#-" if self.is_ascii else "█░"
        return [(full * done, style), (empty * (cells - done), DIM)]

    def trend(self, values: Sequence[float | None], from_zero: bool) -> str:
        known = [value for value in values if value is not None and math.isfinite(value)]
        if len(known) < 2:
            return ""
        marks = "_.-=*#" if self.is_ascii else "▁▂▃▄▅▆▇"
        # On a linear scale, a loss's first fall would flatten all that follows.
        scaled = {value: math.log(value) if not from_zero and min(known) > 0 else value for value in known}
        low, high = 0.0 if from_zero else min(scaled.values()), max(scaled.values())
        heights = {value: round((at - low) / ((high - low) or 1.0) * (len(marks) - 1)) for value, at in scaled.items()}
        return "".join(marks[heights[value]] if value in heights else " " for value in values)

    def table(self, header: Sequence[str], rows: Sequence[tuple[Sequence[str], str]], right: set[str]) -> list[Text]:
        """Each row has its style. Empty columns are left out, and the widest gives way where the room is short."""
        columns = [at for at in range(len(header)) if any(cells[at] for cells, _ in rows)]
        styled = [(header, DIM), *rows]
        widths = {at: max(cell_len(self.safe(cells[at])) for cells, _ in styled) for at in columns}
        while columns and sum(widths.values()) + 2 * (len(columns) - 1) > self.width:
            if widths[widest := max(columns, key=widths.__getitem__)] <= LABEL_CELLS:
                break
            widths[widest] -= 1

        def cell(at: int, text: str) -> str:
            text = self.cut(text, widths[at], keeps_end=header[at] == "host")
            gap = " " * (widths[at] - cell_len(text))
            return gap + text if header[at] in right else text + gap

        return [self.line(("  ".join(cell(at, cells[at]) for at in columns), style)) for cells, style in styled]
