"""The tables of one or more segments, as DataFrames."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from cofcallbacks.analysis import database
from cofcallbacks.analysis.columns import tables_of
from cofcallbacks.analysis.phases import step_phases
from cofcallbacks.analysis.reading import AtOnce, InPieces, fetch_numbers
from cofcallbacks.analysis.steps import Layout, Steps
from cofcallbacks.errors import InputError, suggest
from cofcallbacks.schema import DATA, FORMAT, MIB, STARTUP
from cofcallbacks.schema.status import Manifest, SomeFacts
from cofcallbacks.schema.tables import SUMS
from cofcallbacks.store.reader import Segment

# Up to here, holding every step is quicker than condensing them.
WHOLE_ROWS_MOST, _WHOLE_BYTES_MOST = 1_000_000, 640 * MIB
ENERGY_ROWS_MOST = 250_000
_COUNTED_LEAST = 0.5
# In a loop, a step without a count has often trained on an earlier step's batch, and so is unlike the counted ones.
_COUNTED_LEAST_IN_A_LOOP = 0.9
_HELD_IN_FULL = ("host", "stacks", "ops", "kernels", "modules", "recompiles", "hook_calls")
_PROVIDERS = {"CofTimer": "time", "CofMem": "mem", "CofEnergy": "energy"}


def read_table(name: str, segments: Sequence[Segment]) -> pd.DataFrame:
    tables = tables_of(segments)
    if name not in tables:
        raise InputError(f"There is no table {name!r}. {suggest(name, tables)}")
    query = database.ordered(name, database.table_query(name, [(segment, None) for segment in segments]))
    with database.connect() as connection:
        table = connection.execute(query).df()
    table.columns = pd.Index(["segment", "rank", *tables[name]])  # Unlike SQL, pandas tells names apart by case.
    return table


def _is_long(segment: Segment) -> bool:
    def size_bytes(*tables: str) -> int:
        return sum(file.stat().st_size for table in tables for _, file in segment.files(table))

    # Format 1 counted no rows.
    rows = sum(status.rows.get("steps", 0) if status.rows else status.step for status in segment.statuses.values())
    has_many_steps = rows > WHOLE_ROWS_MOST or size_bytes("steps") > _WHOLE_BYTES_MOST
    return has_many_steps or size_bytes("energy", "collectives") > database.SHORT_BYTES_MOST


class Rows:
    """One segment's rows, read once for the summary, the findings and the page."""

    def __init__(self, segment: Segment, reading: AtOnce | None = None) -> None:
        self.segment = segment
        # With the defaults, where the segment's own is lost.
        self.manifest = segment.manifest or Manifest(FORMAT)
        self.on_device = self.manifest.clock != "host"
        self.was_launched = bool(segment.launchers) or any(status.launched for status in segment.statuses.values())
        self.step_phases = step_phases([segment])
        self.columns = tables_of([segment])
        self._tables: dict[str, pd.DataFrame] = {}
        self._counts: dict[str, dict[Any, int]] = {}
        self._reading = reading or (InPieces(is_followed=False) if _is_long(segment) else AtOnce())

    def in_one_database(self) -> AbstractContextManager[object]:
        """For reading many tables."""
        return self._reading.connected()

    def query(self, sql: str, table: str) -> pd.DataFrame:
        """For sums over a table that may be too long to hold. `sql` calls it `given`."""
        return self._reading.run(lambda db: db.execute(f"WITH given AS ({self._table_query(table)}) {sql}").df())

    def _table_query(self, name: str) -> str:
        stored = partial(self._reading.stored, self.segment)
        # No analysis needs the steps of the links' windows, and finding them would read every step again.
        return stored(name) if name == "links" else database.table_query(name, [(self.segment, None)], stored=stored)

    def table(self, name: str) -> pd.DataFrame:
        """In full, so not for `steps`, `energy` or `collectives`."""
        if name not in self._tables:
            names = pd.Index(["segment", "rank", *self.columns[name]])
            # Most tables of most runs are empty, and asking DuckDB takes some milliseconds each time.
            has_rows = self.segment.files(SUMS.get(name, name))
            table = self.query(database.ordered(name, "FROM given"), name) if has_rows else pd.DataFrame(columns=names)
            table.columns = names
            self._tables[name] = table
        return self._tables[name]

    def forget_tables(self) -> None:
        """To make room for another run's. The steps and the spans stay, and the rest is read again if asked for."""
        self._tables.clear()
        for name in ("memory", "energy"):
            vars(self).pop(name, None)

    @cached_property
    def of_steps(self) -> Steps:
        has_stacks = self.on_device and bool(self.segment.files("stacks"))
        layout = Layout(tuple(self.step_phases), self.on_device, self.manifest.framework, has_stacks)
        with self._reading.connected():
            if self.segment.files("spans"):
                spans = self.query(database.ordered("spans", "FROM given WHERE kind = 'phase'"), "spans")
            else:
                spans = self.table("spans")
            return self._reading.steps(self.segment, layout, spans.drop(columns=["segment", "kind"]))

    @property
    def steps(self) -> pd.DataFrame:
        """Of a long record only some, with the first and the last. Take totals, counts and means from `sums`."""
        return self.of_steps.kept

    @cached_property
    def steady(self) -> pd.DataFrame:
        """Of a long record, an even sample."""
        return self.steps.iloc[: (self.steps["steady"] & self.steps["sampled"]).sum()]

    @property
    def sums(self) -> pd.DataFrame:
        """Of all steps. A row holds `weight` like steps of one rank, up to `step`."""
        return self.of_steps.sums

    @cached_property
    def steady_sums(self) -> pd.DataFrame:
        return self.steady if self.sums is self.steps else self.sums[self.sums["steady"]]

    @property
    def phase_spans(self) -> pd.DataFrame:
        return self.of_steps.phase_spans

    @property
    def epoch_starts(self) -> pd.DataFrame:
        return self.of_steps.epoch_starts

    @cached_property
    def memory(self) -> pd.DataFrame:
        """The samples' levels, in the order in which each rank took them."""
        names = ("step", "start_s", "ma_bytes", "mm_bytes", "mr_bytes", "rss_bytes", "resting")
        with self._reading.connected():
            query = f"SELECT rank, {', '.join(names)} FROM ({database.ordered('memory', self._table_query('memory'))})"
            numbers = self._reading.run(lambda db: fetch_numbers(db.execute(query), names, self.columns["memory"]))
        return pd.DataFrame(numbers, copy=False)

    @cached_property
    def energy(self) -> pd.DataFrame:
        """Each device's windows, with `highest_w`. A long record's are joined into longer ones."""
        if not self.segment.files("energy"):
            return self.table("energy")
        with self._reading.connected():
            if sum(self.counts("energy").values()) > ENERGY_ROWS_MOST:
                count, total_s = self.query("SELECT count(*), sum(duration_s) FROM given", "energy").iloc[0]
                if count > ENERGY_ROWS_MOST and total_s > 0:
                    longer = database.longer_windows("FROM given", float(total_s) / ENERGY_ROWS_MOST)
                    return self.query(database.ordered("energy", longer), "energy")
            windows = self.table("energy")
        return windows.assign(highest_w=windows["energy_j"] / windows["duration_s"])

    def step_medians(self, names: Sequence[str]) -> list[float]:
        """A step without a value counts as 0."""
        return [float(self.steps[name][self.steps["sampled"]].fillna(0).median()) for name in names]

    @cached_property
    def covered_s(self) -> "pd.Series[float]":
        """By rank, the host's time that has rows."""
        in_spans_s = self.phase_spans.groupby("rank")["host_duration_s"].sum().astype(float)
        return self.sums.groupby("rank")["host_step_s"].sum().add(in_spans_s, fill_value=0)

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
            steps, spans = self.sums, self.phase_spans
            in_steps = steps.loc[steps[f"{phase}_s"] > 0, "rank"].unique() if phase in self.step_phases else ()
            return {*in_steps, *spans.loc[spans["name"] == phase, "rank"]}

        # Beside ranks that wrote steps, one that wrote none shows nothing of what it could see.
        with_steps = set(self.sums["rank"].unique())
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
        """The steady sums that have the count. None at all where they are too few to stand for the run."""
        steady = self.steady_sums[["rank", "step_s", "weight", count]]
        known = steady[count].notna()
        is_a_loop = any(DATA in status.unseen for status in self.segment.statuses.values())
        least = _COUNTED_LEAST_IN_A_LOOP if is_a_loop else _COUNTED_LEAST
        return steady if known.all() else steady[known & (np.average(known, weights=steady["weight"]) >= least)]

    def counts(self, name: str) -> dict[Any, int]:
        """By rank, how many rows of a table's file can be read. A table that we hold anyway is not read again."""
        if name not in self._counts:
            if name == "steps":
                counts = self.sums.groupby("rank")["weight"].sum().to_dict()
            elif name == "memory":
                counts = self.memory["rank"].value_counts().to_dict()
            elif name in _HELD_IN_FULL:
                counts = self.table(name)["rank"].value_counts().to_dict()
            else:
                with self._reading.connected() as connection:
                    stored = self._reading.stored(self.segment, name)
                    counts = dict(connection.execute(f"SELECT rank, count(*) FROM ({stored}) GROUP BY rank").fetchall())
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
