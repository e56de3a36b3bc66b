"""Every rule and every remedy for running out of memory, in each framework's own terms."""

import re

import pytest
from support.written import as_rank, energy, failure, write_segment

from cofcallbacks import load_run
from cofcallbacks.analysis.advice.on_time import Evidence, Remedy
from cofcallbacks.analysis.advice.voice import Voice
from cofcallbacks.schema import GIB

LIGHTNINGS = "accumulate_grad_batches|ModelCheckpoint|limit_val_batches|_check_|check_val|AsyncCheckpointIO"
TRANSFORMERS = "per_device_|dataloader_|eval_|save_s|save_only|torch_compile|optim=|DataCollator|fsdp argument"
TRAINERS = f"{LIGHTNINGS}|{TRANSFORMERS}|[Tt]rainer|callback|hooks|coftimer"
FOREIGN = {
    "torch": f"{TRAINERS}|[Ff]abric|Accelerator|strategy=|gradient_accumulation_steps",
    "fabric": f"{TRAINERS}|Accelerator|fully_shard|gradient_accumulation_steps",
    "accelerate": f"{TRAINERS}|[Ff]abric|fully_shard|strategy=",
    "lightning": f"{TRANSFORMERS}|[Ff]abric|Accelerator|fully_shard",
    "transformers": f"{LIGHTNINGS}|[Ff]abric|Accelerator|fully_shard|strategy=",
}
OWN = {
    "torch": ["`num_workers` is 0", "async_save", "fully_shard", "no_sync()", 'cofphase("name")'],
    "fabric": ["`persistent_workers`", "fabric.no_backward_sync", 'Fabric(strategy="fsdp")'],
    "accelerate": ["Lower `batch_size` (now 8) and raise `Accelerator(gradient_accumulation_steps=...)` (now 2) to"],
    "lightning": ["`accumulate_grad_batches` (now 2)", "`check_val_every_n_epoch`", "ModelCheckpoint"],
    "transformers": ["`gradient_accumulation_steps` (now 2)", "`save_steps`", "`eval_strategy` (now epoch)"],
}


def each_step(**columns):
    return {"row": lambda step: columns}


def at_step_9(**columns):
    return {"row": lambda step: columns if step == 9 else {}}


def span(name, **more):
    return {"spans": [{"name": name, "duration_s": 5}], **more}


def workers(count):
    return {"settings": {"num_workers": count, "dataloader_num_workers": count, "iterable_dataset": True}}


def memory(ma=10, mr=10, growth=0, source="cuda", peak=10, gpus=(), retries=0, **split):
    """All in GiB."""
    levels = {"mm_bytes": ma * GIB, "mr_bytes": mr * GIB, "rss_bytes": GIB, "resting": True}
    samples = [{"step": at, "start_s": at, "ma_bytes": (ma + growth * at) * GIB, **levels} for at in range(1, 21)]
    facts = {"source": source, "limit_bytes": 80 * GIB, "peak_bytes": peak * GIB, "allocator_retries": retries}
    facts |= {f"{part}_bytes": gib * GIB for part, gib in split.items()}
    facts["devices"] = [{"index": i, "peak_bytes": gib * GIB, "limit_bytes": 80 * GIB} for i, gib in enumerate(gpus)]
    return {"facts": {"memory": facts}, "tables": {"memory": samples}}


def held(throttle):
    state = {"sm_clock_mhz": 900, "sm_clock_max_mhz": 1800, "power_limit_w": 300, "default_power_limit_w": 700}
    return {"steps": 50, "tables": energy(5, throttle=throttle, **state)}


def collectives(duration_s):
    row = {"step": 9, "start_s": 0, "op": "all_reduce", "duration_s": duration_s}
    return {"tables": {"collectives": [row]}}


def oom(phase, **segment):
    return {"status": "oom", "failure": failure("out of memory", phase=phase), **segment}


