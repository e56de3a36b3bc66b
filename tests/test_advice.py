"""Every rule and every remedy for running out of memory, in each framework's own terms."""

import re
import shutil

import pytest
from support import faults_memory, faults_time
from support.faults_memory import memory, oom
from support.faults_time import span
from support.written import as_rank, write_segment

from cofcallbacks import load_run
from cofcallbacks.analysis.advice.on_time import Evidence, Remedy
from cofcallbacks.analysis.advice.voice import Voice

LIGHTNINGS = "accumulate_grad_batches|ModelCheckpoint|limit_val_batches|_check_|check_val|AsyncCheckpointIO"
TRANSFORMERS = "per_device_|dataloader_|eval_|save_s|save_only|torch_compile|optim=|DataCollator|fsdp argument"
TRAINERS = f"{LIGHTNINGS}|{TRANSFORMERS}|[Tt]rainer|callback|and hooks|coftimer"
FOREIGN = {
    "torch": f"{TRAINERS}|[Ff]abric|Accelerator|strategy=|gradient_accumulation_steps",
    "fabric": f"{TRAINERS}|Accelerator|fully_shard|gradient_accumulation_steps",
    "accelerate": f"{TRAINERS}|[Ff]abric|fully_shard|strategy=",
    "lightning": f"{TRANSFORMERS}|[Ff]abric|Accelerator|fully_shard",
    "transformers": f"{LIGHTNINGS}|[Ff]abric|Accelerator|fully_shard|strategy=",
}
OWN = {
    "torch": ["`num_workers` is 0", "async_save", "fully_shard", "no_sync()", "add CofStacks()"],
    "fabric": ["`persistent_workers`", "fabric.no_backward_sync", 'Fabric(strategy="fsdp")'],
    "accelerate": ["Lower `batch_size` (now 8) and raise `Accelerator(gradient_accumulation_steps=...)` (now 2) to"],
    "lightning": ["`accumulate_grad_batches` (now 2)", "`check_val_every_n_epoch`", "ModelCheckpoint"],
    "transformers": ["`gradient_accumulation_steps` (now 2)", "`save_steps`", "`eval_strategy` (now epoch)"],
}


def said(framework, kind, segment, other_rank=None, **settings):
    settings |= {"batch_size": 8, "accumulate_grad_batches": 2, "gradient_accumulation_steps": 2}
    segment = segment | {
        "manifest": segment.get("manifest", {}) | {"framework": framework},
        "settings": segment.get("settings", {}) | settings,
    }
    folder = write_segment(**{"ranks": 2 if other_rank else 1} | segment)
    if other_rank:
        as_rank(folder, 1, **other_rank)
    summary = load_run("cof").summary
    shutil.rmtree("cof")
    if kind == "oom":
        return summary["failure"]["advice"]
    (finding,) = (each for each in summary["findings"] if each["kind"] == kind)
    reasons = (summary["unmeasured"].get(key, "") for key in ("time_s.h2d", "tokens"))
    return "\n".join([finding["evidence"], finding["advice"], *reasons])


def its_alone(fault):
    """Only transformers records these settings."""
    return fault[1].get("settings", {}).keys() & {"compute_metrics", "attn_implementation"}


@pytest.mark.parametrize(
    "framework", [pytest.param(name, marks=[pytest.mark.slow] * (name != "transformers")) for name in FOREIGN]
)
def test_advice_speaks_the_frameworks_own_terms(framework, monkeypatch):
    chosen, say = set(), Voice.say

    def listening(self, sentences, figures=None):
        chosen.update(sentences)
        return say(self, sentences, figures)

    monkeypatch.setattr(Voice, "say", listening)
    faults = [
        each
        for each in (*faults_time.FAULTS, *faults_memory.FAULTS)
        if framework == "transformers" or not its_alone(each)
    ]
    text = "\n".join(said(framework, *fault) for fault in faults)
    text = text.replace("the trainer spent", "").replace("the trainer do", "")  # Said only where a stack shows one.
    assert re.findall(f"{FOREIGN[framework]}|[{{}}]|nan", text) == []
    assert [term for term in OWN[framework] if term not in text] == []
    # These are of one trainer alone, and tests/test_causes.py has one for each.
    elsewhere = {
        Evidence.SKIPPED_BATCHES,
        Remedy.SKIP_NO_DATA,
        Remedy.GIVE_LENGTHS,
        Evidence.SANITY_CHECK,
        Remedy.NO_SANITY_CHECK,
    }
    assert framework != "transformers" or {*Evidence, *Remedy} - elsewhere - chosen == set()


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
