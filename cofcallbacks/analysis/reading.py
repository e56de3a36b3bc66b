"""Two ways to a segment's rows: straight from its files, or piece by piece, each byte once."""

import math
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from operator import methodcaller
from pathlib import Path
from typing import IO, Any, TypeVar

import duckdb
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cofcallbacks.analysis import database
from cofcallbacks.analysis.columns import sql_names, tables_of
from cofcallbacks.analysis.new_lines import NewLines, Part
from cofcallbacks.analysis.step_stream import NO_STEP, StepStream
from cofcallbacks.analysis.steps import Layout, Numbers, Steps, all_of
from cofcallbacks.schema import MIB
from cofcallbacks.schema.tables import Columns, SqlType
from cofcallbacks.store.reader import Segment

_MEMORY_BYTES = 160 * MIB
_Result = TypeVar("_Result")


def fetch_numbers(
    result: duckdb.DuckDBPyConnection, names: Sequence[str], types: Columns, with_empty: bool = True
) -> Numbers:
    fetched, in_sql = result.fetchnumpy(), sql_names(types)
    numbers = {"rank": np.ma.getdata(fetched["rank"])}
    for name in names:
        column = fetched.pop(in_sql[name])
        if with_empty or name in ("step", "step_s") or types[name] == "BOOLEAN" or not np.ma.getmask(column).all():
            numbers[name] = _plain(name, types[name], column)
    return numbers


def _plain(name: str, kind: SqlType, column: Any) -> NDArray[Any]:
    if name == "step":
        return np.ma.getdata(column)
    if kind == "BOOLEAN":
        return np.ma.filled(column, False)
    values = np.ma.getdata(column).astype(float, copy=False)
    values[np.ma.getmask(column)] = np.nan  # In place: a copy of each column doubles the time and the memory.
    return values


def _read_steps(
    connection: duckdb.DuckDBPyConnection, segment: Segment, parts: Sequence[Part], layout: Layout
) -> Numbers:
    def read(names: Sequence[str]) -> Numbers:
        result = connection.execute(database.parts_query("steps", segment, parts, names))
        return fetch_numbers(result, names, tables_of([segment])["steps"], with_empty=False)

    numbers = read(layout.usual_columns)
    is_untimed = (numbers["step"] != NO_STEP) & np.isnan(numbers["step_s"])
    return read(layout.columns) if layout.usual_columns != layout.columns and is_untimed.any() else numbers


def _as_a_file(rank: int | None, text: bytes, folder: Path) -> Part:
    """DuckDB reads no part of a file."""
    with tempfile.NamedTemporaryFile(dir=folder, suffix=".jsonl", delete=False) as file:
        file.write(text)
    return rank, Path(file.name)


def _join(pieces: Iterable[tuple[int | None, bytes]], file: IO[bytes]) -> list[int]:
    """Into one file, in which a mark ends each piece, since DuckDB takes milliseconds to open each of many."""
    ranks = []
    file.seek(0)  # Writing over the last pieces is quicker than filling a new file.
    for rank, text in pieces:
        file.writelines([text, b'\n{"step":%d}\n' % NO_STEP])
        ranks.append(rank or 0)
    file.truncate()
    file.flush()
    return ranks


def _with_ranks(numbers: Numbers, ranks: Sequence[int]) -> Numbers:
    is_a_mark = numbers["step"] == NO_STEP
    return numbers | {"rank": np.array(ranks, int).take(is_a_mark.cumsum() - is_a_mark, mode="clip")}


class AtOnce:
    """For a short record that is read one time. It needs no temporary file."""

    def __init__(self) -> None:
        self._connection: duckdb.DuckDBPyConnection | None = None

    @contextmanager
    def connected(self) -> Iterator[duckdb.DuckDBPyConnection]:
        """Uses within another share its database. Starting DuckDB takes longer than reading a short run's table."""
        if self._connection:
            yield self._connection
            return
        with self._connect() as self._connection:
            try:
                yield self._connection
            finally:
                self._connection = None

    @contextmanager
    def _connect(self) -> Iterator[duckdb.DuckDBPyConnection]:
        with database.connect() as connection:
            yield connection

    def run(self, work: Callable[[duckdb.DuckDBPyConnection], _Result]) -> _Result:
        with self.connected() as connection:
            return work(connection)

    def stored(self, segment: Segment, name: str) -> str:
        """The query for the rows in the files of that name. It holds while connected."""
        return database.parts_query(name, segment, segment.files(name))

    def steps(self, segment: Segment, layout: Layout, spans: pd.DataFrame) -> Steps:
        with self.connected() as connection:
            return all_of(_read_steps(connection, segment, segment.files("steps"), layout), spans, layout)


