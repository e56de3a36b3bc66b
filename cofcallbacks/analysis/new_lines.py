"""The files of one table, handed out in pieces of whole lines, each line once."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from cofcallbacks.schema import KIB, MIB

# A file with its rank. What the launcher measured has none.
Part = tuple[int | None, Path]

PIECES_BYTES = 32 * MIB
# Each piece costs a query, and its rows cost memory. So pieces of long lines are longer, by up to so many times.
_SHORT_LINE_BYTES, _LONGER_MOST = 140, 3
_PIECE_LEAST_BYTES = 16 * KIB
_SEAM_BYTES = 256


@dataclass
class _Place:
    rank: int | None
    read_bytes: int = 0
    size_bytes: int = 0
    # The first and the last bytes that were read. A file that still has them has only grown, even if it was copied.
    seams: bytes = b""


def _seams(file: BinaryIO, read_bytes: int) -> bytes:
    length = min(read_bytes, _SEAM_BYTES)
    return b"".join(os.pread(file.fileno(), length, start) for start in (0, read_bytes - length))


def _whole_lines(text: bytes) -> bytes:
    """Without a last line that is still being written. One that lacks only its line break is whole."""
    if text.endswith(b"\n"):
        return text
    end = text.rfind(b"\n") + 1
    try:
        json.loads(text[end:])
    except (ValueError, RecursionError):
        return text[:end]
    return text


class NewLines:
    def __init__(self) -> None:
        self._places: dict[Path, _Place] = {}
        self._line_bytes = 0

    def look(self, parts: Sequence[Part]) -> bool:
        """Notes how long the files are now. False if something that was handed out is no longer there."""
        for rank, path in parts:
            self._places.setdefault(path, _Place(rank))
        for path, place in self._places.items():
            try:
                with path.open("rb") as file:
                    place.size_bytes = os.fstat(file.fileno()).st_size
                    if _seams(file, place.read_bytes) != place.seams:
                        return False
            except FileNotFoundError:
                place.size_bytes = 0
            if place.size_bytes < place.read_bytes:
                return False
        return True

    @property
    def unread(self) -> list[Part]:
        return [(place.rank, path) for path, place in self._places.items() if place.read_bytes < place.size_bytes]

    def pieces(self, parts: Iterable[Part]) -> Iterator[tuple[int | None, bytes]]:
        """The next piece of each of these files, with its rank."""
        all_bytes = int(PIECES_BYTES * min(_LONGER_MOST, max(1, self._line_bytes / _SHORT_LINE_BYTES)))
        piece_bytes = max(min(_PIECE_LEAST_BYTES, PIECES_BYTES), all_bytes // len(self._places))
        return ((rank, text) for rank, path in parts if (text := self._next(path, piece_bytes)))

    def _next(self, path: Path, piece_bytes: int) -> bytes:
        place = self._places[path]
        left_bytes = place.size_bytes - place.read_bytes
        try:
            with path.open("rb") as file:
                file.seek(place.read_bytes)
                text = file.read(min(piece_bytes, left_bytes))
                text += file.readline(left_bytes - len(text))
                is_last = len(text) == left_bytes or not text.endswith(b"\n")
                text = _whole_lines(text)
                place.read_bytes += len(text)
                self._line_bytes = text.find(b"\n")
                place.seams = _seams(file, place.read_bytes)
        except FileNotFoundError:
            text, is_last = b"", True
        if is_last:
            place.size_bytes = place.read_bytes
        return text
