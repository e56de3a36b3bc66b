"""SQL and export over one record or a whole sweep."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import duckdb
import pandas as pd

from cofcallbacks.analysis import database
from cofcallbacks.analysis.columns import tables_of
from cofcallbacks.analysis.database import Source, literal, quoted
from cofcallbacks.errors import InputError
from cofcallbacks.store.cells import FORMULA_PATTERN, NUMBER_PATTERN, defuse


class Tables:
    """`runs`: a row for each run of a sweep."""

    def __init__(self, sources: Sequence[Source], runs: pd.DataFrame | None = None) -> None:
        self._sources = sources
        self._runs = runs
        self._tables = list(tables_of([segment for segment, _ in sources]))
        self._connection = database.connect()
        if runs is not None:
            self._connection.register("given_runs", runs)
            self._connection.execute("CREATE TABLE runs AS FROM given_runs")
            self._connection.unregister("given_runs")

    @property
    def names(self) -> list[str]:
        return [*self._tables, *([] if self._runs is None else ["runs"])]

    def query(self, sql: str) -> tuple[list[str], list[tuple[Any, ...]]]:
        """The columns and the rows. The query sees copies in memory, and no file."""
        connection = self._connection
        try:
            statements = connection.extract_statements(sql)
            if len(statements) != 1 or statements[0].type != duckdb.StatementType.SELECT:
                raise InputError("Give one query that only reads, such as: SELECT avg(step_s) FROM steps")
            for table in self._tables:
                # Loading a table that the query never names would be wasted. Its columns are still there to list.
                rows = "" if table in sql.lower() else " LIMIT 0"
                connection.execute(f"CREATE TABLE {quoted(table)} AS {self._select(table)}{rows}")
            connection.execute("SET python_enable_replacements = false")
            connection.execute("SET enable_external_access = false; SET lock_configuration = true")
            result = connection.execute(sql)
            return [column[0] for column in result.description], result.fetchall()
        except duckdb.Error as error:
            raise InputError(f"{error}\nThe tables are {', '.join(self.names)}.") from None

    def export(self, folder: Path, kind: str) -> list[Path]:
        """A file for each table that has rows. `kind` is csv or parquet."""
        filled = (table for table in self._tables if any(segment.files(table) for segment, _ in self._sources))
        selects = {table: self._select(table) for table in filled}
        if self._runs is not None:
            selects["runs"] = "FROM runs"
        folder.mkdir(parents=True, exist_ok=True)
        for table, select in selects.items():
            shown = self._defused(select) if kind == "csv" else select
            try:
                self._connection.execute(f"COPY ({shown}) TO {literal(folder / f'{table}.{kind}')} (FORMAT {kind})")
            except duckdb.IOException as error:
                raise OSError(str(error)) from None
        return [folder / f"{table}.{kind}" for table in selects]

    def _select(self, table: str) -> str:
        return database.ordered(table, database.table_query(table, self._sources), self._runs is not None)

    def _defused(self, select: str) -> str:
        columns = []
        for name, kind, *_ in self._connection.execute(f"DESCRIBE {select}").fetchall():
            column, alias = quoted(name), quoted(defuse(name))
            is_formula = (
                f"regexp_matches({column}, {literal(FORMULA_PATTERN)}) "
                f"AND NOT regexp_full_match({column}, {literal(NUMBER_PATTERN)})"
            )
            value = f"CASE WHEN {is_formula} THEN '''' || {column} ELSE {column} END" if kind == "VARCHAR" else column
            columns.append(f"{value} AS {alias}")
        return f"SELECT {', '.join(columns)} FROM ({select})"