class InPieces(AtOnce):
    """For a long record, and for one that is read again as it grows.

    Steps are condensed as they come. Other tables are copied into DuckDB, which spills them to a private folder.
    """

    def __init__(self, is_followed: bool) -> None:
        super().__init__()
        self._is_followed = is_followed
        self._lock = threading.RLock()
        self._database: database.Bounded | None = None
        self._copied: dict[str, tuple[NewLines, Columns | None]] = {}
        self._step_lines = NewLines()
        self._stream: StepStream | None = None

    @contextmanager
    def connected(self) -> Iterator[duckdb.DuckDBPyConnection]:
        with self._lock, super().connected() as connection:
            yield connection

    @contextmanager
    def _connect(self) -> Iterator[duckdb.DuckDBPyConnection]:
        self._database = self._database or database.Bounded(_MEMORY_BYTES)
        try:
            yield self._database.connection
        finally:
            if not self._is_followed:
                self._database.close()
                self._database, self._copied, self._stream = None, {}, None

    def run(self, work: Callable[[duckdb.DuckDBPyConnection], _Result]) -> _Result:
        with self.connected():
            assert self._database
            return self._database.run(work)

    def stored(self, segment: Segment, name: str) -> str:
        parts, table, columns = segment.files(name), database.quoted(name), tables_of([segment]).get(name)
        if not parts:
            return super().stored(segment, name)
        # It is put back only if all goes well, so that no fault leaves lines handed out and not copied.
        lines, known_columns = self._copied.pop(name, (None, None))
        with self.connected() as connection:
            if lines is None or columns != known_columns or not lines.look(parts):
                (lines := NewLines()).look(parts)
                connection.execute(f"CREATE OR REPLACE TABLE {table} AS {database.parts_query(name, segment, [])}")
            while lines.unread:
                with tempfile.TemporaryDirectory(prefix="cof-") as folder:
                    pieces = [_as_a_file(*piece, Path(folder)) for piece in lines.pieces(lines.unread)]
                    self.run(
                        methodcaller("execute", f"INSERT INTO {table} {database.parts_query(name, segment, pieces)}")
                    )
        self._copied[name] = lines, columns
        return f"SELECT * FROM {table}"

    def steps(self, segment: Segment, layout: Layout, spans: pd.DataFrame) -> Steps:
        parts = segment.files("steps")
        with self.connected() as connection:
            stream, self._stream = self._stream, None
            goes_on = stream and stream.layout == layout and stream.fits(spans, {rank for rank, _ in parts})
            if not (stream and goes_on and self._step_lines.look(parts)):
                stream, self._step_lines = StepStream(layout), NewLines()
                stream.add(_read_steps(connection, segment, [], layout), spans)
                self._step_lines.look(parts)
            for rank, _ in parts:
                stream.reached.setdefault(rank, -1)
            self._catch_up(connection, segment, stream, spans)
            steps, self._stream = stream.steps(spans), stream
        return steps

    def _catch_up(
        self, connection: duckdb.DuckDBPyConnection, segment: Segment, stream: StepStream, spans: pd.DataFrame
    ) -> None:
        """Reads the ranks abreast, so that a step's rows meet. DuckDB parses one piece while the last is condensed."""
        lines, reached, stride_steps = self._step_lines, dict(stream.reached), 0

        def next_rows() -> Numbers:
            behind_step = min(reached[rank] for rank, _ in lines.unread)
            behind = [part for part in lines.unread if reached[part[0]] <= behind_step + stride_steps]
            parts = [(0, Path(file.name))] if (ranks := _join(lines.pieces(behind), file)) else []
            return _with_ranks(_read_steps(connection, segment, parts, stream.layout), ranks)

        with tempfile.NamedTemporaryFile(prefix="cof-", suffix=".jsonl") as file, ThreadPoolExecutor(1) as parser:
            coming = parser.submit(next_rows) if lines.unread else None
            while coming:
                numbers = coming.result()
                is_a_step = numbers["step"] != NO_STEP
                by_rank = pd.Series(numbers["step"][is_a_step]).groupby(numbers["rank"][is_a_step])
                reached.update(zip(by_rank.max().index.tolist(), by_rank.max().tolist(), strict=True))
                stride_steps = max(by_rank.size(), default=0)
                unread_from_step = min((reached[rank] for rank, _ in lines.unread), default=math.inf)
                coming = parser.submit(next_rows) if lines.unread else None
                stream.reached = dict(reached)
                if is_a_step.any():
                    stream.add(numbers, spans, unread_from_step)
