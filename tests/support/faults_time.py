"""Segments written by hand that make the rules on time say each of their sentences."""

from support.written import START_S, energy


def each_step(**columns):
    return {"row": lambda step: columns}


def at_step(number, **columns):
    return {"row": lambda step: columns if step == number else {}}


def span(name, **columns):
    return {"spans": [{"name": name, "duration_s": 5, **columns}]}


def workers(count, cpus=16):
    settings = {"num_workers": count, "dataloader_num_workers": count, "iterable_dataset": True}
    return {"settings": settings, "facts": {"host": {"usable_cpus": cpus}}}


def stack(phase, seconds=5, **columns):
    place = {"file": "/home/job.py", "line": 7, "function": "work", "call": "time.sleep", "work": "library"}
    row = {"step": 2, "last_step": 20, "phase": phase, "process": "main", "frame": 0, "samples": 100}
    return {"tables": {"stacks": [row | {"seconds": seconds} | place | columns]}}


def in_the_trainer(*functions):
    """A start-up that is spent in the last of these."""
    frames = [
        {"frame": at, "function": name, "file": "/transformers/trainer.py", "line": 1}
        for at, name in enumerate(functions)
    ]
    frames = [frame | ({"caller": frame["frame"] - 1} if frame["frame"] else {}) for frame in frames]
    tables = stack("startup", work="trainer", frame=len(frames) - 1)["tables"] | {"frames": frames}
    return span("startup", step=0) | {"tables": tables}


def hook(kind="callback", phase="other", seconds=2, calls=20):
    row = {"step": 20, "name": "Tidy", "hook": "on_end", "kind": kind, "phase": phase, "calls": calls}
    return {"tables": {"hook_calls": [row | {"seconds": seconds, "phase_s": seconds}]}}


def recompile(reason):
    row = {"step": 9, "file": "/home/job.py", "line": 3, "function": "forward", "reason": reason}
    return at_step(9, forward_s=1, compiled=True) | {"tables": {"recompiles": [row]}}


def growing(column="forward_s", **more):
    return {"steps": 60, "row": lambda step: {column: step / 300} | dict.fromkeys(more, step / 300)}


def held(throttle):
    state = {"sm_clock_mhz": 900, "sm_clock_max_mhz": 1800, "power_limit_w": 300, "default_power_limit_w": 700}
    return {"steps": 50, "tables": energy(5, throttle=throttle, **state)}


def collectives(duration_s):
    row = {"step": 9, "start_s": 0, "op": "all_reduce", "duration_s": duration_s}
    return {"tables": {"collectives": [row]}}


