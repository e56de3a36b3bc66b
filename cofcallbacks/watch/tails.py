"""A few rows of a table's file, at a cost that does not grow with the file."""

import contextlib
import os
from pathlib import Path
from typing import TypeVar

import msgspec

from cofcallbacks.schema import KIB

SomeRow = TypeVar("SomeRow", bound=msgspec.Struct)

_PIECE_BYTES = 8 * KIB


def _rows(lines: list[bytes], kind: type[SomeRow]) -> list[SomeRow]:
    """A line that is cut at either end is no object of the kind, and is left out."""
    rows, decode = [], msgspec.json.Decoder(kind).decode
    for line in lines:
        try:
            rows.append(decode(line))
        except (msgspec.DecodeError, UnicodeError):
            continue
    return rows


def last_rows(path: Path, kind: type[SomeRow]) -> list[SomeRow]:
    with contextlib.suppress(OSError), path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _PIECE_BYTES))
        return _rows(file.read(_PIECE_BYTES).splitlines(), kind)
    return []


def spread_rows(path: Path, kind: type[SomeRow], groups: int) -> list[list[SomeRow]]:
    """Up to so many groups of rows, evenly spaced from the file's start to its end."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        size_bytes = file.seek(0, os.SEEK_END)
        if size_bytes <= groups * _PIECE_BYTES:
            file.seek(0)
            rows = _rows(file.read(size_bytes).splitlines(), kind)
            count = min(groups, len(rows))
            return [rows[at * len(rows) // count : (at + 1) * len(rows) // count] for at in range(count)]
        found = []
        for at in range(groups):
            file.seek(at * (size_bytes - _PIECE_BYTES) // (groups - 1))
            found.append(_rows(file.read(_PIECE_BYTES).splitlines(), kind))
        return found
    return []
