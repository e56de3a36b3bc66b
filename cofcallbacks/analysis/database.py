"""A record's rows as DuckDB queries."""

import glob
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import duckdb
import psutil

from cofcallbacks.analysis.columns import sql_names, tables_of
from cofcallbacks.analysis.new_lines import Part
from cofcallbacks.schema import MIB
from cofcallbacks.schema.tables import SUMS, TABLES, Columns, TimedCollectiveRow
from cofcallbacks.store.reader import Segment

# A segment, and the name of its run where several runs are read together.
Source = tuple[Segment, str | None]

_Result = TypeVar("_Result")
# A file with its segment, its rank and its run.
_File = tuple[Path, Segment, int | None, str | None]

# Files of up to this size in all are read in one go.
SHORT_BYTES_MOST = 64 * MIB
_FILE = "_cof_file"
# DuckDB fails where its threads' buffers do not fit into its memory.
_THREAD_BYTES = 48 * MIB


def connect() -> duckdb.DuckDBPyConnection:
    # By default DuckDB downloads extensions, and spills into the current folder.
    connection = duckdb.connect(
        config={"autoinstall_known_extensions": False, "autoload_known_extensions": False, "temp_directory": ""}
    )
    # In Jupyter without ipywidgets the bar is off already, and DuckDB refuses to set it, even to false.
    if connection.execute("SELECT current_setting('enable_progress_bar')").fetchall() != [(False,)]:
        connection.execute("SET enable_progress_bar = false")
    return connection


