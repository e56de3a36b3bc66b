"""Reads a CSV file of ours that a spreadsheet may have saved again."""

import csv
import io
from pathlib import Path
from typing import NamedTuple

from cofcallbacks.errors import InputError

_SEPARATORS = ",;\t|"


class Line(NamedTuple):
    number: int
    cells: list[str]


def read_lines(path: Path) -> list[Line]:
    """The rows that are not empty, split at the separator that the first of them uses most."""
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.")
    first = next((line for line in text.splitlines() if line.strip(f" {_SEPARATORS}")), "")
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=max(_SEPARATORS, key=first.count), strict=True)
    try:
        lines = [Line(reader.line_num, cells) for cells in reader if any(cell.strip() for cell in cells)]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}. Mend that line's quotes.") from None
    # Excel's hint of the separator.
    return lines[1:] if first.lower().startswith("sep=") else lines
