"""Others who take our CPUs or our GPU, and a quota that holds us back."""

from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd

from cofcallbacks.analysis.advice.on_machine import Evidence, Remedy
from cofcallbacks.analysis.findings.case import Case, Finding, Rule
from cofcallbacks.analysis.findings.folding import speedup
from cofcallbacks.analysis.findings.hosts import Host, at_times, hosts, strangers_cpus
from cofcallbacks.schema.host import SettingFacts

_SHARE_LEAST, _LOST_LEAST_S = 0.25, 2.0
# From here on, a phase may look slow only because the process stood still in it.
_GRAVE_SHARE = 0.5
# With this much work queued after backward, a GPU does not notice that its host is late.
_QUEUED_S = 0.005


def _symptoms(case: Case, host: Host, held: "pd.Series[float]") -> tuple[list[Evidence], list[str]]:
    """`held`: the share of each window that was lost."""
    evidence, kinds = [], ["other", "launch_bound"] if host.mean(held) >= _GRAVE_SHARE else []

    def held_in(steps: pd.DataFrame) -> "pd.Series[float]":
        return at_times(host, held.fillna(0), steps["start_s"] + steps["step_s"].fillna(0) / 2)

    # A steady load slows every step alike, and so explains no stall.
    usual = case.usual.sort_values("step")
    stalls, usually = case.stalls, held_in(usual)
    excess_s = case.excess_s(stalls) * stalls["weight"]
    if len(stalls) and excess_s[held_in(stalls) >= usually.median() + _SHARE_LEAST].sum() > excess_s.sum() / 2:
        evidence, kinds = [Evidence.STALLS_THEN], [*kinds, "stall"]
    fifth = max(1, len(usual) // 5)
    if usually.tail(fifth).mean() >= usually.head(fifth).mean() + _SHARE_LEAST:
        kinds.append("slowdown")
        if usual["step_s"].tail(fifth).median() >= 1.3 * usual["step_s"].head(fifth).median():
            evidence.append(Evidence.SLOWER_THEN)
    return evidence, kinds


def _contention(
    case: Case, host: Host, held: "pd.Series[float]", said: list[Evidence], remedy: Remedy, **figures: float
) -> Finding | None:
    waited_s, share = float((held * host.windows["duration_s"]).sum()), host.mean(held.fillna(0))
    if share < _SHARE_LEAST or waited_s < _LOST_LEAST_S:
        return None
    evidence, kinds = _symptoms(case, host, held)
    several = case.rows.segment.ranks > 1
    # Threads and workers wait too, and a process that is put off loses its caches. So the wait is no upper bound.
    return Finding(
        "contention",
        [*said, *evidence],
        [remedy],
        {"waited_s": waited_s, "share": share, **figures},
        rank=host.rank if several else None,
        as_bad_as=speedup(1.0, share),
        explains=[*kinds, *(["straggler"] if several else [])],
    )


def _worst(found: Iterable[Finding | None]) -> Finding | None:
    return max(filter(None, found), key=lambda finding: finding.as_bad_as, default=None)


def _cpus_taken(case: Case, host: Host, all_hosts: dict[int, Host]) -> Finding | None:
    windows, strangers = host.windows, strangers_cpus(host, all_hosts)
    # Where the job crowds its own CPUs, the strangers cause no more of the wait than their part of the machine.
    theirs = np.minimum(windows["cpu_wait_share"], strangers / max(1, len(host.facts.cpus)))
    held = pd.Series(theirs).where(windows["throttled_share"].fillna(0) < _SHARE_LEAST, 0.0)
    figures = {"other_cpus": host.mean(strangers), "cpus": len(host.facts.cpus)}
    finding = _contention(case, host, held, [Evidence.CPUS_TAKEN], Remedy.OWN_CPUS, **figures)
    free = max(1, int((figures["cpus"] - figures["other_cpus"]) / len(host.on_same_cpus)))
    if finding is None or (case.rows.facts(SettingFacts).get(host.rank, SettingFacts()).threads or 1) <= free:
        return finding
    return finding._replace(remedies=[Remedy.OWN_CPUS, Remedy.THREADS_LEFT], figures={**finding.figures, "free": free})


def _quota_used_up(case: Case, host: Host) -> Finding | None:
    if host.facts.quota_cpus is None:
        return None
    # The kernel's count is generous. What we lost is in the thread's wait for a CPU, or in its wait for the workers.
    windows, steps = host.windows, case.sums
    for_workers = (windows["workers"] > 0) * steps["data_s"].sum() / max(steps["step_s"].sum(), 1e-9)
    held = pd.Series(np.minimum(windows["throttled_share"], windows["cpu_wait_share"].fillna(1) + for_workers))
    return _contention(case, host, held, [Evidence.QUOTA_USED_UP], Remedy.MORE_QUOTA, quota_cpus=host.facts.quota_cpus)


def _gpu_shared(case: Case, host: Host) -> Finding | None:
    windows, gpus = host.windows, set(host.facts.gpus)
    ranks = sum(rank != host.rank and not gpus.isdisjoint(facts.gpus) for rank, facts in host.local.items())
    strangers = windows["gpu_busy_processes"] - ranks
    # Beside ranks of ours, or in a container, the strangers' part is not known.
    theirs = windows["gpu_others_share"].where(strangers > 0) * (np.nan if ranks else 1)
    shared = ((strangers > 0) & ~(theirs < _SHARE_LEAST)).astype(float)
    said = [Evidence.GPU_SHARED]
    figures: dict[str, float] = {"processes": int(strangers.fillna(0).max())}
    if theirs[shared > 0].notna().any():
        said, figures = (
            [*said, Evidence.GPU_SHARE_TAKEN],
            figures | {"others_share": host.mean(theirs.where(shared > 0))},
        )
    if (finding := _contention(case, host, shared, said, Remedy.OWN_GPU, **figures)) is None:
        return None
    # Processes take turns on a GPU, and it slows no line of Python.
    kinds = [kind for kind in finding.explains if kind in ("stall", "slowdown", "straggler")]
    return finding._replace(as_bad_as=speedup(1.0, host.mean(shared * theirs.fillna(0.5))), explains=kinds)


def contention(case: Case) -> Iterator[Finding]:
    all_hosts = hosts(case)
    found = [_worst(_gpu_shared(case, host) for host in all_hosts.values())]
    if not (case.rows.on_device and case.usual["lag_backward_s"].median() > _QUEUED_S):
        found.append(_worst(_cpus_taken(case, host, all_hosts) for host in all_hosts.values()))
        found.append(_worst(_quota_used_up(case, host) for host in all_hosts.values()))
    return filter(None, found)


RULES: tuple[Rule, ...] = (contention,)
