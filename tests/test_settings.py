"""Settings are recorded as they really are, and are findings only where they cost."""

import copy
import re
import sys
import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.fx.traceback
from pytest import approx
from support import faults_machine as written
from support import planted
from support.commands import cof, run, torchrun
from support.faults_machine import FAULTS, ON_GPU, costly, findings, machine
from support.records import Loop
from support.simulated import Gpu
from torch import nn
from torch.nn.modules import module as modules

from cofcallbacks import CofTimer, cofrecord, load_run
from cofcallbacks.analysis.advice import on_machine, on_settings
from cofcallbacks.analysis.advice.voice import Voice
from cofcallbacks.probes import torch_private
from cofcallbacks.schema.host import SettingFacts

pytestmark = pytest.mark.filterwarnings("ignore:Anomaly Detection has been enabled")


def train(around=lambda step: nullcontext(), steps=4, model=None, **optimizer):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)) if model is None else model
    optimizer = torch.optim.AdamW(model.parameters(), **optimizer)
    with cofrecord(callbacks=[CofTimer()], folder="cof") as recording:
        for step in range(1, steps + 1):
            with around(step):
                loss = model(torch.ones(2, 4)).float().sum()
            loss.backward()
            optimizer.step()
    return recording.run


def costs(record):
    return record.rows.facts(SettingFacts)[0]


def test_the_defaults_of_a_plain_loop():
    format_stack, record = torch.fx.traceback.format_stack, train()
    expected = {"threads": torch.get_num_threads(), "detect_anomaly": False, "precision": "32-true"}
    expected |= {"compute_dtype": "float32", "fused_optimizer": False, "foreach_optimizer": False}
    assert expected.items() <= record.summary["settings"].items()
    assert costs(record) == SettingFacts(threads=torch.get_num_threads())
    assert (torch.fx.traceback.format_stack, dict(modules._global_forward_pre_hooks)) == (format_stack, {})


@pytest.mark.parametrize("option", ["fused", "foreach"])
def test_the_optimizers_kind(option):
    settings = train(**{option: True}).summary["settings"]
    assert (settings["fused_optimizer"], settings["foreach_optimizer"]) == (option == "fused", option == "foreach")


def test_anomaly_detection_around_one_late_pass_is_seen_with_its_nodes():
    once = train(lambda step: torch.autograd.detect_anomaly() if step == 6 else nullcontext(), steps=7)
    twice = train(lambda step: torch.autograd.detect_anomaly() if step >= 6 else nullcontext(), steps=7)
    assert once.summary["settings"]["detect_anomaly"] is True
    assert costs(twice).anomaly_stacks == 2 * costs(once).anomaly_stacks >= 10


def test_the_stack_of_a_nan_still_ends_in_the_users_line():
    with cofrecord(callbacks=[CofTimer()], folder="cof"), torch.autograd.detect_anomaly():
        root = nn.Linear(1, 1)(torch.ones(1)).abs().neg().sqrt()
    assert "neg().sqrt()" in root.grad_fn.metadata["traceback_"][-1]


def test_autocast_that_begins_late_is_seen_and_timed():
    record = train(lambda step: torch.autocast("cpu", torch.bfloat16, enabled=step > 4), steps=12)
    assert [record.summary["settings"][name] for name in ("precision", "compute_dtype")] == ["bf16-mixed", "bfloat16"]
    assert costs(record).precision_slowdown > 0


def test_a_trainers_settings_are_those_inside_its_model(framework, monkeypatch):
    forward = planted.Net.forward

    def switched(self, input_ids, attention_mask=None, labels=None):
        with torch.autocast("cpu", torch.bfloat16), torch.autograd.detect_anomaly():
            return forward(self, input_ids)

    monkeypatch.setattr(planted.Net, "forward", switched)
    planted.train(framework, [CofTimer()], steps=3)
    settings = load_run("_cof" if framework == "transformers" else "cof").summary["settings"]
    assert (settings["detect_anomaly"], settings["compute_dtype"]) == (True, "bfloat16")
    assert settings["precision"] == ("32-true" if framework == "lightning" else "bf16-mixed")


def test_the_look_changes_no_weight_and_enters_no_copy():
    def spectral():
        torch.manual_seed(0)
        return nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), nn.Linear(4, 4))

    watched, alone, copies = spectral(), spectral(), []
    train(lambda step: nullcontext(copies.append(copy.deepcopy(watched[1]))), model=watched)
    optimizer = torch.optim.AdamW(alone.parameters())
    for _ in range(4):
        alone(torch.ones(2, 4)).float().sum().backward()
        optimizer.step()
    assert all(map(torch.equal, watched.state_dict().values(), alone.state_dict().values()))
    assert not any(each._forward_pre_hooks for each in copies)


