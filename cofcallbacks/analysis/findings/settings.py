"""Settings that are known to cost, where the record shows that they do."""

import math

from cofcallbacks.analysis.advice.on_settings import Evidence, Remedy
from cofcallbacks.analysis.advice.voice import Quoted
from cofcallbacks.analysis.findings.case import LOST_LEAST_S, Case, Change, Finding, Rule
from cofcallbacks.analysis.findings.device import launch_bound
from cofcallbacks.analysis.findings.folding import speedup
from cofcallbacks.analysis.findings.hosts import Host, hosts, strangers_cpus
from cofcallbacks.schema import BACKWARD, FORWARD, FORWARD_BACKWARD, H2D, OPTIMIZER
from cofcallbacks.schema.host import SettingFacts

_KIND = "setting"
_PASSES = (FORWARD, BACKWARD, FORWARD_BACKWARD)
_IN_PASSES = tuple(f"hot_spot.{phase}" for phase in _PASSES)
# For a setting whose gain the record cannot tell, and which is seldom large.
_MILD = 1.1
# A setting that works as meant is worth a change only in a run of some length.
_LONG_S = 3.0


def _facts(case: Case) -> SettingFacts:
    return next(iter(case.rows.facts(SettingFacts).values()), SettingFacts())


def _share(case: Case, time_s: float) -> float:
    return min(1.0, time_s / case.running_s)


def _recorded(case: Case, name: str) -> object:
    """Under our name, where `case.setting` would give the framework's setting of a like meaning."""
    return case.summary["settings"].get(name)


def anomaly_detection(case: Case) -> Finding | None:
    facts = _facts(case)
    share = min(1.0, facts.anomaly_s / max(case.sums.groupby("rank")["host_step_s"].sum().max(), 1e-9))
    if facts.anomaly_s < LOST_LEAST_S / 2 or share < 0.05:
        return None
    # The checks for NaN lie somewhere in backward. Beside a long one, that bound would promise far too much.
    backward_s = case.over_the_run_s(BACKWARD, FORWARD_BACKWARD)
    is_bounded = 0 < backward_s <= facts.anomaly_s and not case.rows.on_device
    lost_s = min(facts.anomaly_s + backward_s, case.over_the_run_s(*_PASSES)) if is_bounded else None
    remedy = Remedy.TRAINERS_ANOMALY_OFF if case.summary["framework"] == "lightning" else Remedy.ANOMALY_OFF
    return Finding(
        _KIND,
        [Evidence.ANOMALY],
        [remedy],
        {"stacks": facts.anomaly_stacks / case.summary["steps"], "stacks_s": facts.anomaly_s, "share": share},
        lost_s,
        change=Change("detect_anomaly", False, True),
        as_bad_as=max(_MILD, speedup(1.0, share)),
        explains=(*_IN_PASSES, "launch_bound"),
    )


def _crowding(case: Case, host: Host, all_hosts: dict[int, Host]) -> Finding | None:
    known = case.rows.facts(SettingFacts)
    quota = host.facts.quota_cpus or math.inf
    ranks = [rank for rank in host.on_same_cpus if rank in known and rank in all_hosts]
    if host.rank not in ranks or (own_threads := known[host.rank].threads or 1) < 2:
        return None
    cpus = len({cpu for rank in ranks for cpu in host.local[rank].cpus})
    cores, threads = min(cpus, quota), sum(known[rank].threads or 1 for rank in ranks)
    workers = sum(round(all_hosts[rank].mean(all_hosts[rank].windows["workers"])) for rank in ranks)
    waits = host.windows["cpu_wait_share"].fillna(host.windows["throttled_share"])
    share, waited_s = host.mean(waits), float((waits * host.windows["duration_s"]).sum())
    is_grave = threads >= 2 * max(cores, 1)
    if not cores or threads + workers <= cores or share < (0.15 if is_grave else 0.25):
        return None
    # A slight excess is to blame only where the job itself fills the CPUs, and for long.
    taken_cpus = host.mean(strangers_cpus(host, all_hosts))
    is_ours = taken_cpus < 0.25 * cpus and waited_s >= 2 * LOST_LEAST_S
    if not (waited_s >= LOST_LEAST_S / 2 if is_grave else is_ours):
        return None
    # Workers that keep up with the model sleep for much of the time, so they get half of the cores at most.
    free = min(cores, round(cpus - taken_cpus))
    proposed = max(1, min(own_threads - 1, int(max(free - workers, free / 2) / len(ranks))))
    evidence = [Evidence.THREADS if len(ranks) == 1 else Evidence.THREADS_OF_RANKS]
    evidence += [Evidence.QUOTA] * (quota < cpus) + [Evidence.WORKERS_TOO] * (workers > 0) + [Evidence.THREAD_WAITS]
    figures: Quoted = {
        "threads": threads,
        "cores": f"{cores:g} core{'s' * (cores != 1)}",
        "usable_cpus": cores,
        "ranks": len(ranks),
        "workers": workers,
        "share": share,
        "proposed": proposed,
    }
    # Each operator waits for the last of its threads, so the one thread's wait is only a part of the loss.
    return Finding(
        _KIND,
        evidence,
        [Remedy.FEWER_THREADS],
        figures,
        change=Change("threads", proposed, own_threads),
        as_bad_as=speedup(1.0, share) * (2 if is_grave else 1),
        explains=("contention", "hot_spot", "stall", "other", "straggler") if is_grave else ("contention",),
    )


