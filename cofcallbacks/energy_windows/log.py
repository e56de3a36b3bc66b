"""A window's energy, and the log of windows, in the format of Zeus."""

import csv
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from cofcallbacks.errors import InputError
from cofcallbacks.store.cells import defuse
from cofcallbacks.store.csv_file import Line, read_lines

_FIRST_COLUMNS = ["start_time", "window_name", "elapsed_time"]
_GPU_COLUMN = re.compile(r"gpu(\d+)_energy")
_DECIMAL = re.compile(r"\+?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
# Three digits after the mark: a decimal in one country, a thousand in another.
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")


@dataclass
class Measurement:
    """`time` is in seconds, and energies are in joules, by GPU index and by CPU package. None is not measured."""

    time: float
    gpu_energy: dict[int, float | None]
    cpu_energy: dict[int, float | None] | None = None
    dram_energy: dict[int, float | None] | None = None
    # The window was too short for a GPU's counter, so its energy is power times time.
    estimated: bool = False

    @property
    def total_energy(self) -> float | None:
        """The GPUs' sum; None without a GPU, or where one was not measured."""
        known = [energy_j for energy_j in self.gpu_energy.values() if energy_j is not None]
        return sum(known) if known and len(known) == len(self.gpu_energy) else None


def _header(gpu_indices: Sequence[int]) -> list[str]:
    return [*_FIRST_COLUMNS, *(f"gpu{index}_energy" for index in gpu_indices)]


def _append(path: Path, cells: Sequence[object]) -> None:
    with path.open("a", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerow(cells)


def start_log(path: Path, gpu_indices: Sequence[int]) -> None:
    """A log that is already there is set aside under a numbered name: replay needs one run to a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_file() and path.stat().st_size:
        numbered = (path.with_name(f"{path.stem}.{number}{path.suffix}") for number in range(1, 2**31))
        path.rename(next(name for name in numbered if not name.exists()))
    _append(path, _header(gpu_indices))


def append_window(path: Path, start_s: float, name: str, measurement: Measurement) -> None:
    energies_j = [math.nan if energy_j is None else energy_j for energy_j in measurement.gpu_energy.values()]
    _append(path, [start_s, defuse(name), measurement.time, *energies_j])


class Log(NamedTuple):
    path: Path
    columns: list[str]
    gpu_indices: list[int]
    rows: list[Line]
    decimal_comma: bool

    def number(self, line: Line, column: str) -> float | None:
        text = line.cells[self.columns.index(column)].strip()
        if text.lower() == "nan":
            return None
        other_mark = "." if self.decimal_comma else ","
        if not _DECIMAL.fullmatch(text) or other_mark in text:
            raise InputError(
                f"{self.path}, line {line.number}: {column} is {text!r}, which is not a plain number. "
                "Save the numbers with one decimal mark throughout, and no thousands separator or unit."
            )
        return float(text.replace(",", "."))


def read_log(path: Path) -> Log:
    header, *rows = read_lines(path, _FIRST_COLUMNS) or [Line(1, [])]
    columns = [cell.strip().lower() for cell in header.cells]
    while columns and not columns[-1]:
        columns.pop()
    gpus = [match for column in columns if (match := _GPU_COLUMN.fullmatch(column))]
    if not set(_FIRST_COLUMNS) <= set(columns) or len(set(columns)) < len(columns):
        raise InputError(
            f"{path}, line {header.number}: the header is {','.join(header.cells)!r}. "
            f"An energy log starts with {','.join(_header([0]))}, and has each column once."
        )
    # A spreadsheet pads rows with empty cells.
    rows = [Line(n, cells if any(cells[len(columns) :]) else cells[: len(columns)]) for n, cells in rows]
    places = [columns.index(column) for column in ("start_time", "elapsed_time", *(gpu[0] for gpu in gpus))]
    numbers = [row.cells[place].strip() for row in rows for place in places if place < len(row.cells)]
    decimal_comma = any("," in text and _DECIMAL.fullmatch(text) and not _AMBIGUOUS.fullmatch(text) for text in numbers)
    return Log(path, columns, [int(gpu[1]) for gpu in gpus], rows, decimal_comma)
