"""The tables of one or more segments, as DataFrames."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, cached_property
from typing import Any

import duckdb
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cofcallbacks.analysis import database
from cofcallbacks.analysis.columns import sql_names, tables_of
from cofcallbacks.analysis.held_up import move_waits
from cofcallbacks.analysis.phases import step_phases
from cofcallbacks.errors import InputError, suggest
from cofcallbacks.schema import DATA, FORMAT, STARTUP, warmup_steps
from cofcallbacks.schema.status import Manifest, SomeFacts
from cofcallbacks.schema.tables import SUMS, TABLES, SqlType
from cofcallbacks.store.reader import Segment

Connect = Callable[[], AbstractContextManager[duckdb.DuckDBPyConnection]]

_COUNTS = ("micro_batches", "samples", "tokens", "padded_tokens", "generated_tokens")
_FLAGS = ("epoch_start", "compiled", "profiled", "non_finite")
_STEP_COLUMNS = ("step", "start_s", *_COUNTS, "elements", "host_step_s", "gc_s", "own_s", *_FLAGS)
_COUNTED_LEAST = 0.5
# In a loop, a step without a count has often trained on an earlier step's batch, and so is unlike the counted ones.
_COUNTED_LEAST_IN_A_LOOP = 0.9
_PROVIDERS = {"CofTimer": "time", "CofMem": "mem", "CofEnergy": "energy"}
_LAGS = ("lag_forward_s", "lag_backward_s")


def read_table(name: str, segments: Sequence[Segment], connect: Connect = database.connect) -> pd.DataFrame:
    tables = tables_of(segments)
    if name not in tables:
        raise InputError(f"There is no table {name!r}. {suggest(name, tables)}")
    query = database.ordered(name, database.table_query(name, [(segment, None) for segment in segments]))
    with connect() as connection:
        table = connection.execute(query).df()
    table.columns = pd.Index(["segment", "rank", *tables[name]])  # Unlike SQL, pandas tells names apart by case.
    return table


class Rows:
    """One segment's rows, read once for the summary, the findings and the page."""

    def __init__(self, segment: Segment) -> None:
        self.segment = segment
        # With the defaults, where the segment's own is lost.
        self.manifest = segment.manifest or Manifest(FORMAT)
        self.on_device = self.manifest.clock != "host"
        self.was_launched = bool(segment.launchers) or any(status.launched for status in segment.statuses.values())
        self.step_phases = step_phases([segment])
        self.columns = tables_of([segment])
        self._times = [f"{name}_s" for name in ("step", *self.step_phases)]
        self._tables: dict[str, pd.DataFrame] = {}
        self._counts: dict[str, dict[Any, int]] = {}
        self._connect: Connect = database.connect

    @contextmanager
    def in_one_database(self) -> Iterator[None]:
        """For reading many tables. Starting DuckDB takes longer than reading a short run's."""
        with database.connect() as connection:
            self._connect = lambda: nullcontext(connection)
            try:
                yield
            finally:
                self._connect = database.connect

    def table(self, name: str) -> pd.DataFrame:
        if name not in self._tables:
            # Most tables of most runs are empty, and asking DuckDB takes some milliseconds each time.
            empty = pd.DataFrame(columns=["segment", "rank", *self.columns[name]])
            has_rows = self.segment.files(SUMS.get(name, name))
            self._tables[name] = read_table(name, [self.segment], self._connect) if has_rows else empty
        return self._tables[name]

    @property
    def steps(self) -> pd.DataFrame:
        """Only the columns that analysis uses, plus `warm_up` and `steady`. The steady rows come first, in no order."""
        return self._steps_and_spans[0]

    @property
    def phase_spans(self) -> pd.DataFrame:
        return self._steps_and_spans[1]

    @cached_property
    def _steps_and_spans(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        steps, spans = self._read_steps(), self.table("spans")
        # Only Accelerate's loaders hold a collective. Any other's wait is its own, even while another rank is late.
        loads_alone = self.manifest.framework not in ("accelerate", "transformers")
        phases = [phase for phase in self.step_phases if not (loads_alone and phase == DATA)]
        return steps, move_waits(steps, spans[spans["kind"] == "phase"], phases)

    def _read_steps(self) -> pd.DataFrame:
        steps = self._read_numbers("steps", (*_STEP_COLUMNS, *self._times, *(_LAGS if self.on_device else ())))
        first, last = (steps["step"].min(), steps["step"].max()) if len(steps["step"]) else (0, 0)
        steps["warm_up"] = steps["step"] < first + warmup_steps(int(last - first) + 1)
        # One rank that compiles or profiles holds up all the others.
        disturbed = np.isin(steps["step"], steps["step"][steps["compiled"] | steps["profiled"]])
        steps["steady"] = ~steps["warm_up"] & ~disturbed & ~np.isnan(steps["step_s"])
        # Swapping the few other rows to the end makes `steady` a slice. A copy of a million rows takes 0.2 s.
        edge = int(steps["steady"].sum())
        early, late = np.flatnonzero(~steps["steady"][:edge]), edge + np.flatnonzero(steps["steady"][edge:])
        for column in steps.values():
            column[early], column[late] = column[late], column[early]
        return pd.DataFrame(steps, copy=False)

    @cached_property
    def steady(self) -> pd.DataFrame:
        return self.steps.iloc[: self.steps["steady"].sum()]

    @cached_property
    def epoch_starts(self) -> pd.DataFrame:
        return self.steps.loc[self.steps["epoch_start"], ["rank", "step"]]

    @cached_property
    def memory(self) -> pd.DataFrame:
        """The samples' levels, in the order in which each rank took them."""
        names = ("step", "start_s", "ma_bytes", "mm_bytes", "mr_bytes", "rss_bytes", "resting")
        return pd.DataFrame(self._read_numbers("memory", names)).sort_values(["rank", "start_s", "step", "mm_bytes"])

    def untimed_steps(self) -> pd.DataFrame:
        """The host's times of the steps that got no events. They are rare, so `steps` lacks these columns."""
        hosts = [f"host_{name}" for name in self._times]
        if self.steps["step_s"].notna().all():
            return pd.DataFrame(columns=hosts, dtype=float)
        steps = pd.DataFrame(self._read_numbers("steps", ["step_s", *hosts]))
        return steps[steps["step_s"].isna()]

    def step_medians(self, names: Sequence[str]) -> list[float]:
        """Of columns that `steps` lacks. A step without a value counts as 0."""
        numbers = self._read_numbers("steps", names)
        return [float(np.median(np.nan_to_num(numbers[name]))) for name in names]

    def _read_numbers(self, table: str, names: Sequence[str]) -> dict[str, NDArray[Any]]:
        """As arrays of plain floats and flags, in no order."""
        with self._connect() as connection:
            fetched = connection.execute(database.table_query(table, [(self.segment, None)], names)).fetchnumpy()
        types, in_sql = self.columns[table], sql_names(self.columns[table])
        numbers = {name: _plain(name, types[name], fetched.pop(in_sql[name])) for name in names}
        return {"rank": np.ma.getdata(fetched["rank"]), **numbers}

    @cached_property
    def covered_s(self) -> "pd.Series[float]":
        """By rank, the host's time that has rows."""
        in_spans_s = self.phase_spans.groupby("rank")["host_duration_s"].sum().astype(float)
        return self.steps.groupby("rank")["host_step_s"].sum().add(in_spans_s, fill_value=0)

    @cached_property
    def outside_spans(self) -> pd.DataFrame:
        """Each span's `total_s`, the user's, and our `own_s`, weighted so that their sums are means over ranks."""
        spans, ranks = self.phase_spans, max(1, len(self.covered_s))
        durations_s = spans["duration_s"].astype(float).fillna(spans["host_duration_s"].astype(float))
        own_s = spans["own_s"].astype(float).fillna(0).clip(upper=durations_s)
        # Imports take seconds more on a cold disk, and only `cof run` records them. No comparison judges those.
        launch_s = spans["rank"].map({rank: status.launch_s for rank, status in self.segment.statuses.items()})
        is_first = (spans["name"] == STARTUP) & ~spans.duplicated(["rank", "name"])
        durations_s = (durations_s - launch_s.astype(float).fillna(0) * is_first).clip(lower=own_s)
        return spans[["name", "step"]].assign(
            total_s=(durations_s - own_s) / ranks,
            own_s=own_s / ranks,
            compiled=spans["compiled"].eq(True).fillna(False),
        )

    @cached_property
    def outside_steps(self) -> pd.DataFrame:
        """By phase: `total_s`, `own_s`, and at how many steps it came."""
        phases = self.outside_spans.groupby("name")
        return phases[["total_s", "own_s"]].sum().assign(times=phases["step"].nunique())

    @cached_property
    def unseen(self) -> dict[str, str]:
        """The phases that some rank could not see, and has no time for, each with the reason."""

        @cache
        def ranks_with(phase: str) -> set[int]:
            steps, spans = self.steps, self.phase_spans
            in_steps = steps.loc[steps[f"{phase}_s"] > 0, "rank"].unique() if phase in self.step_phases else ()
            return {*in_steps, *spans.loc[spans["name"] == phase, "rank"]}

        # Beside ranks that wrote steps, one that wrote none shows nothing of what it could see.
        with_steps = set(self.steps["rank"].unique())
        return {
            phase: reason
            for rank, status in reversed(self.segment.statuses.items())
            if rank in with_steps or not with_steps
            for phase, reason in status.unseen.items()
            if rank not in ranks_with(phase)
        }

    def phases_in(self, steps: pd.DataFrame) -> list[str]:
        """Those that some of these steps have a time for. A 0 is no time, where the phase could not be seen."""
        times_s = {phase: steps[f"{phase}_s"] for phase in self.step_phases}
        return [phase for phase, s in times_s.items() if (s > 0 if phase in self.unseen else s.notna()).any()]

    def counted(self, count: str) -> pd.DataFrame:
        """The steady steps that have the count. None at all where they are too few to stand for the run."""
        steady = self.steady[["rank", "step", "step_s", count]]
        known = steady[count].notna()
        is_a_loop = any(DATA in status.unseen for status in self.segment.statuses.values())
        least = _COUNTED_LEAST_IN_A_LOOP if is_a_loop else _COUNTED_LEAST
        return steady if known.all() else steady[known & (known.mean() >= least)]

    def counts(self, name: str) -> dict[Any, int]:
        """By rank, how many rows of a table's file can be read. A table that we hold anyway is not read again."""
        if name not in self._counts:
            # Energy's rows are thinned, the collectives' times are merged, and no analysis holds a probe's own table.
            if name == "energy" or name not in TABLES:
                with self._connect() as connection:
                    counts = dict(connection.execute(database.count_query(name, self.segment)).fetchall())
            else:
                held = self.steps if name == "steps" else self.memory if name == "memory" else self.table(name)
                counts = held["rank"].value_counts().to_dict()
            self._counts[name] = counts
        return self._counts[name]

    def facts(self, kind: type[SomeFacts]) -> dict[int, SomeFacts]:
        """By rank, of those that have them, the lowest first."""
        return {rank: facts for rank, status in self.segment.statuses.items() if (facts := status.facts_of(kind))}

    def absent(self, callback: str) -> str:
        if self.segment.statuses and self.was_launched:
            return f"{_PROVIDERS[callback]} was not among the providers; name it with -p, or in a grid's `providers`"
        if self.segment.statuses:
            return f"{callback} was not among the callbacks"
        return "no rank's status can be read" if self.segment.ranks else "no training was recorded"

    def unmeasured(self, name: str) -> str | None:
        reasons = (status.unmeasured.get(name) for status in self.segment.statuses.values())
        return next(filter(None, reasons), None)


def _plain(name: str, kind: SqlType, column: Any) -> NDArray[Any]:
    if name == "step":
        return np.ma.getdata(column)
    if kind == "BOOLEAN":
        return np.ma.filled(column, False)
    values = np.ma.getdata(column).astype(float, copy=False)
    values[np.ma.getmask(column)] = np.nan  # In place: a copy of each column doubles the time and the memory.
    return values
