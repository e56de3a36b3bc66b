"""Opens a record."""

import os
from functools import cached_property
from pathlib import Path

import pandas as pd

from cofcallbacks.analysis.rows import Rows, read_table
from cofcallbacks.analysis.summary import summarise
from cofcallbacks.analysis.summary_types import Summary
from cofcallbacks.errors import InputError
from cofcallbacks.store import paths
from cofcallbacks.store.reader import Segment, main_segment, read_segment
from cofcallbacks.store.run_name import SegmentChoice, split_segment


class Run:
    """`summary` is a dict, and `table(name)` a DataFrame."""

    def __init__(self, record: Path, segment: SegmentChoice = None) -> None:
        self.path = record
        self._numbers = paths.segment_numbers(record)
        self._all = segment == "all"
        # The user asked for this very segment, whatever came after it.
        self.is_named = isinstance(segment, int)
        if segment is not None and not self._all and segment not in self._numbers:
            known = ", ".join(map(str, self._numbers))
            raise InputError(f"{record} has no segment {segment!r}. It has {known}; tables also take 'all'.")
        chosen = read_segment(record, segment) if isinstance(segment, int) else main_segment(record)
        if chosen is None:
            raise InputError(f"{record} holds no segment.")
        self.rows = Rows(chosen)

    @cached_property
    def segments(self) -> list[Segment]:
        return [read_segment(self.path, number) for number in self._numbers] if self._all else [self.rows.segment]

    @cached_property
    def summary(self) -> Summary:
        """Always of one segment: with `all`, of the last that trained."""
        return summarise(self.rows, len(self._numbers))

    def table(self, name: str) -> pd.DataFrame:
        return read_table(name, self.segments)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, segment={'all' if self._all else self.rows.segment.number!r})"


def load_run(path: str | os.PathLike[str], segment: SegmentChoice = None) -> Run:
    """Open the record at `path`, or the only one below it.

    `segment` is a number, or `"all"` for tables. `"path:2"` is short for `segment=2`.
    """
    folder, segment = split_segment(Path(path).expanduser(), segment)
    return Run(paths.find_record(folder.absolute()), segment)
