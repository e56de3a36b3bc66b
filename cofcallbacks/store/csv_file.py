"""The text of our CSV files: as we write it, and as a spreadsheet may have saved it again."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cofcallbacks.errors import InputError

_SEPARATORS = ",;\t|"
# Excel's hint of the separator.
_HINT = re.compile(rf"sep=([{_SEPARATORS}])[{_SEPARATORS} ]*", re.IGNORECASE)


class Line(NamedTuple):
    number: int
    cells: list[str]


def rows_text(rows: Iterable[Iterable[Any]], quote_all: bool = False) -> str:
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL).writerows(rows)
    return text.getvalue()


def header_text(columns: Sequence[str]) -> str:
    """In quotes, a name such as `q|k|v` cannot pass for three, nor a name's first character for the file's BOM."""
    return rows_text([columns], quote_all=any(mark in name for name in columns for mark in f"{_SEPARATORS}\ufeff"))


def _read_text(path: Path) -> str:
    try:
        return path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None


def _split(path: Path, text: str, separator: str) -> list[Line]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, strict=True)
    limit = csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # One cell may hold a whole tensor.
    try:
        return [Line(reader.line_num, cells) for cells in reader]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}. Mend that line's quotes.") from None
    finally:
        csv.field_size_limit(limit)


def _filled(lines: list[Line]) -> list[Line]:
    return [line for line in lines if any(cell.strip() for cell in line.cells)]


class _Evidence(NamedTuple):
    """What speaks for one way to split a file, weightiest first."""

    several_names: bool
    rows_fill_header: bool
    one_name: bool
    no_row_wider: bool
    several_columns: bool


def _evidence(lines: list[Line], names: Collection[str]) -> _Evidence:
    header, *rows = [line.cells for line in lines] or [[]]
    known = sum(cell in names or cell.strip().lower() in names for cell in header)
    width = max(map(len, rows), default=len(header))
    return _Evidence(known > 1, width >= len(header), known > 0, width <= len(header), len(header) > 1)


def _lines(path: Path, text: str, names: Collection[str]) -> list[Line]:
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.")
    first = next((line for line in text.splitlines() if line.strip(f" {_SEPARATORS}")), "")
    if hint := _HINT.fullmatch(first):
        return _filled(_split(path, text, hint[1]))[1:]
    unquoted = re.sub(r'"[^"]*"', "", first)
    readings, error = {}, None
    for separator in (mark for mark in _SEPARATORS if mark == "," or mark in unquoted):
        try:
            readings[separator] = _filled(_split(path, text, separator))
        except InputError as broken:
            error = broken
    evidence = {separator: _evidence(lines, names) for separator, lines in readings.items()}
    # Almost any text reads as one column, which must not hide a broken row.
    if error and not any(found.several_columns or found.one_name for found in evidence.values()):
        raise error
    best, *tied = [separator for separator, found in evidence.items() if found == max(evidence.values())]
    if tied and evidence[best].several_columns:
        raise InputError(f"{path} can be split at {best!r} and at {tied[0]!r}. Put the names in its header in quotes.")
    return readings[best]


def read_lines(path: Path, names: Collection[str]) -> list[Line]:
    """The rows that are not empty. `names` are columns that the file is likely to have."""
    return _lines(path, _read_text(path), names)


def read_table(path: Path, names: Collection[str]) -> list[list[str]]:
    """The header and the rows. A file that is to the letter as we write it is taken as it is, empty rows too."""
    text = _read_text(path)
    try:
        header, *rows = [line.cells for line in _split(path, text, ",")] or [[]]
    except InputError:
        header, rows = [], []
    if header and all(len(row) == len(header) for row in rows) and text == header_text(header) + rows_text(rows):
        return [header, *rows]
    return [line.cells for line in _lines(path, text, names)]
