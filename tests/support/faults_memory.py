"""Segments written by hand that make the rules on memory say each of their sentences."""

from cofcallbacks.schema import GIB, MIB
from support.written import START_S, failure

LOGITS = {"settings": {"compute_metrics": True, "preprocess_logits_for_metrics": False}}


def memory(ma=10, mr=10, growth=0, source="cuda", peak=10, gpus=(), retries=0, steps=20, holders=None, **more):
    """All in GiB. `ma` may be a function of the step. `more` has the parts of the split, or `training_peak`."""
    level = ma if callable(ma) else lambda step: ma + growth * step
    levels = {"mm_bytes": level(0) * GIB, "mr_bytes": mr * GIB, "rss_bytes": GIB, "resting": True}
    samples = [{"step": at, "start_s": at, "ma_bytes": int(level(at) * GIB), **levels} for at in range(1, steps + 1)]
    facts = {"source": source, "limit_bytes": 80 * GIB, "peak_bytes": peak * GIB, "allocator_retries": retries}
    facts |= {f"{part}_bytes": gib * GIB for part, gib in more.items()}
    facts |= {"peak_phase": "validation", "peak_step": steps} if "training_peak" in more else {}
    facts["devices"] = [{"index": i, "peak_bytes": gib * GIB, "limit_bytes": 80 * GIB} for i, gib in enumerate(gpus)]
    return {"steps": steps, "facts": {"memory": facts, "holders": holders or {}}, "tables": {"memory": samples}}


def on_host(name, ranks=4, growth=0.5):
    """Each rank has 20 of the host's 100 GiB at its last step."""
    segment = memory(lambda step: 20 + growth * (step - 20), source="mallinfo2")
    segment["facts"]["memory"]["limit_bytes"] = 100 * GIB
    return segment | {"ranks": ranks, "facts": segment["facts"] | {"host": {"name": name}}}


def holder(owner="Net.kept", during="between_steps", **more):
    sizes = dict.fromkeys(("host_bytes", "device_bytes", "process_host_bytes", "process_device_bytes"), GIB)
    return {during: [{"owner": owner, "step": 20, "times": 2, "phase": "forward", **sizes, **more}]}


def epochs_of(steps):
    return {"row": lambda step: {"epoch_start": step % steps == 1}}


def workers(mib, steps=100, dataset_mib=None, count=lambda step: 2):
    """`mib(step)` is their private memory."""
    dataset = (
        {"dataset": {"owner": "Notes.texts", "items": 80_000, "size_bytes": dataset_mib * MIB}} if dataset_mib else {}
    )
    segment = memory(source="mallinfo2", steps=steps, holders=dataset)
    segment["tables"]["host"] = [
        {"step": at, "start_s": START_S + at, "duration_s": 1, "workers": count(at), "workers_bytes": mib(at) * MIB}
        for at in range(1, steps + 1, 5)
    ]
    return segment


def oom(phase, error="CUDA out of memory", **segment):
    return {"status": "oom", "failure": failure(error, phase=phase), **segment}


def in_epochs(step):
    return 10 + (step - 1) % 20


GATHERED = holder("EvalLoopContainer.tensors", "in_evaluation")
FAULTS = [
    ("memory_leak", memory(growth=1, holders=holder("main.batches", parts=["cycle"]))),
    ("memory_leak", memory(growth=1)),
    ("memory_leak", on_host("a")),
    ("memory_leak", memory(growth=1, source="mallinfo2")),
    ("memory_leak", memory(lambda step: 10 + max(0, step - 70), steps=100)),
    ("memory_leak", memory(growth=1, holders=holder())),
    ("memory_leak", memory(growth=1, holders=holder(parts=["scores"], keeps_graphs=True))),
    ("memory_leak", memory(growth=1, holders=holder(parts=["preds"], is_metric=True))),
    ("memory_leak", memory(growth=1, holders=holder(keeps_graphs=True, host_bytes=0, device_bytes=0))),
    ("memory_leak", workers(lambda step: 3 * step, dataset_mib=200)),
    ("memory_pressure", workers(lambda step: 20 + 5 * ((step - 1) % 50)) | epochs_of(50)),
    ("memory_pressure", memory(in_epochs, steps=60, holders=holder()) | epochs_of(20)),
    ("memory_pressure", memory(in_epochs, steps=60, holders=holder())),
    ("memory_pressure", memory(peak=20, training_peak=10, holders=GATHERED) | LOGITS),
    ("memory_pressure", memory(peak=20, training_peak=10, holders=holder(during="in_evaluation"))),
    ("memory_pressure", memory(peak=79)),
    ("memory_pressure", memory(gpus=(79, 2))),
    ("memory_pressure", memory(retries=5)),
    ("memory_pressure", memory(mr=30)),
    ("memory_pressure", oom("forward", **memory(growth=1))),
    ("oom", oom("validation")),
    ("oom", oom("validation", **LOGITS)),
    ("oom", oom("generation")),
    ("oom", oom("forward")),
    ("oom", oom("forward", **memory(mr=30))),
    ("oom", oom("forward", **memory(activations=9, gpus=(79, 2)))),
    ("oom", oom("rollout", **memory(parameters=9))),
    ("oom", oom("optimizer", **memory(optimizer=50))),
    ("oom", oom("forward", **memory(parameters=50))),
]
