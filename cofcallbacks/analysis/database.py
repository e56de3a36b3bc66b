"""A record's rows as DuckDB queries."""

import glob
from collections.abc import Mapping, Sequence
from pathlib import Path

import duckdb

from cofcallbacks.analysis.columns import sql_names, tables_of
from cofcallbacks.schema.tables import SUMS, TABLES, Columns
from cofcallbacks.store.reader import Segment

# A segment, and the name of its run where several runs are read together.
Source = tuple[Segment, str | None]

_FILE = "_cof_file"


def connect() -> duckdb.DuckDBPyConnection:
    # By default DuckDB downloads extensions, and spills into the current folder.
    connection = duckdb.connect(
        config={"autoinstall_known_extensions": False, "autoload_known_extensions": False, "temp_directory": ""}
    )
    # In Jupyter without ipywidgets the bar is off already, and DuckDB refuses to set it, even to false.
    if connection.execute("SELECT current_setting('enable_progress_bar')").fetchall() != [(False,)]:
        connection.execute("SET enable_progress_bar = false")
    return connection


def literal(value: str | Path | int | None) -> str:
    if value is None or isinstance(value, int):
        return "NULL" if value is None else str(value)
    return "'" + str(value).replace("'", "''") + "'"


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _run_column(sources: Sequence[Source]) -> str:
    # Only a sweep can have no source at all.
    return "" if sources and sources[0][1] is None else "run, "


def _host_columns(table: str, types: Columns) -> dict[str, str]:
    """Without a device, a time is stored once and stands for both clocks."""
    return {f"host_{name}": name for name in types if f"host_{name}" in types} if table in ("steps", "spans") else {}


def _scan(files: Sequence[Path], types: Columns, names: Mapping[str, str]) -> str:
    """The files' rows under the columns' `names`, each with its file."""
    reading = f"""[{", ".join(literal(glob.escape(str(file))) for file in files)}],
        format = 'newline_delimited', ignore_errors = true, filename = '{_FILE}', hive_partitioning = false,
        maximum_object_size = 1048576"""
    if all(name == column for column, name in names.items()):
        columns = ", ".join(f"{literal(column)}: {literal(kind)}" for column, kind in types.items())
        return f"read_json({reading}, columns = {{{columns}}})"
    # read_json, which is faster, refuses keys that differ only in their case.
    pointers = {column: "/" + column.replace("~", "~0").replace("/", "~1") for column in types}
    values = (f"TRY_CAST(json ->> {literal(pointers[c])} AS {kind}) AS {quoted(names[c])}" for c, kind in types.items())
    return f"(SELECT {_FILE}, {', '.join(values)} FROM read_json_objects({reading}))"


def _rows(table: str, sources: Sequence[Source], stored_as: str, columns: Sequence[str] | None = None) -> str:
    types = tables_of([segment for segment, _ in sources])[table]
    names = sql_names(types)
    sql = {column: quoted(name) for column, name in names.items()}
    files = [(file, segment, rank, run) for segment, run in sources for rank, file in segment.files(stored_as)]
    place = f"{_run_column(sources)}segment, rank"
    wanted = list(columns or types)
    if not files:
        nulls = ", ".join(f"NULL::{types[column]} AS {sql[column]}" for column in wanted)
        return (
            f"SELECT {place}, {nulls} FROM (SELECT ''::VARCHAR AS run, 0::BIGINT AS segment, 0::BIGINT AS rank) LIMIT 0"
        )
    hosts = _host_columns(table, types)
    shown = ", ".join(f"coalesce({sql[c]}, {sql[hosts[c]]}) AS {sql[c]}" if c in hosts else sql[c] for c in wanted)
    places = ", ".join(
        f"({literal(file)}, {literal(run)}::VARCHAR, {segment.number}::BIGINT, {literal(rank)}::BIGINT)"
        for file, segment, rank, run in files
    )
    # A torn line reads as a row of nulls. Every whole row has its first column, on which declarations may differ.
    filled = [next(iter(types))] if table in TABLES else types
    return f"""
        SELECT {place}, {shown}
        FROM {_scan([file for file, *_ in files], types, names)}
        JOIN (VALUES {places}) AS places({_FILE}, run, segment, rank) USING ({_FILE})
        WHERE {" OR ".join(f"{sql[column]} IS NOT NULL" for column in filled)}"""


