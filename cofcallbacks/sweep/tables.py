"""A sweep's tables: those of its runs together, and `runs`."""

from pathlib import Path
from typing import Any

import pandas as pd

from cofcallbacks.analysis.database import Source
from cofcallbacks.analysis.query import Tables
from cofcallbacks.analysis.ranking import FIGURES
from cofcallbacks.schema.sweep import Result
from cofcallbacks.store import paths
from cofcallbacks.store.reader import main_segment, read_segment
from cofcallbacks.store.run_name import SegmentChoice
from cofcallbacks.sweep import folder
from cofcallbacks.sweep.attempt import measured, read_segments
from cofcallbacks.sweep.command import as_text
from cofcallbacks.sweep.results import Results, parameter_columns


def _sources(run: Path, segment: SegmentChoice, result: Result) -> list[Source]:
    if segment is not None:
        numbers = [number for number in paths.segment_numbers(run) if segment in ("all", number)]
        return [(read_segment(run, number), run.name) for number in numbers]
    if result["status"] == "stale":
        return []
    if "segment" not in result:  # Still running, or killed.
        return [(found, run.name)] if (found := main_segment(run)) else []
    segments = read_segments(run, result)
    return [(found, run.name) for found in measured(segments) or segments]


def _one_type(column: "pd.Series[Any]") -> "pd.Series[Any]":
    kinds = {type(value) for value in column.dropna()}
    if kinds <= {int, float} or kinds == {bool}:
        return column.convert_dtypes() if kinds != {float} else column.astype(float)
    return column.map(as_text, na_action="ignore").astype("string")


def sweep_tables(path: Path, segment: SegmentChoice) -> Tables:
    results = Results(path.absolute())
    by_run = results.of_runs()
    runs = [(name, entry, run_id) for name, entry in results.configurations.items() for run_id in entry["runs"]]
    logged = dict.fromkeys(name for *_, run_id in runs for name in by_run[run_id].get("logged", ()))
    columns = parameter_columns((entry["parameters"] for _, entry, _ in runs), logged)
    rows, sources = [], []
    for name, entry, run_id in runs:
        result = by_run[run_id]
        row = {"run": run_id, "id": name, "repeat": entry["runs"].index(run_id) + 1, "status": result["status"]}
        row |= {column: entry["parameters"].get(parameter) for parameter, column in columns.items()}
        row |= {key: result.get("figures", {}).get(key) for key in FIGURES} | {"duration_s": result.get("duration_s")}
        row["disturbed"] = bool(result.get("disturbed_share"))
        rows.append(row | {f"logged.{key}" if key in row else key: result.get("logged", {}).get(key) for key in logged})
        sources += _sources(folder.run_dir(results.output, run_id), segment, result)
    table = pd.DataFrame(rows, dtype=object)
    return Tables(sources, pd.DataFrame({name: _one_type(table[name]) for name in table.columns}))