def too_many_threads(case: Case) -> Finding | None:
    all_hosts = hosts(case)
    found = filter(None, (_crowding(case, host, all_hosts) for host in all_hosts.values()))
    return max(found, key=lambda finding: finding.as_bad_as, default=None)


def launch_blocking(case: Case) -> Finding | None:
    if not _recorded(case, "CUDA_LAUNCH_BLOCKING") or (symptom := launch_bound(case)) is None:
        return None
    return Finding(
        _KIND,
        [Evidence.LAUNCH_BLOCKING],
        [Remedy.UNSET_LAUNCH_BLOCKING],
        symptom.figures,
        change=Change("CUDA_LAUNCH_BLOCKING", "0", "1"),
        as_bad_as=1.5,
        explains=("launch_bound", *_IN_PASSES),
    )


def distributed_debug(case: Case) -> Finding | None:
    if _recorded(case, "TORCH_DISTRIBUTED_DEBUG") != "DETAIL" or case.usual.empty:
        return None
    forward_s, backward_s = (case.usual[f"{phase}_s"].median() for phase in (FORWARD, BACKWARD))
    # Backward computes twice what forward does. The collectives are in the rest.
    beyond_s = (backward_s - 2 * forward_s) * case.summary["steps"]
    if not (beyond_s >= LOST_LEAST_S and _share(case, beyond_s) >= 0.1):
        return None
    return Finding(
        _KIND,
        [Evidence.DISTRIBUTED_DEBUG],
        [Remedy.UNSET_DISTRIBUTED_DEBUG],
        {"forward_s": forward_s, "backward_s": backward_s},
        change=Change("TORCH_DISTRIBUTED_DEBUG", "OFF", "DETAIL"),
        as_bad_as=max(_MILD, speedup(1.0, _share(case, beyond_s) / 2)),
        explains=("communication", f"hot_spot.{BACKWARD}"),
    )


def needless_search(case: Case) -> Finding | None:
    ranks = case.rows.facts(SettingFacts).values()
    if not _recorded(case, "find_unused_parameters") or {facts.unused_parameters_bytes for facts in ranks} != {0}:
        return None
    search_s = min(facts.unused_search_s or 0.0 for facts in ranks)
    share = _share(case, search_s * case.summary["steps"])
    # On a GPU, the host's time counts only where the GPU waits for it.
    if (
        share < 0.05
        or search_s * case.summary["steps"] < LOST_LEAST_S
        or (case.rows.on_device and not launch_bound(case))
    ):
        return None
    # It also costs a further collective, and keeps DDP from ordering its buckets. Neither is measured.
    return Finding(
        _KIND,
        [Evidence.NONE_UNUSED],
        [Remedy.NO_SEARCH],
        {"search_s": search_s, "share": share},
        change=Change("find_unused_parameters", False, True),
        as_bad_as=max(_MILD, speedup(1.0, share)),
    )


def _other_precision(case: Case, dtype: str) -> tuple[str, Change]:
    """How the script gets to that precision: through its framework, where that is what chose the present one."""
    framework, is_half = case.summary["framework"], dtype == "float16"
    given = case.setting("precision")
    if framework in ("lightning", "fabric") and "16" in str(given):
        value = "16-mixed" if is_half else "32-true"
        return f'set `precision="{value}"`', Change("precision", value)
    if framework == "accelerate" and "16" in str(_recorded(case, "mixed_precision")):
        value = "fp16" if is_half else "no"
        return f'set `mixed_precision="{value}"`', Change("precision", value)
    if framework == "transformers" and (name := next((n for n in ("bf16", "fp16") if _recorded(case, n)), None)):
        return f"set `{name}=False`" + " and `fp16=True`" * is_half, Change(name, False, True)
    now = str(_recorded(case, "compute_dtype"))
    if not _recorded(case, "autocast"):
        how = "keep the weights in float32" + ", and use `torch.autocast` with a `GradScaler`" * is_half
        return how, Change("dtype", dtype, now)
    how = "give `torch.autocast` that dtype, and add a `GradScaler`" if is_half else "remove `torch.autocast`"
    return how, Change("torch.autocast", dtype, now)


