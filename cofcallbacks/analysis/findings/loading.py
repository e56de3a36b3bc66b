"""Steps that wait for their batches."""

import math

import pandas as pd

from cofcallbacks.analysis.advice.on_time import Evidence, Remedy
from cofcallbacks.analysis.findings.blame import Blame, blame
from cofcallbacks.analysis.findings.case import LOST_LEAST_S, Case, Change, Finding
from cofcallbacks.analysis.findings.hosts import hosts
from cofcallbacks.schema import DATA, OTHER
from cofcallbacks.schema.code import MAIN, WAIT, WORKER
from cofcallbacks.schema.host import HostFacts

# What torch's DataLoader itself takes for a batch, and for each sample, where they are ready in memory.
_BATCH_S, _SAMPLE_S = 3e-4, 8e-6
# Passing a batch from a worker costs about this, so a shorter wait gains nothing from one.
_HANDOVER_S = 0.001
_BUSY_LEAST = 0.3


def lines_of_loading(main: pd.DataFrame, workers: pd.DataFrame) -> Blame:
    """Where workers make the batches, the training process only waits."""
    if len(workers):
        return blame(workers[workers["work"].fillna("") != WAIT])
    # A loop's `for` is above all that the DataLoader does by itself, and is no cause.
    return blame(
        main[~main["call"].fillna("").astype(str).str.startswith(("torch.utils.data", "multiproc"))], among=main
    )


def lasting_workers(case: Case) -> Change | None:
    has_use = case.setting("num_workers") and not case.setting("persistent_workers")
    return Change("persistent_workers", True, False) if has_use else None


def _workers_most(case: Case, workers: int, loading_cpus: float) -> int | None:
    """How many a rank has CPUs for, beside its own process. `loading_cpus`: what that now spends on loading."""
    hosts = case.rows.facts(HostFacts)
    first = next(iter(hosts.values()), HostFacts())
    if not (usable := first.usable_cpus or case.summary["environment"].get("usable_cpus")):
        return None
    sharing = sum(host.name == first.name for host in hosts.values()) or case.rows.segment.ranks or 1
    most = math.floor(usable / sharing) - 1
    idle = case.rows.table("host")["idle_cpus"].dropna().astype(float)
    return most if idle.empty else min(most, workers + round(idle.median() / sharing + loading_cpus))


def _mostly_waits(case: Case, workers: int, wait_share: float) -> bool:
    """Whether loading keeps few CPUs busy, for the processes that are at it."""
    host = next(iter(hosts(case).values()), None)
    if host is None or host.windows["own_cpus"].isna().all() or host.mean(host.windows["cpu_wait_share"]) > 0.1:
        return False
    return host.mean(host.windows["own_cpus"]) - (1 - wait_share) < _BUSY_LEAST * (workers or wait_share)


def _remedy(case: Case, wait_s: float, step_s: float, torchs_s: float) -> tuple[list[Remedy], Change | None]:
    workers, usual = case.setting("num_workers"), case.usual
    if not isinstance(workers, int):
        return [Remedy.USE_WORKERS], None
    at_restarts = usual.loc[usual["epoch_start"], "data_s"].sum() / usual["data_s"].sum()
    if at_restarts > 0.5 and (change := lasting_workers(case)):
        return [Remedy.LASTING_WORKERS], change
    sampled = case.usual_stacks(DATA, WORKER)
    busy = sampled.loc[sampled["work"].fillna("") != WAIT, "seconds"].sum() / (sampled["seconds"].sum() or 1)
    # Only where making a batch takes the workers less than the step waits for it.
    if workers and sampled["samples"].sum() >= 50 and busy < _BUSY_LEAST and busy * workers * step_s < wait_s:
        return [Remedy.LIGHTER_HANDOVER], None
    if wait_s < max(_HANDOVER_S, 0.0 if workers else torchs_s):
        return [Remedy.WHOLE_BATCHES], None
    needed = math.ceil((workers * step_s or wait_s) / max(step_s - wait_s, step_s / 100))
    most = _workers_most(case, workers, 0.0 if workers else wait_s / step_s)
    waits = _mostly_waits(case, workers, wait_s / step_s)
    if (proposed := min(needed, 4 if most is None else most)) <= workers:
        return [Remedy.LESS_WAITING if waits else Remedy.CHEAPER_SAMPLES], None
    remedies = [Remedy.LESS_WAITING] if waits and proposed < needed else []
    remedies += [Remedy.MORE_WORKERS if workers else Remedy.FIRST_WORKERS]
    remedies += [Remedy.SHARD_BY_WORKER] if case.setting("iterable_dataset") else []
    return remedies, Change("num_workers", proposed)


def slow_input(case: Case) -> Finding | None:
    usual = case.usual
    if usual.empty or not case.phases_are_true:
        return None
    wait_s, step_s, lost_s = usual["data_s"].fillna(0).mean(), usual["step_s"].mean(), case.over_the_run_s(DATA)
    torchs_s = (_BATCH_S * usual["micro_batches"].fillna(1) + _SAMPLE_S * usual["samples"].fillna(0)).mean()
    if not ((wait_s - torchs_s >= 0.15 * step_s or wait_s >= 0.5 * step_s) and lost_s >= LOST_LEAST_S / 2):
        return None
    remedies, change = _remedy(case, wait_s, step_s, torchs_s)
    if change and change.setting == "persistent_workers":  # Workers are also ended with each epoch.
        lines, lost_s = Blame(), lost_s + case.outside_steps(DATA, "total_s") + case.outside_steps(OTHER, "total_s")
    else:
        lines = lines_of_loading(case.usual_stacks(DATA, MAIN), case.usual_stacks(DATA, WORKER))
    # Workers hide a slow line only as far as there are CPUs for them.
    if change and lines.where and (lines.where[0]["share"] or 0) >= 0.5 and Remedy.LESS_WAITING not in remedies:
        remedies = [Remedy.CHEAPER_LOADING, *remedies]
    figures = {"wait_s": wait_s, "step_s": step_s, "share": wait_s / step_s, "phase": DATA, **lines.figures}
    figures |= {"workers": case.setting("num_workers"), "proposed": change and change.proposed}
    evidence = [Evidence.DATA_WAIT, *lines.evidence]
    return Finding("input", evidence, remedies, figures, lost_s, where=lines.where, change=change)