class Bounded:
    """A database that spills what exceeds its memory into a folder that only this user can read."""

    def __init__(self, memory_bytes: int) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="cof-")
        self.connection = connect()
        threads = max(1, min(os.cpu_count() or 1, memory_bytes // _THREAD_BYTES))
        self.connection.execute(f"SET threads = least({threads}, current_setting('threads'))")
        self._allow(memory_bytes)
        self.connection.execute(f"SET temp_directory = {literal(Path(self._folder.name, 'spilled'))}")

    def _allow(self, memory_bytes: int) -> None:
        self._memory_bytes = memory_bytes
        self.connection.execute(f"SET memory_limit = '{memory_bytes}B'")

    def run(self, work: Callable[[duckdb.DuckDBPyConnection], _Result]) -> _Result:
        """Some sums cannot spill. Those get more memory, since a record that cannot be read is worse."""
        while self._memory_bytes < psutil.virtual_memory().total / 2:
            try:
                return work(self.connection)
            except duckdb.OutOfMemoryException:
                self._allow(self._memory_bytes * 3 // 2)
        return work(self.connection)

    def close(self) -> None:
        self.connection.close()
        self._folder.cleanup()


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


def _rows(stored_as: str, sources: Sequence[Source], files: Sequence[_File], columns: Sequence[str] | None) -> str:
    """In the order of the files, and of the lines in each."""
    table = "collectives" if stored_as == TimedCollectiveRow.table else stored_as
    types = tables_of([segment for segment, _ in sources])[table]
    names = sql_names(types)
    sql = {column: quoted(name) for column, name in names.items()}
    place = f"{_run_column(sources)}segment, rank"
    wanted = list(columns or types)
    if not files:
        nulls = ", ".join(f"NULL::{types[column]} AS {sql[column]}" for column in wanted)
        return (
            f"SELECT {place}, {nulls} FROM (SELECT ''::VARCHAR AS run, 0::BIGINT AS segment, 0::BIGINT AS rank) LIMIT 0"
        )
    hosts = _host_columns(table, types)
    shown = ", ".join(f"coalesce({sql[c]}, {sql[hosts[c]]}) AS {sql[c]}" if c in hosts else sql[c] for c in wanted)
    paths, segments, ranks, runs = zip(*files, strict=True)

    # Unlike a join, looking the file up keeps the rows in order.
    def of_file(values: Sequence[str | int | None], kind: str) -> str:
        if len(set(values)) == 1:
            return f"{literal(values[0])}::{kind}"
        known = ", ".join(map(literal, paths))
        return f"([{', '.join(map(literal, values))}]::{kind}[])[list_position([{known}], {_FILE})]"

    run = f"{of_file(runs, 'VARCHAR')} AS run, " if _run_column(sources) else ""
    numbers = [segment.number for segment in segments]
    # A torn line reads as a row of nulls. Every whole row has its first column, on which declarations may differ.
    filled = [next(iter(types))] if table in TABLES else types
    return f"""
        SELECT {run}{of_file(numbers, "BIGINT")} AS segment, {of_file(ranks, "BIGINT")} AS rank, {shown}
        FROM {_scan(paths, types, names)}
        WHERE {" OR ".join(f"{sql[column]} IS NOT NULL" for column in filled)}"""


def parts_query(stored_as: str, segment: Segment, parts: Sequence[Part], columns: Sequence[str] | None = None) -> str:
    """The rows of these files, before any is dropped or merged into another table."""
    return _rows(stored_as, [(segment, None)], [(file, segment, rank, None) for rank, file in parts], columns)


def no_rows(table: str, sources: Sequence[Source]) -> str:
    return _rows(table, sources, [], None)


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


def table_query(
    table: str,
    sources: Sequence[Source],
    columns: Sequence[str] | None = None,
    stored: Callable[[str], str] | None = None,
) -> str:
    """`stored` gives the query for the rows in the files of a name, where they are not to be read from there."""

    def in_files(name: str) -> str:
        in_order = sorted(sources, key=lambda source: (source[1] or "", source[0].number))
        files = [(file, segment, rank, run) for segment, run in in_order for rank, file in segment.files(name)]
        return _rows(name, sources, files, columns if name == table else None)

    run, stored = _run_column(sources), stored or in_files
    if table in SUMS:
        return _sums(table, f"{run}segment, rank", stored(SUMS[table]))
    rows = stored(table)
    if table == "energy":
        # Ranks that share a device each read it. The one that watched it longest speaks for it.
        # The launcher's rows have no rank.
        return f"""
            WITH readers AS (
                SELECT {run}segment, device, rank FROM ({rows}) GROUP BY {run}segment, device, rank
                QUALIFY row_number() OVER (PARTITION BY {run}segment, device ORDER BY sum(duration_s) DESC, rank) = 1)
            SELECT rows.* FROM ({rows}) AS rows JOIN readers USING ({run}segment, device)
            WHERE rows.rank IS NOT DISTINCT FROM readers.rank"""
    if table == "collectives":
        # The Flight Recorder lists them all, and the profiler times a few. Within a step, they pair up in order.
        key = f"{run}segment, rank, step, op, bytes"
        numbered = f"SELECT *, row_number() OVER (PARTITION BY {key} ORDER BY start_s) AS turn FROM"
        if any(segment.files(TimedCollectiveRow.table) for segment, _ in sources):
            timed = stored(TimedCollectiveRow.table)
            was_profiled = f"step IN (SELECT step FROM ({timed}))"
            rows = f"""
                SELECT listed.* EXCLUDE (turn) REPLACE (coalesce(listed.duration_s, timed.duration_s) AS duration_s)
                FROM ({numbered} ({rows}) WHERE {was_profiled}) AS listed
                LEFT JOIN ({numbered} ({timed})) AS timed USING ({key}, turn)
                UNION ALL SELECT * FROM ({rows}) WHERE NOT {was_profiled}"""
        return f"SELECT * REPLACE (bytes * bus_share / nullif(duration_s, 0) AS bus_bytes_per_s) FROM ({rows})"
    if table == "links":
        # The launcher reads the ports and knows no steps. A window gets the last step that began before its end.
        steps = f"SELECT {run}segment, rank, step, start_s FROM ({stored('steps')})"
        same_run = "links.run = steps.run AND " if run else ""
        return f"""
            SELECT links.* REPLACE (coalesce(steps.step, 0) AS step, 0::BIGINT AS rank) FROM ({rows}) AS links
            ASOF LEFT JOIN (SELECT * FROM ({steps}) WHERE rank = 0) AS steps
            ON {same_run}links.segment = steps.segment AND links.start_s + links.duration_s >= steps.start_s"""
    return rows


def longer_windows(energy: str, duration_s: float) -> str:
    """Joins a device's windows into ones about that long. Each has their energy, and the readings of the first."""
    summed = ("duration_s", "energy_j", "power_integral_j")
    sums = (f"CASE WHEN count({name}) = count(*) THEN sum({name}) END AS {name}" for name in summed)
    read = ("sm_clock_mhz", "sm_clock_max_mhz", "power_limit_w", "default_power_limit_w", "throttle")
    device = "segment, rank, device, kind, method, shared"
    return f"""
        SELECT {device}, min(start_s) AS start_s, {", ".join(sums)}, max(energy_j / nullif(duration_s, 0)) AS highest_w,
            {", ".join(f"arg_min_null({name}, start_s) AS {name}" for name in read)}
        FROM ({energy}) GROUP BY {device}, floor(start_s / {duration_s!r})"""


def ordered(table: str, query: str, with_run: bool = False) -> str:
    order = {
        "steps": "rank, step",
        "ops": "rank, request NULLS FIRST, self_device_s DESC, self_cpu_s DESC, name",
        "memory": "rank, start_s, step, mm_bytes",
        "spans": "rank, start_s, step",
        "massif": "pid, time",
        "callgrind": "self_instructions DESC, function",
        "cachegrind": "d1_misses DESC, instructions DESC, function",
        "modules": "rank, request NULLS FIRST, name",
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