def test_a_compiled_model_is_not_looked_into():
    torch.compiler.reset()
    torch.optim.AdamW(nn.Linear(1, 1).parameters()).zero_grad()
    assert not torch_private.uses_dynamo()
    graphs = []
    model = torch.compile(nn.Linear(4, 4), backend=lambda graph, inputs: (graphs.append(1), graph)[1], fullgraph=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*global hooks")
        summary = train(model=model).summary
    assert (len(graphs), "compute_dtype" in summary["settings"]) == (1, False)
    assert "torch.compile" in summary["unmeasured"]["settings.compute_dtype"]


def test_the_gpus_switches_and_empty_cache(monkeypatch):
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
    gpu = Gpu()
    gpu.properties.major, gpu.empty_cache = 7, lambda: gpu.clock.sleep(0.05)
    emptier = gpu.empty_cache
    loop = Loop(CofTimer(), device=gpu.device())
    record = loop.steps(20, forward=0.05, backward=0.05, other=lambda: gpu.empty_cache()).finish()
    assert (costs(record).empty_cache_calls, costs(record).empty_cache_s) == (20, approx(1))
    assert (costs(record).has_tf32_and_bf16, record.summary["settings"]["tf32"]) == (False, False)
    changed = [finding["change"]["setting"] for finding in record.summary["findings"]]
    assert (changed, gpu.empty_cache) == (["CUDA_LAUNCH_BLOCKING", "empty_cache"], emptier)


def test_empty_cache_still_goes_through_the_name_that_we_time():
    assert "_cuda_emptyCache" in torch.cuda.memory.empty_cache.__code__.co_names


def test_two_runs_alike_differ_in_no_setting():
    for _ in range(2):
        train(lambda step: torch.autocast("cpu", torch.bfloat16))
    assert load_run("cof", 1).summary["settings"] == load_run("cof", 2).summary["settings"]


UNUSED = """
import os, torch, torch.distributed as dist
from cofcallbacks import cofrecord

dist.init_process_group("gloo")
for name in ("all", "some"):
    model = torch.nn.Linear(4, 4)
    if name == "some":
        model.unused = torch.nn.Parameter(torch.ones(3))
    model = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with cofrecord(folder=name):
        for _ in range(5):
            model(torch.ones(4)).sum().backward()
            optimizer.step()
dist.barrier()
os._exit(0)
"""


@pytest.mark.slow
def test_ddp_tells_its_unused_parameters(tmp_path):
    (tmp_path / "ddp.py").write_text(UNUSED)
    run(*torchrun(2), "ddp.py")
    for name, unused_bytes in (("all", 0), ("some", 12)):
        record = load_run(name)
        settings = record.summary["settings"]
        assert (settings["find_unused_parameters"], settings["TORCH_DISTRIBUTED_DEBUG"]) == (True, "OFF")
        assert (costs(record).unused_parameters_bytes, costs(record).unused_search_s > 0) == (unused_bytes, True)


SCRIPT = """
import os, sys, time, torch

model = torch.nn.Sequential(*[layer for _ in range(8) for layer in (torch.nn.Linear(256, 256), torch.nn.GELU())])
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)

def deep(depth, rows):
    return deep(depth - 1, rows) if depth else model(torch.ones(rows, 256)).sum()

if sys.argv[1] == "threads":
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(32)
else:
    torch.autograd.set_detect_anomaly(True)
until_s = time.monotonic() + 3
while time.monotonic() < until_s:
    deep(100, 256 if sys.argv[1] == "threads" else 1).backward()
    optimizer.step()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "change"),
    [
        ("threads", {"setting": "torch.set_num_threads", "now": 32, "proposed": 1}),
        ("anomaly", {"setting": "torch.autograd.set_detect_anomaly", "now": True, "proposed": False}),
    ],
)
def test_an_unedited_script_gets_its_setting_named(tmp_path, fault, change):
    (tmp_path / "train.py").write_text(SCRIPT)
    cof("run", "-o", "cof", "--", sys.executable, "train.py", fault)
    assert change in [finding["change"] for finding in load_run("cof").summary["findings"]]


@pytest.mark.parametrize(
    "framework", ["lightning", *(pytest.param(name, marks=pytest.mark.slow) for name in ("torch", "transformers"))]
)
def test_each_fault_is_one_finding_and_every_sentence_is_said(framework, monkeypatch):
    chosen, say = set(), Voice.say
    monkeypatch.setattr(
        Voice, "say", lambda self, said, figures=None: (chosen.update(said), say(self, said, figures))[1]
    )
    for kind, *segments in FAULTS:
        (finding,) = findings(*segments, framework=framework)
        assert (finding["kind"], finding["change"] is None) == (kind, kind == "contention")
        assert not re.search(r"[{}]|\bnan\b|None", finding["evidence"] + finding["advice"])
    remedy = on_settings.Remedy
    unsaid = {remedy.ANOMALY_OFF if framework == "lightning" else remedy.TRAINERS_ANOMALY_OFF}
    unsaid.add(remedy.FUSE if framework == "transformers" else remedy.FUSE_BY_NAME)
    assert {*on_settings.Evidence, *remedy, *on_machine.Evidence, *on_machine.Remedy} - chosen == unsaid


def test_threads_are_counted_over_ranks_and_explain_the_wait():
    (finding,) = findings(machine(costs={"threads": 64}, **written.TAKEN))
    assert finding["evidence"].startswith("torch computes with 64 threads on 2 cores.")
    assert finding["change"] == {"setting": "torch.set_num_threads", "now": 64, "proposed": 1}
    (finding,) = findings(machine(costs={"threads": 64}, **written.CROWDED))
    assert finding["change"]["proposed"] == 2  # With no strangers there, both cores are free.
    (finding,) = findings(*[machine(costs={"threads": 2}, cpu_wait_share=0.5, other_cpus=1.0)] * 2)
    assert finding["evidence"].startswith("2 ranks compute with 4 threads on 2 cores.")
    assert finding["change"]["proposed"] == 1


def test_anomaly_detection_is_bounded_only_beside_a_short_backward():
    (short,) = findings(costly({}, {"anomaly_stacks": 100, "anomaly_s": 8.0}, forward_s=0.1))
    (long,) = findings(costly({}, {"anomaly_stacks": 100, "anomaly_s": 1.0}))
    assert (short["speedup"], long["speedup"]) == (approx(16 / (16 - 8 - 6)), None)


@pytest.mark.parametrize(
    ("framework", "settings", "change"),
    [
        ("lightning", {"precision": "bf16-mixed"}, ("precision", "bf16-mixed", "32-true")),
        ("lightning", {"precision": "32-true"}, ("torch.autocast", "bfloat16", "float32")),
        ("accelerate", {"mixed_precision": "bf16"}, ("mixed_precision", "bf16", "no")),
        ("transformers", {"bf16": True}, ("bf16", True, False)),
        ("torch", {"autocast": False}, ("dtype", "bfloat16", "float32")),
    ],
)
def test_the_precision_is_changed_where_it_was_set(framework, settings, change):
    (finding,) = findings(costly(written.BF16 | settings, {"precision_slowdown": 10}), framework=framework)
    assert tuple(finding["change"].values()) == change


@pytest.mark.parametrize(
    "segment",
    [
        costly({"detect_anomaly": True}, {"anomaly_stacks": 100, "anomaly_s": 0.3}),
        machine(costs={"threads": 64}),
        machine(costs={"threads": 2}, **written.CROWDED),
        costly({"CUDA_LAUNCH_BLOCKING": True}, manifest=ON_GPU, **written.FULL_QUEUE),
        costly({"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}),
        costly({"find_unused_parameters": True}, {"unused_parameters_bytes": 12, "unused_search_s": 0.01}),
        costly({"find_unused_parameters": True}, {"unused_parameters_bytes": 0, "unused_search_s": 0.001}),
        costly(written.BF16, {"precision_slowdown": 0.5}),
        costly(written.FP32, {"has_tf32_and_bf16": True, "convolves": True}, ON_GPU, **written.FULL_QUEUE),
        costly(written.FP32 | {"tf32": True}, {"has_tf32_and_bf16": True}, ON_GPU, **written.FULL_QUEUE),
        costly(written.PLAIN, optimizer_s=0.06),
        costly(written.PLAIN | {"optimizer": "SGD"}, optimizer_s=0.15),
        costly({"pin_memory": False}, h2d_s=0.02, step_s=0.12),
        costly({}, {"empty_cache_calls": 5, "empty_cache_s": 2.0}, ON_GPU, **written.FULL_QUEUE),
    ],
)
def test_a_setting_that_does_not_cost_is_no_finding(segment):
    assert findings(segment) == []
