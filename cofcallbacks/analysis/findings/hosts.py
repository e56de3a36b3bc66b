"""The table `host` as the rules need it: each rank's windows during the training, beside the ranks on its machine."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from cofcallbacks.analysis.findings.case import Case
from cofcallbacks.schema.host import HostFacts


class Host(NamedTuple):
    rank: int
    facts: HostFacts
    # With `end_s`, and cut to the time from the first step on.
    windows: pd.DataFrame
    # By rank: those on the same machine, this one too.
    local: dict[int, HostFacts]

    def mean(self, values: "pd.Series[float]") -> float:
        """Over the time of the windows that have a value. 0 where none has."""
        durations_s = self.windows["duration_s"][values.notna()]
        return float((values * durations_s).sum() / durations_s.sum()) if durations_s.sum() > 0 else 0.0

    @property
    def on_same_cpus(self) -> list[int]:
        """The ranks that may run on them, this one too."""
        cpus = set(self.facts.cpus)
        return [rank for rank, facts in self.local.items() if rank == self.rank or not cpus.isdisjoint(facts.cpus)]


def hosts(case: Case) -> dict[int, Host]:
    """By rank, of those whose windows are of the same time as their steps."""
    table, all_facts, found = case.rows.table("host"), case.rows.facts(HostFacts), {}
    first_s = case.steps["start_s"].min()
    machines: dict[str | None, dict[int, HostFacts]] = {}
    for rank, facts in all_facts.items():
        machines.setdefault(facts.name, {})[rank] = facts
    for rank, windows in _by_rank(table):
        if (known := all_facts.get(rank)) and known.shares_clock:
            end_s, start_s = windows["start_s"] + windows["duration_s"], np.maximum(windows["start_s"], first_s)
            cut = windows.assign(start_s=start_s, end_s=end_s, duration_s=end_s - start_s)
            if len(cut := cut[cut["duration_s"] > 0].sort_values("start_s")):
                found[rank] = Host(rank, known, cut, machines[known.name])
    return found


def _by_rank(table: pd.DataFrame) -> Iterator[tuple[int, pd.DataFrame]]:
    for _, windows in table.astype(float).groupby("rank"):
        yield int(windows["rank"].iloc[0]), windows


def at_times(host: Host, values: "pd.Series[float]", times_s: "pd.Series[float]") -> "pd.Series[float]":
    """The value of the window that holds each time, or of the nearest."""
    places = np.searchsorted(host.windows["end_s"], times_s).clip(max=len(values) - 1)
    return pd.Series(values.to_numpy()[places], index=times_s.index)


def waited_s(case: Case, steps: pd.DataFrame) -> "pd.Series[float]":
    """About how long each of these steps waited for a CPU. A GPU with work queued would not have noticed."""
    waits_s = pd.Series(0.0, index=steps.index)
    for rank, host in hosts(case).items() if not case.rows.on_device else ():
        own = steps[steps["rank"] == rank]
        shares = at_times(host, host.windows["cpu_wait_share"].fillna(0), own["start_s"] + own["step_s"] / 2)
        waits_s[own.index] = shares * own["step_s"]
    return waits_s


def strangers_cpus(host: Host, all_hosts: dict[int, Host]) -> "pd.Series[float]":
    """For each window, how many of its CPUs were kept busy by processes that are not of the job."""
    cpus, middles_s = host.windows["other_cpus"], host.windows["end_s"] - host.windows["duration_s"] / 2
    for rank in host.on_same_cpus:
        if rank != host.rank and (peer := all_hosts.get(rank)):
            cpus = cpus - at_times(peer, peer.windows["own_cpus"], middles_s)
    return cpus.clip(lower=0)