def _sums(table: str, place: str, stored: str) -> str:
    if table == "lines":
        line = f"{place}, phase, process, file, line, function"
        return f"""
            SELECT {line}, sum(seconds) AS seconds, sum(samples)::BIGINT AS samples,
                first(call ORDER BY seconds DESC, call) AS call
            FROM (SELECT {line}, call, sum(seconds) AS seconds, sum(samples) AS samples FROM ({stored})
                WHERE file IS NOT NULL GROUP BY ALL)
            GROUP BY ALL"""
    return f"""
        SELECT {place}, name, min(kind) AS kind, sum(calls)::BIGINT AS calls, sum(seconds) AS seconds,
            first(hook ORDER BY seconds DESC, hook) AS costliest
        FROM (SELECT {place}, name, kind, hook, sum(calls) AS calls, sum(seconds) AS seconds FROM ({stored})
            GROUP BY ALL)
        GROUP BY ALL"""


def table_query(table: str, sources: Sequence[Source], columns: Sequence[str] | None = None) -> str:
    run = _run_column(sources)
    if table in SUMS:
        return _sums(table, f"{run}segment, rank", _rows(SUMS[table], sources, SUMS[table]))
    rows = _rows(table, sources, table, columns)
    if table == "energy":
        # Ranks that share a device each read it. The one that watched it longest speaks for it.
        # The launcher's rows have no rank.
        return f"""
            WITH rows AS ({rows}), readers AS (
                SELECT {run}segment, device, rank FROM rows GROUP BY {run}segment, device, rank
                QUALIFY row_number() OVER (PARTITION BY {run}segment, device ORDER BY sum(duration_s) DESC, rank) = 1)
            SELECT rows.* FROM rows JOIN readers USING ({run}segment, device)
            WHERE rows.rank IS NOT DISTINCT FROM readers.rank"""
    if table == "collectives":
        # The Flight Recorder lists them all, and the profiler times a few. Within a step, they pair up in order.
        key = f"{run}segment, rank, step, op, bytes"
        numbered = f"SELECT *, row_number() OVER (PARTITION BY {key} ORDER BY start_s) AS turn FROM"
        return f"""
            SELECT * REPLACE (bytes * bus_share / nullif(duration_s, 0) AS bus_bytes_per_s) FROM (
                SELECT listed.* EXCLUDE (turn) REPLACE (coalesce(listed.duration_s, timed.duration_s) AS duration_s)
                FROM ({numbered} ({rows})) AS listed
                LEFT JOIN ({numbered} ({_rows(table, sources, "collective_times")})) AS timed USING ({key}, turn))"""
    if table == "links":
        # The launcher reads the ports and knows no steps. A window gets the last step that began before its end.
        steps = _rows("steps", sources, "steps", ["step", "start_s"])
        same_run = "links.run = steps.run AND " if run else ""
        return f"""
            SELECT links.* REPLACE (coalesce(steps.step, 0) AS step, 0::BIGINT AS rank) FROM ({rows}) AS links
            ASOF LEFT JOIN (SELECT * FROM ({steps}) WHERE rank = 0) AS steps
            ON {same_run}links.segment = steps.segment AND links.start_s + links.duration_s >= steps.start_s"""
    return rows


def count_query(stored_as: str, segment: Segment) -> str:
    """Each rank, and how many rows of its file can be read, before any is dropped or merged into another table."""
    table = "collectives" if stored_as == "collective_times" else stored_as
    return f"SELECT rank, count(*) FROM ({_rows(table, [(segment, None)], stored_as)}) GROUP BY rank"


def ordered(table: str, query: str, with_run: bool = False) -> str:
    order = {
        "steps": "rank, step",
        "ops": "rank, self_device_s DESC, self_cpu_s DESC, name",
        "memory": "rank, start_s, step, mm_bytes",
        "spans": "rank, start_s, step",
        "massif": "pid, time",
        "callgrind": "self_instructions DESC, function",
        "cachegrind": "d1_misses DESC, instructions DESC, function",
        "modules": "rank, name",
        "lines": "rank, seconds DESC, file, line, phase, process",
        "stacks": "rank, step, phase, process, frame",
        "recompiles": "rank, step, file, line, reason",
        "frames": "rank, frame",
        "hooks": "rank, seconds DESC, name",
        "hook_calls": "rank, step, name, hook",
        "hangs": "rank, wait, process, pid, is_main DESC, thread",
        "last_collectives": 'rank, wait, "group"',
        "memcheck": "kind, file, line",
    }.get(table, "rank, start_s")
    if table not in TABLES:  # We know none of its columns, and its place comes first in each row.
        return f"SELECT * FROM ({query}) ORDER BY ALL"
    return f"SELECT * FROM ({query}) ORDER BY {'run, ' if with_run else ''}segment, {order}"
