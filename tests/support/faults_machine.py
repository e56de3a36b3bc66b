"""Segments written by hand in which others use the machine, or a setting costs."""

from cofcallbacks import load_run
from support.written import START_S, as_rank, write_segment

ON_GPU = {"clock": "cuda", "device_kind": "cuda"}
_QUIET = {"workers": 0, "cpu_wait_share": 0.0, "own_cpus": 1.0, "other_cpus": 0.0, "throttled_share": 0.0}


def machine(seconds=10, during=None, host=None, costs=None, **columns):
    """100 steps on 2 CPUs, in windows of a second. Only those that begin `during` that range have the `columns`."""
    windows = [
        {"step": 1, "start_s": START_S + at, "duration_s": 1.0} | _QUIET | (columns if at in (during or [at]) else {})
        for at in range(seconds)
    ]
    facts = {"host": {"name": "node", "cpus": [0, 1], "usable_cpus": 2} | (host or {}), "setting_costs": costs or {}}
    return {"steps": 100, "tables": {"host": windows}, "facts": facts}


def costly(settings, costs=None, manifest=None, **step):
    """100 steps with these columns."""
    segment = {"steps": 100, "settings": settings, "facts": {"setting_costs": costs or {}}, "row": lambda _: step}
    return segment | {"manifest": manifest or {}}


TAKEN = {"cpu_wait_share": 0.5, "own_cpus": 0.5, "other_cpus": 1.5}
CROWDED = {"cpu_wait_share": 0.5, "own_cpus": 2.0}
EMPTY_QUEUE = {"lag_forward_s": 0, "lag_backward_s": 0}
FULL_QUEUE = {"lag_forward_s": 0.03, "lag_backward_s": 0.05}
BF16 = {"compute_dtype": "bfloat16", "autocast": True}
FP32 = {"compute_dtype": "float32", "tf32": False}
PLAIN = {"fused_optimizer": False, "foreach_optimizer": False, "optimizer": "AdamW", "optim": "adamw_torch"}

STALLED = machine(14, range(4, 9), cpu_wait_share=0.8, own_cpus=0.2, other_cpus=1.8) | {
    "row": lambda step: {"forward_s": 1.04} if 41 <= step <= 44 else {}
}
SLOWED = machine(15, range(7, 15), **TAKEN) | {"row": lambda step: {"forward_s": 0.04 + step / 1000}}

# The kind that must be found, and the segment. A second segment is that of a rank 1.
FAULTS = [
    ("contention", machine(**TAKEN)),
    ("contention", machine(costs={"threads": 2}, **TAKEN)),
    ("contention", STALLED),
    ("contention", SLOWED),
    ("contention", machine(host={"quota_cpus": 0.5}, cpu_wait_share=0.5, throttled_share=0.6)),
    ("contention", machine(gpu_busy_processes=1, gpu_others_share=0.45)),
    ("setting", costly({}, {"anomaly_stacks": 20_000, "anomaly_s": 8.0}, forward_s=0.1)),
    ("setting", machine(costs={"threads": 64}, **CROWDED)),
    ("setting", machine(host={"quota_cpus": 1.0}, costs={"threads": 2}, workers=2, throttled_share=0.5, **CROWDED)),
    ("setting", *[machine(costs={"threads": 2}, cpu_wait_share=0.5, other_cpus=1.0)] * 2),
    ("setting", costly({"CUDA_LAUNCH_BLOCKING": True}, manifest=ON_GPU, **EMPTY_QUEUE)),
    ("setting", costly({"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}, backward_s=0.2)),
    ("setting", costly({"find_unused_parameters": True}, {"unused_parameters_bytes": 0, "unused_search_s": 0.01})),
    ("setting", costly(BF16, {"precision_slowdown": 10})),
    ("setting", costly(BF16, {"has_tf32_and_bf16": False}, ON_GPU, **FULL_QUEUE)),
    ("setting", costly(FP32, {"has_tf32_and_bf16": True}, ON_GPU, **FULL_QUEUE)),
    ("setting", costly(PLAIN, optimizer_s=0.15)),
    ("setting", costly({"pin_memory": False}, manifest=ON_GPU, h2d_s=0.02, step_s=0.12, **FULL_QUEUE)),
    ("setting", costly({}, {"empty_cache_calls": 100, "empty_cache_s": 2.0}, ON_GPU, other_s=0.02, **FULL_QUEUE)),
]


def findings(segment, other_rank=None, framework="lightning"):
    segment = segment | {"manifest": segment.get("manifest", {}) | {"framework": framework}}
    folder = write_segment(ranks=2 if other_rank else 1, **segment)
    if other_rank:
        as_rank(folder, 1, **other_rank)
    return load_run("cof").summary["findings"]
