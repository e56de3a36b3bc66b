"""The tables of one or more segments, as DataFrames."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from cofcallbacks.analysis import database
from cofcallbacks.errors import InputError, suggest
from cofcallbacks.schema import STEP_PHASES, TABLES, warmup_steps
from cofcallbacks.store.reader import Segment

_COUNTS = ("micro_batches", "samples", "tokens", "padded_tokens")
_TIMES = tuple(f"{name}_s" for name in ("step", *STEP_PHASES))
_STEP_COLUMNS = ("step", "start_s", *_COUNTS, *_TIMES, "host_step_s", "gc_s", "epoch_start", "compiled", "profiled")
_DEVICE_COLUMNS = (*(f"host_{name}" for name in _TIMES[1:]), "lag_forward_s")


def read_table(name: str, segments: Sequence[Segment]) -> pd.DataFrame:
    if name not in TABLES:
        raise InputError(f"There is no table {name!r}. {suggest(name, TABLES)}")
    query = database.ordered(name, database.table_query(name, [(segment, None) for segment in segments]))
    with database.connect() as connection:
        return connection.execute(query).df()


class Rows:
    """One segment's rows, read once for the summary, the findings and the page."""

    def __init__(self, segment: Segment) -> None:
        self.segment = segment
        self.on_device = segment.manifest.get("clock", "host") != "host"
        self._tables: dict[str, pd.DataFrame] = {}

    def table(self, name: str) -> pd.DataFrame:
        if name not in self._tables:
            # Most tables of most runs are empty, and asking DuckDB takes some milliseconds each time.
            empty = pd.DataFrame(columns=["segment", "rank", *TABLES[name]])
            self._tables[name] = read_table(name, [self.segment]) if self.segment.files(name) else empty
        return self._tables[name]

    @cached_property
    def steps(self) -> pd.DataFrame:
        """Only the columns that analysis uses, as plain floats and flags, plus `warm_up` and `steady`."""
        names = (*_STEP_COLUMNS, *(_DEVICE_COLUMNS if self.on_device else ()))
        query = database.table_query("steps", [(self.segment, None)], names)
        with database.connect() as connection:
            fetched = connection.execute(query).fetchnumpy()
        order = np.lexsort((fetched["step"], fetched["rank"]))
        columns = {name: _plain(name, fetched.pop(name))[order] for name in ("rank", *names)}
        steps = pd.DataFrame(columns, copy=False)
        first, last = (steps["step"].min(), steps["step"].max()) if len(steps) else (0, 0)
        steps["warm_up"] = steps["step"] < first + warmup_steps(int(last - first) + 1)
        # One rank that compiles or profiles holds up all the others.
        disturbed = steps["step"].isin(steps.loc[steps["compiled"] | steps["profiled"], "step"])
        steps["steady"] = ~steps["warm_up"] & ~disturbed & steps["step_s"].notna()
        return steps

    @cached_property
    def steady(self) -> pd.DataFrame:
        return self.steps[self.steps["steady"]]

    @cached_property
    def phase_spans(self) -> pd.DataFrame:
        spans = self.table("spans")
        return spans[spans["kind"] == "phase"]

    def fact(self, name: str) -> Any:
        """What the lowest rank that knows it has recorded."""
        return next((status[name] for status in self.segment.statuses.values() if name in status), None)

    def unmeasured(self, name: str) -> str | None:
        reasons = (status.get("unmeasured", {}).get(name) for status in self.segment.statuses.values())
        return next(filter(None, reasons), None)


def _plain(name: str, column: Any) -> Any:
    if name in ("rank", "step"):
        return np.ma.getdata(column)
    if TABLES["steps"][name] == "BOOLEAN":
        return np.ma.filled(column, False)
    return np.ma.filled(column.astype(float, copy=False), np.nan)
