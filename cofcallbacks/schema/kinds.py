"""The two kinds of thing that a probe writes: rows of a table, and facts about the whole run."""

from typing import ClassVar, Literal, get_args

from msgspec import Struct, structs

SqlType = Literal["BIGINT", "DOUBLE", "VARCHAR", "BOOLEAN"]
Columns = dict[str, SqlType]

_SQL_TYPES: dict[type, SqlType] = {int: "BIGINT", float: "DOUBLE", str: "VARCHAR", bool: "BOOLEAN"}


class Row(Struct, omit_defaults=True):
    """Its first field is never null, which is how a reader tells it from a torn line."""

    table: ClassVar[str]

    @classmethod
    def columns(cls) -> Columns:
        return {field.name: _SQL_TYPES[(get_args(field.type) or (field.type,))[0]] for field in structs.fields(cls)}


class Facts(Struct, omit_defaults=True):
    """Kept in the rank's status, under `key`."""

    key: ClassVar[str]
