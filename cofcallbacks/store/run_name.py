"""`RUN:N`, the name of one segment of a record."""

import re
from pathlib import Path
from typing import Literal

from cofcallbacks.errors import InputError

SegmentChoice = int | Literal["all"] | None

_WITH_SEGMENT = re.compile(r"(.+):([0-9]+|all)", re.IGNORECASE | re.DOTALL)


def split_segment(path: Path, segment: SegmentChoice = None) -> tuple[Path, SegmentChoice]:
    """The path without its `:N`, and the segment. A folder that really has such a name, say a time of day, wins."""
    named = _WITH_SEGMENT.fullmatch(str(path))
    if not named or path.exists() or not Path(named[1]).is_dir():
        return path, segment
    chosen: SegmentChoice = int(named[2]) if named[2].isdecimal() else "all"
    if segment not in (None, chosen):
        raise InputError(f"{path} names segment {chosen}, but segment {segment} was asked for too. Give one.")
    return Path(named[1]), chosen