def emulated_precision(case: Case) -> Finding | None:
    facts, dtype, passes_s = _facts(case), _recorded(case, "compute_dtype"), case.over_the_run_s(*_PASSES)
    share = _share(case, passes_s)
    # The passes of a tiny model are all overhead, in any precision.
    if share < 0.5 or passes_s < max(LOST_LEAST_S, 0.005 * case.summary["steps"]):
        return None
    figures: Quoted = {"dtype": str(dtype), "share": share}
    if dtype in ("bfloat16", "float16") and (slowdown := facts.precision_slowdown or 0) >= 2:
        evidence, remedy, (how, change) = Evidence.EMULATED_ON_CPU, Remedy.FLOAT32, _other_precision(case, "float32")
        figures = {**figures, "slowdown": slowdown}
    elif dtype == "bfloat16" and facts.has_tf32_and_bf16 is False:
        evidence, remedy, (how, change) = Evidence.EMULATED_ON_GPU, Remedy.FLOAT16, _other_precision(case, "float16")
        slowdown = 2
    else:
        return None
    as_bad_as = speedup(1.0, share * (1 - 1 / slowdown))
    figures = {**figures, "how": how}
    return Finding(_KIND, [evidence], [remedy], figures, change=change, as_bad_as=as_bad_as, explains=_IN_PASSES)


def full_precision(case: Case) -> Finding | None:
    facts, passes_s = _facts(case), case.over_the_run_s(*_PASSES)
    # cuDNN's convolutions use TF32 unasked.
    if not facts.has_tf32_and_bf16 or facts.convolves or _recorded(case, "tf32") is not False:
        return None
    if _recorded(case, "compute_dtype") != "float32" or passes_s < _LONG_S or _share(case, passes_s) < 0.5:
        return None
    # Faster kernels help only a GPU that is behind its host.
    if not (case.rows.on_device and case.usual["lag_backward_s"].median() > 0.25 * case.usual["backward_s"].median()):
        return None
    if case.summary["framework"] == "transformers":
        how, change = "`tf32=True`", Change("tf32", True, False)
    else:
        how, change = '`torch.set_float32_matmul_precision("high")`', Change("tf32", "high", "highest")
    figures: Quoted = {"share": _share(case, passes_s), "how": how}
    return Finding(_KIND, [Evidence.FULL_PRECISION], [Remedy.USE_TF32], figures, change=change, as_bad_as=1.3)


def plain_optimizer(case: Case) -> Finding | None:
    if _recorded(case, "fused_optimizer") is not False or _recorded(case, "foreach_optimizer") is not False:
        return None
    optimizer_s = case.over_the_run_s(OPTIMIZER)
    share = _share(case, optimizer_s)
    # On a CPU this is torch's default, and only Adam makes so many passes over its state that fusing them gains much.
    is_adam = "adam" in str(_recorded(case, "optimizer") or _recorded(case, "optim")).lower()
    on_cpu = case.rows.manifest.device_kind == "cpu" and is_adam and share >= 0.5 and optimizer_s >= _LONG_S
    if not (on_cpu or (case.rows.on_device and share >= 0.15 and optimizer_s >= LOST_LEAST_S)):
        return None
    remedy, change = Remedy.FUSE, Change("fused_optimizer", True, False)
    if case.summary["framework"] == "transformers":
        if _recorded(case, "optim") == "adamw_torch":
            remedy, change = Remedy.FUSE_BY_NAME, Change("fused_optimizer", "adamw_torch_fused")
        else:  # The script has made an optimizer of its own.
            change = Change("fused", True, False)
    figures, explains = {"optimizer_s": optimizer_s, "share": share}, [f"hot_spot.{OPTIMIZER}"]
    return Finding(_KIND, [Evidence.PLAIN_OPTIMIZER], [remedy], figures, optimizer_s, change=change, explains=explains)


def not_pinned(case: Case) -> Finding | None:
    if not case.rows.on_device or case.setting("pin_memory") is not False:
        return None
    h2d_s = case.over_the_run_s(H2D)
    if h2d_s < LOST_LEAST_S or _share(case, h2d_s) < 0.1:
        return None
    figures, change = {"h2d_s": h2d_s, "share": _share(case, h2d_s)}, Change("pin_memory", True, False)
    return Finding(_KIND, [Evidence.NOT_PINNED], [Remedy.PIN], figures, h2d_s, change=change, explains=["hot_spot.h2d"])


def cache_emptied(case: Case) -> Finding | None:
    facts, steps = _facts(case), case.summary["steps"]
    share = _share(case, facts.empty_cache_s)
    if facts.empty_cache_calls < max(10, steps / 2) or facts.empty_cache_s < LOST_LEAST_S or share < 0.05:
        return None
    # The call's time holds work that was queued anyway, and lacks the allocations that follow.
    return Finding(
        _KIND,
        [Evidence.EMPTY_CACHE],
        [Remedy.KEEP_CACHE],
        {"calls": facts.empty_cache_calls, "steps": steps, "empty_cache_s": facts.empty_cache_s},
        change=Change("empty_cache", False, True),
        as_bad_as=max(_MILD, speedup(1.0, share / 2)),
        explains=("launch_bound", "other", "hot_spot") if share >= 0.25 else (),
    )


RULES: tuple[Rule, ...] = (
    anomaly_detection,
    too_many_threads,
    launch_blocking,
    distributed_debug,
    needless_search,
    emulated_precision,
    full_precision,
    plain_optimizer,
    not_pinned,
    cache_emptied,
)
