"""The tables that some segments have, with their columns, and each column's name in SQL."""

from collections.abc import Sequence
from itertools import count

from cofcallbacks.analysis.phases import step_phases
from cofcallbacks.schema.tables import TABLES, Columns, SqlType, TimedCollectiveRow, step_columns
from cofcallbacks.store.reader import Segment

# These come from a file's place.
_PLACE = ("run", "segment", "rank")


def _wider(one: SqlType, other: SqlType) -> SqlType:
    return one if one == other else "DOUBLE" if {one, other} == {"BIGINT", "DOUBLE"} else "VARCHAR"


def tables_of(segments: Sequence[Segment]) -> dict[str, Columns]:
    """Ours, and those that the ranks declare. Where ranks differ, a table has the columns of all."""
    declared: dict[str, Columns] = {}
    for status in (status for segment in segments for status in segment.statuses.values()):
        for table in status.tables.keys() - {*TABLES, TimedCollectiveRow.table}:
            for name, kind in status.tables[table].items():
                if name.lower() not in _PLACE:
                    columns = declared.setdefault(table, {})
                    columns[name] = _wider(columns.get(name, kind), kind)
    return TABLES | {"steps": step_columns(step_phases(segments))} | dict(sorted(declared.items()))


def sql_names(columns: Columns) -> dict[str, str]:
    """SQL ignores case. Of columns that differ in nothing else, the one in lower case keeps its name."""
    names: dict[str, str] = {}
    taken: set[str] = set()
    for column in sorted(columns, reverse=True):
        name, numbers = column, count(2)
        while name.lower() in taken:
            name = f"{column}_{next(numbers)}"
        names[column] = name
        taken.add(name.lower())
    return names
