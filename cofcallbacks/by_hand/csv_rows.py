"""`cofcsv`: rows gathered by name, and saved as CSV files."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cofcallbacks.by_hand.names import checked_name
from cofcallbacks.by_hand.rank import Rank
from cofcallbacks.errors import InputError
from cofcallbacks.store.cells import defuse
from cofcallbacks.store.csv_file import header_text, read_table, rows_text
from cofcallbacks.store.paths import write_atomically


def _mark(path: Path) -> tuple[Path, int, bytes]:
    """Tells a file that somebody saved again. With semicolons for commas, its size alone would be the same."""
    with path.open("rb") as file:
        return path, os.fstat(file.fileno()).st_size, file.readline()


def _cell(value: Any) -> Any:
    """A tensor is copied where it lies: reading it now would wait for the device, and it may change later."""
    return value.detach().clone() if hasattr(value, "detach") else value


def _saved_cell(value: Any) -> Any:
    return defuse(value.tolist() if hasattr(value, "tolist") else value)


class CsvRows:
    def __init__(self, name: str, rank: Rank) -> None:
        self._name, self._rank = checked_name(name), rank
        self._rows: list[dict[str, Any]] = []
        # The file as we last left it. While it is unchanged and has all the columns, rows are only appended.
        self._left: tuple[tuple[Path, int, bytes], list[str]] | None = None

    def write(self, row: Mapping[Any, Any]) -> None:
        if not self._rows:
            self._rank()  # Learnt now, while the process group still exists.
        self._rows.append({defuse(str(key)): _cell(value) for key, value in row.items()})

    def save(self, root_dir: str | os.PathLike[str] = ".") -> None:
        if not self._rows:
            return
        rank = self._rank()
        path = Path(root_dir, f"{self._name}.rank{rank}.csv" if rank else f"{self._name}.csv").absolute()
        path.parent.mkdir(parents=True, exist_ok=True)
        keys = dict.fromkeys(key for row in self._rows for key in row)
        left = self._left
        if left and path.exists() and left[0] == _mark(path) and set(keys) <= set(left[1]):
            columns = left[1]
            with path.open("a", encoding="utf-8", errors="backslashreplace", newline="") as file:
                file.write(rows_text(self._cells(columns)))
        else:
            names = {*keys, *(left[1] if left else [])}
            header, *earlier = (read_table(path, names) if path.exists() else []) or [[]]
            if any(len(cells) > len(header) for cells in earlier):
                raise InputError(f"{path} has rows wider than its header. Move it away, and save again.")
            columns = header + [key for key in keys if key not in header]
            padded = [cells + [""] * (len(columns) - len(cells)) for cells in earlier]
            write_atomically(path, header_text(columns) + rows_text([*padded, *self._cells(columns)]))
        self._left = (_mark(path), columns)
        self._rows.clear()

    def _cells(self, columns: list[str]) -> list[list[Any]]:
        return [[_saved_cell(row.get(column)) for column in columns] for row in self._rows]


class CofCsv:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._writers: dict[str, CsvRows] = {}

    def __call__(self, name: str) -> CsvRows:
        if name not in self._writers:
            self._writers[name] = CsvRows(name, self._rank)
        return self._writers[name]

    def save(self, root_dir: str | os.PathLike[str] = ".") -> None:
        """Add each writer's rows to `<name>.csv`, and clear them."""
        for writer in self._writers.values():
            writer.save(root_dir)
