"""SQL and export over one record or a whole sweep."""

import glob
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
import pandas as pd

from cofcallbacks.analysis import database
from cofcallbacks.analysis.columns import tables_of
from cofcallbacks.analysis.database import Source, literal, quoted
from cofcallbacks.errors import CofError, InputError
from cofcallbacks.schema import MIB
from cofcallbacks.schema.tables import SUMS, TimedCollectiveRow
from cofcallbacks.store.cells import FORMULA_PATTERN, NUMBER_PATTERN, defuse

_MEMORY_LEAST_BYTES = 400 * MIB
# Of the files' size. DuckDB cannot spill the values of a median, so a longer record needs more.
_MEMORY_SHARE = 0.1
_BATCH_ROWS = 2048
# The other files that a table's rows come from.
_MADE_OF = {"collectives": TimedCollectiveRow.table, "links": "steps", **SUMS}


class Tables:
    """`runs`: a row for each run of a sweep."""

    def __init__(self, sources: Sequence[Source], runs: pd.DataFrame | None = None) -> None:
        self._sources = sources
        self._runs = runs
        self._tables = list(tables_of([segment for segment, _ in sources]))
        self._bounded: database.Bounded | None = None

    @property
    def names(self) -> list[str]:
        return [*self._tables, *([] if self._runs is None else ["runs"])]

    def query(self, sql: str) -> tuple[list[str], list[tuple[Any, ...]]]:
        columns, rows = self.stream(sql)
        return columns, list(rows)

    def stream(self, sql: str) -> tuple[list[str], Iterator[tuple[Any, ...]]]:
        """The columns, and the rows as they come. The query sees no file but those of the tables that it names."""
        with self._as_bad_input():
            result = self._prepared(sql).execute(sql)
            return [column[0] for column in result.description], self._fetched(result)

    def _prepared(self, sql: str) -> duckdb.DuckDBPyConnection:
        named = [table for table in self._tables if table in sql.lower()]
        files = self._files(named)
        connection = self._connect(files)
        statements = connection.extract_statements(sql)
        if len(statements) != 1 or statements[0].type != duckdb.StatementType.SELECT:
            raise InputError("Give one query that only reads, such as: SELECT avg(step_s) FROM steps")
        for table in self._tables:
            # Finding the files of the other tables would be wasted. Their columns are still there to list.
            select = self._select(table) if table in named else database.no_rows(table, self._sources)
            connection.execute(f"CREATE VIEW {quoted(table)} AS {select}")
        allowed = {name for file in files for name in (str(file), glob.escape(str(file)))}
        connection.execute(f"SET allowed_paths = [{', '.join(map(literal, allowed))}]")
        connection.execute("SET python_enable_replacements = false")
        connection.execute("SET enable_external_access = false; SET lock_configuration = true")
        return connection

    def count(self, sql: str) -> int:
        """Of its rows, without fetching them."""
        with self._as_bad_input():
            return int(self._prepared(sql).execute(f"SELECT count(*) FROM query({literal(sql)})").fetchall()[0][0])

    def _fetched(self, result: duckdb.DuckDBPyConnection) -> Iterator[tuple[Any, ...]]:
        with self._as_bad_input():
            while rows := result.fetchmany(_BATCH_ROWS):
                yield from rows

    @contextmanager
    def _as_bad_input(self) -> Iterator[None]:
        try:
            yield
        except duckdb.OutOfMemoryException:
            raise CofError(
                "The query needs more memory than `cof sql` takes. Ask for fewer columns, use approx_quantile for a "
                "percentile, or query the files of `cof export --parquet` with DuckDB itself."
            ) from None
        except duckdb.Error as error:
            raise InputError(f"{error}\nThe tables are {', '.join(self.names)}.") from None

    def _files(self, tables: Sequence[str]) -> list[Path]:
        names = {name for table in tables for name in (table, _MADE_OF.get(table, table))}
        return [file for name in names for segment, _ in self._sources for _, file in segment.files(name)]

    def _connect(self, files: Sequence[Path]) -> duckdb.DuckDBPyConnection:
        if (size_bytes := _size_bytes(files)) > database.SHORT_BYTES_MOST:
            if self._bounded:
                self._bounded.close()
            self._bounded = database.Bounded(max(_MEMORY_LEAST_BYTES, int(_MEMORY_SHARE * size_bytes)))
            connection = self._bounded.connection
        else:
            connection = database.connect()
        if self._runs is not None:
            connection.register("given_runs", self._runs)
            connection.execute("CREATE TABLE runs AS FROM given_runs")
            connection.unregister("given_runs")
        return connection

    def export(self, folder: Path, kind: str) -> list[Path]:
        """A file for each table that has rows. `kind` is csv or parquet."""
        filled = (table for table in self._tables if any(segment.files(table) for segment, _ in self._sources))
        selects = {table: self._select(table) for table in filled}
        connection = self._connect(self._files(list(selects)))
        if self._runs is not None:
            selects["runs"] = "FROM runs"
        folder.mkdir(parents=True, exist_ok=True)
        for table, select in selects.items():
            shown = _defused(connection, select) if kind == "csv" else select
            try:
                connection.execute(f"COPY ({shown}) TO {literal(folder / f'{table}.{kind}')} (FORMAT {kind})")
            except duckdb.IOException as error:
                raise OSError(str(error)) from None
        return [folder / f"{table}.{kind}" for table in selects]

    def _select(self, table: str) -> str:
        rows = database.table_query(table, self._sources)
        # Steps are written in their order, and sorting millions of them takes longer than reading them.
        if table == "steps" and _size_bytes(self._files([table])) > database.SHORT_BYTES_MOST:
            return rows
        return database.ordered(table, rows, self._runs is not None)


def _size_bytes(files: Sequence[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def _defused(connection: duckdb.DuckDBPyConnection, select: str) -> str:
    columns = []
    for name, kind, *_ in connection.execute(f"DESCRIBE {select}").fetchall():
        column, alias = quoted(name), quoted(defuse(name))
        is_formula = (
            f"regexp_matches({column}, {literal(FORMULA_PATTERN)}) "
            f"AND NOT regexp_full_match({column}, {literal(NUMBER_PATTERN)})"
        )
        value = f"CASE WHEN {is_formula} THEN '''' || {column} ELSE {column} END" if kind == "VARCHAR" else column
        columns.append(f"{value} AS {alias}")
    return f"SELECT {', '.join(columns)} FROM ({select})"