GPU = {"span_s": 1.0, "idle_s": 0.0, "compute_s": 0.5, "comm_s": 0.5, "overlap": 0.0}
PILED = {"first_hooks": 4, "last_hooks": 60, "piled": {"function": "note", "file": "/home/job.py", "line": 3}}
LOGITS = {"compute_metrics": True, "preprocess_logits_for_metrics": False}
WAITING = {"step": 9, "start_s": START_S, "duration_s": 8, "own_cpus": 0.3, "cpu_wait_share": 0.0}
PEAKS = {"peak_bytes": 2000, "training_peak_bytes": 1000, "peak_phase": "validation"}
PACKABLE = {"model": "LlamaForCausalLM", "attn_implementation": "flash_attention_2"}
# The kind that must be found, and the segment. A second segment is that of a rank 1.
FAULTS = [
    ("input", each_step(data_s=0.1)),
    ("input", each_step(data_s=0.1) | workers(0) | stack("data", call=None)),
    ("input", each_step(data_s=0.1) | workers(2)),
    ("input", each_step(data_s=0.1) | workers(1, cpus=2)),
    ("input", each_step(data_s=0.1) | workers(2) | stack("data", process="worker", work="wait")),
    ("input", each_step(data_s=0.0009, forward_s=0.0002, backward_s=0.0002) | workers(0) | {"steps": 400}),
    ("input", each_step(data_s=0.1, epoch_start=True) | workers(2)),
    ("validation", span("validation")),
    ("validation", span("validation") | {"settings": {"val_check_interval": 1.0, "eval_strategy": "epoch"}}),
    ("validation", span("validation", outputs_s=4) | {"settings": LOGITS, "facts": {"memory": PEAKS}}),
    ("validation", span("validation", loader_s=4)),
    ("validation", span("validation", metrics_s=4)),
    ("validation", each_step(validation_s=0.1) | {"phases": ["validation"]}),
    ("validation", span("validation", step=8), at_step(9, backward_s=5)),
    ("checkpoint", span("checkpoint")),
    ("checkpoint", span("checkpoint") | {"settings": {"save_strategy": "steps"}}),
    ("generation", each_step(generation_s=1, generated_tokens=100) | {"phases": ["generation"]}),
    ("other", span("other")),
    ("other", span("other") | stack("other", work="trainer")),
    ("other", each_step(other_s=0.2) | {"unseen": {"data": "no loader"}}),
    ("other", each_step(other_s=0.1) | hook()),
    ("other", each_step(other_s=0.1, gc_s=0.1) | hook()),
    ("other", each_step(other_s=0.1) | hook("logger", calls=1)),
    ("setting", each_step(other_s=0.1) | hook("logger") | {"settings": {"log_every_n_steps": 1}}),
    ("setting", each_step(other_s=0.1) | hook("progress_bar")),
    ("setting", each_step(gc_s=0.03)),
    ("setting", {"steps": 100, "row": lambda step: {"gc_s": 0.04} if step % 2 else {}}),
    ("hot_spot", stack("forward")),
    ("hot_spot", stack("forward", work="loop", python_s=3)),
    ("stall", at_step(9, other_s=1, gc_s=1) | {"settings": {"gc_freeze": True}}),
    ("input", each_step(data_s=0.3) | workers(1, cpus=2) | {"tables": {"host": [WAITING]}}),
    ("startup", at_step(1, data_s=6)),
    ("startup", at_step(1, forward_s=6, compiled=True)),
    ("startup", span("startup", step=0)),
    ("startup", span("startup", step=0) | stack("startup")),
    ("startup", span("startup", step=0) | hook(phase="startup", seconds=5)),
    ("startup", in_the_trainer("train", "_load_from_checkpoint")),
    ("hot_spot", stack("forward", call="torchmetrics.classification.update") | {"settings": {"deterministic": True}}),
    ("stall", at_step(9, other_s=1, gc_s=1)),
    ("stall", at_step(9, forward_s=1, compiled=True)),
    ("stall", recompile("tensor 'x' size mismatch at index 0")),
    ("stall", recompile("self.step == 8")),
    ("stall", at_step(9, data_s=1, epoch_start=True)),
    ("stall", at_step(9, forward_s=1)),
    ("stall", at_step(9, other_s=1) | hook(seconds=1)),
    ("slowdown", growing()),
    ("slowdown", growing(gc_s=True)),
    ("slowdown", growing() | {"facts": {"ageing": PILED}}),
    ("slowdown", growing() | {"facts": {"ageing": {"denormal_share": 0.5}}}),
    ("slowdown", {"steps": 60, "row": lambda step: {"forward_s": 0.04 if step < 30 else 0.14}}),
    ("diverged", each_step(non_finite=True)),
    ("padding", each_step(tokens=25, padded_tokens=100) | {"settings": PACKABLE}),
    ("straggler", {}, each_step(data_s=0.05)),
    ("straggler", {}, each_step(other_s=0.05)),
    ("straggler", {}, each_step(forward_s=0.09)),
    ("straggler", {}, each_step(rollout_s=0.05) | {"phases": ["rollout"]}),
    ("straggler", collectives(0.05), collectives(0.001)),
    ("communication", {"facts": {"profile": {"gpu": GPU}}}),
    ("launch_bound", each_step(lag_forward_s=0, lag_backward_s=0) | {"manifest": {"clock": "cuda"}}),
    ("throttled", held("thermal")),
    ("throttled", held("power_brake")),
    ("throttled", held("power_cap")),
]