GPU = {"span_s": 1.0, "idle_s": 0.0, "compute_s": 0.5, "comm_s": 0.5, "overlap": 0.0}
# The kind that must be found, and the segment. A second segment is that of a rank 1.
FAULTS = [
    ("input", each_step(data_s=0.1)),
    ("input", each_step(data_s=0.1) | workers(0)),
    ("input", each_step(data_s=0.1) | workers(2)),
    ("input", each_step(data_s=0.1, epoch_start=True) | workers(2)),
    ("validation", span("validation")),
    ("validation", span("validation", settings={"val_check_interval": 1.0, "eval_strategy": "epoch"})),
    ("validation", each_step(validation_s=0.1) | {"phases": ["validation"]}),
    ("validation", {"spans": [{"name": "validation", "step": 8, "duration_s": 5}]}, at_step_9(backward_s=5)),
    ("checkpoint", span("checkpoint")),
    ("checkpoint", span("checkpoint", settings={"save_strategy": "steps"})),
    ("other", span("other")),
    ("other", each_step(other_s=0.2) | {"unseen": {"data": "no loader"}}),
    ("stall", at_step_9(other_s=1, gc_s=1)),
    ("stall", at_step_9(forward_s=1, compiled=True)),
    ("stall", at_step_9(data_s=1, epoch_start=True)),
    ("stall", at_step_9(forward_s=1)),
    ("slowdown", {"steps": 60, "row": lambda step: {"forward_s": step / 300}}),
    ("padding", each_step(tokens=25, padded_tokens=100)),
    ("memory_leak", memory(growth=1)),
    ("memory_leak", memory(growth=1, source="mallinfo2")),
    ("memory_pressure", memory(peak=79)),
    ("memory_pressure", memory(gpus=(79, 2))),
    ("memory_pressure", memory(retries=5)),
    ("memory_pressure", memory(mr=30)),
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
    ("oom", oom("validation")),
    ("oom", oom("generation")),
    ("oom", oom("forward")),
    ("oom", oom("forward", **memory(mr=30))),
    ("oom", oom("forward", **memory(activations=9, gpus=(79, 2)))),
    ("oom", oom("rollout", **memory(parameters=9))),
    ("oom", oom("optimizer", **memory(optimizer=50))),
    ("oom", oom("forward", **memory(parameters=50))),
]


def said(framework, kind, segment, other_rank=None, **settings):
    settings |= {"batch_size": 8, "accumulate_grad_batches": 2, "gradient_accumulation_steps": 2}
    segment = segment | {
        "manifest": segment.get("manifest", {}) | {"framework": framework},
        "settings": segment.get("settings", {}) | settings,
    }
    folder = write_segment(ranks=2 if other_rank else 1, **segment)
    if other_rank:
        as_rank(folder, 1, **other_rank)
    summary = load_run("cof").summary
    if kind == "oom":
        return summary["failure"]["advice"]
    (finding,) = (each for each in summary["findings"] if each["kind"] == kind)
    reasons = (summary["unmeasured"].get(key, "") for key in ("time_s.h2d", "tokens"))
    return "\n".join([finding["evidence"], finding["advice"], *reasons])


@pytest.mark.parametrize("framework", FOREIGN)
def test_advice_speaks_the_frameworks_own_terms(framework, monkeypatch):
    chosen, say = set(), Voice.say

    def listening(self, sentences, figures=None):
        chosen.update(sentences)
        return say(self, sentences, figures)

    monkeypatch.setattr(Voice, "say", listening)
    text = "\n".join(said(framework, *fault) for fault in FAULTS)
    assert re.findall(f"{FOREIGN[framework]}|[{{}}]|nan", text) == []
    assert [term for term in OWN[framework] if term not in text] == []
    # Only the trainers have settings that say when to validate and save.
    by_schedule = set() if framework == "transformers" else {Remedy.SAVE_FEWER_STEPS, Remedy.VALIDATE_FEWER_EPOCHS}
    assert {*Evidence, *Remedy} - by_schedule - chosen == set()


@pytest.mark.parametrize("framework", FOREIGN)
def test_under_deepspeed_the_remedy_is_its_own(framework):
    weights, state = oom("forward", **memory(parameters=50)), oom("optimizer", **memory(optimizer=50))
    assert said(framework, "oom", weights, zero_stage=2).endswith("shard them with a higher ZeRO stage (now 2).")
    assert said(framework, "oom", weights, zero_stage=3).endswith("set `offload_param` in DeepSpeed's config.")
    assert said(framework, "oom", state, zero_stage=3).endswith("set `offload_optimizer` in DeepSpeed's config.")
    assert "async_save" not in said(framework, "checkpoint", span("checkpoint"), zero_stage=0)


def test_a_deepspeed_engine_accumulates_by_its_config():
    advice = said("torch", "oom", oom("forward"), zero_stage=2)
    assert "raise `gradient_accumulation_steps` in DeepSpeed's config to match" in advice
