"""Two ways to a segment's rows: straight from its files, or piece by piece, each byte once."""

import math
import tempfile
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cofcallbacks.analysis import database
from cofcallbacks.analysis.columns import sql_names, tables_of
from cofcallbacks.analysis.new_lines import NewLines, Part
from cofcallbacks.analysis.step_stream import StepStream
from cofcallbacks.analysis.steps import Layout, Numbers, Steps
from cofcallbacks.schema import MIB
from cofcallbacks.schema.tables import Columns, SqlType
from cofcallbacks.store.reader import Segment

_MEMORY_BYTES = 192 * MIB


def fetch_numbers(result: duckdb.DuckDBPyConnection, names: Sequence[str], types: Columns) -> Numbers:
    fetched, in_sql = result.fetchnumpy(), sql_names(types)
    numbers = {name: _plain(name, types[name], fetched.pop(in_sql[name])) for name in names}
    return {"rank": np.ma.getdata(fetched["rank"]), **numbers}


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
    query = database.parts_query("steps", segment, parts, layout.columns)
    return fetch_numbers(connection.execute(query), layout.columns, tables_of([segment])["steps"])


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

    def stored(self, segment: Segment, name: str) -> str:
        """The query for the rows in the files of that name. It holds while connected."""
        return database.parts_query(name, segment, segment.files(name))

    def steps(self, segment: Segment, layout: Layout, spans: pd.DataFrame) -> Steps:
        stream = StepStream(layout)
        with self.connected() as connection:
            stream.add(_read_steps(connection, segment, segment.files("steps"), layout), spans)
        return stream.steps(spans)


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
                    pieces = lines.copy(lines.unread, Path(folder))
                    connection.execute(f"INSERT INTO {table} {database.parts_query(name, segment, pieces)}")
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
            with tempfile.TemporaryDirectory(prefix="cof-") as folder:
                return _read_steps(connection, segment, lines.copy(behind, Path(folder)), stream.layout)

        with ThreadPoolExecutor(1) as parser:
            coming = parser.submit(next_rows) if lines.unread else None
            while coming:
                numbers = coming.result()
                by_rank = pd.Series(numbers["step"]).groupby(numbers["rank"])
                reached |= by_rank.max().to_dict()
                stride_steps = max(by_rank.size(), default=0)
                unread_from_step = min((reached[rank] for rank, _ in lines.unread), default=math.inf)
                coming = parser.submit(next_rows) if lines.unread else None
                stream.reached = dict(reached)
                if len(numbers["step"]):
                    stream.add(numbers, spans, unread_from_step)
