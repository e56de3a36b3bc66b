"""Each cause that the time line and its probes can name, in a real training. The fixed form must not have it."""

import math
import re
import sys
from pathlib import Path

import pytest
import torch
from pytest import approx
from support import loops, planted
from support.commands import cof
from support.faults_time import in_the_trainer, stack
from support.planted import Plant, train
from support.records import Loop
from support.simulated import Clock, Gpu
from support.written import START_S, write_segment

from cofcallbacks import CofTimer, cofrecord, load_run
from cofcallbacks.probes.recompiles import without_texts
from cofcallbacks.recording.entry import Entry
from cofcallbacks.recording.loss import check_loss


def findings(record="."):
    return load_run(record).summary["findings"]


def test_a_finding_has_every_key():
    (finding,) = Loop(settings={"num_workers": 0}).steps(40, data=0.1, forward=0.1).finish().summary["findings"]
    keys = "kind rank speedup steady_speedup evidence advice where owner change figures"
    assert list(finding) == keys.split()
    assert (finding["where"], finding["owner"], finding["figures"]["wait_s"]) == (None, None, approx(0.1))


def test_start_up_dilutes_the_speedup_but_not_the_steady_one():
    loop = Loop()
    loop.clock.sleep(4)
    (finding,) = loop.steps(1, data=0.1, forward=0.5).steps(39, data=0.1, forward=0.1).finish().summary["findings"]
    assert (finding["speedup"], finding["steady_speedup"]) == (round(12.4 / 8.4, 2), 2)


def test_a_gain_under_five_percent_is_no_finding():
    loop = Loop().steps(500, forward=0.1).steps(1, forward=2).steps(500, forward=0.1)
    assert loop.finish().summary["findings"] == []


@pytest.mark.parametrize("slow_from", [15, 100, 185])
def test_a_jump_to_a_plateau_is_one_slowdown(slow_from):
    loop = Loop().steps(slow_from, forward=0.05).steps(200 - slow_from, forward=0.05, backward=0.25)
    summary = loop.finish().summary
    (finding,) = summary["findings"]
    assert (finding["kind"], finding["figures"]["phase"]) == ("slowdown", "backward")
    assert finding["figures"]["step"] == slow_from + 1
    assert summary["wall_s"] / 10 <= finding["speedup"] + 0.005 <= 1.15 * summary["wall_s"] / 10


def test_a_slow_stretch_that_passes_is_no_slowdown():
    loop = Loop().steps(80, forward=0.05).steps(60, forward=0.1).steps(60, forward=0.05)
    assert loop.finish().summary["findings"] == []


@pytest.mark.parametrize(("slow_s", "kinds"), [(0.1, []), (0.4, ["slowdown"])])
def test_steps_that_only_wait_longer_for_a_cpu_are_no_slowdown(slow_s, kinds):
    calm = {"step": 1, "start_s": START_S, "duration_s": 1.5, "cpu_wait_share": 0.0}
    busy = {"step": 60, "start_s": START_S + 1.5, "duration_s": 30 * slow_s, "cpu_wait_share": 0.5}
    times_s = {"forward_s": 0.05, "backward_s": 0.0}
    write_segment(
        steps=60,
        row=lambda step: times_s | ({"forward_s": slow_s} if step > 30 else {}),
        tables={"host": [calm, busy]},
        facts={"host": {"cpus": [0]}},
    )
    assert [finding["kind"] for finding in findings()] == kinds


@pytest.mark.parametrize(("python_s", "kinds"), [(0.3, ["hot_spot"]), (0.5, [])])
def test_a_loop_of_operators_counts_with_its_part_of_backward(python_s, kinds):
    stacks = stack("forward", 0.5, work="loop", python_s=python_s)
    write_segment(row=lambda step: {"forward_s": 0.01, "backward_s": 0.09}, **stacks)
    assert [finding["kind"] for finding in findings()] == kinds


@pytest.mark.parametrize(("length", "kinds"), [(64, []), (8, ["stall"])])
def test_a_long_batch_without_tokens_is_no_stall(length, kinds):
    clock, net = Clock(), torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(net.parameters())
    with cofrecord([CofTimer(device=clock.device())], folder="cof"):
        for step in range(40):
            loss = net(torch.ones(length if step == 20 else 8, 1)).sum()
            clock.sleep(2 if step == 20 else 0.05)
            loss.backward()
            optimizer.step()
    assert [finding["kind"] for finding in findings()] == kinds


def test_a_long_batch_of_tokens_is_no_stall():
    loop = Loop().steps(20, counts=(4, 90, 100), forward=0.05).steps(1, counts=(4, 900, 1000), forward=2)
    assert loop.steps(20, counts=(4, 90, 100), forward=0.05).finish().summary["findings"] == []


@pytest.mark.parametrize(
    ("cpus", "idle", "workers", "proposed"),
    [(16, 15, 0, 4), (16, 2, 2, 4), (16, 0, 2, None), (2, 2, 0, 1), (2, 1, 1, None)],
)
def test_no_more_workers_than_there_are_free_cpus(cpus, idle, workers, proposed):
    host = {"step": 9, "start_s": 0, "duration_s": 1, "idle_cpus": idle}
    facts = {"host": {"name": "node", "usable_cpus": cpus}}
    write_segment(
        row=lambda step: {"data_s": 0.39}, settings={"num_workers": workers}, tables={"host": [host]}, facts=facts
    )
    (finding,) = findings()
    assert finding["change"] == (proposed and {"setting": "num_workers", "now": workers, "proposed": proposed})


@pytest.mark.parametrize(("attention", "packs"), [("sdpa", False), ("flash_attention_2", True)])
def test_no_collator_that_the_model_cannot_take(attention, packs):
    settings = {"model": "LlamaForCausalLM", "attn_implementation": attention}
    padded = {"tokens": 25, "padded_tokens": 100}
    write_segment(row=lambda step: padded, settings=settings, manifest={"framework": "transformers"})
    assert ("DataCollatorWithFlattening" in findings()[0]["advice"]) == packs


@pytest.mark.parametrize(("launched", "advice"), [(False, "add CofStacks()"), (True, "`-p time,mem,stacks`")])
def test_under_cof_run_the_advice_is_a_flag(launched, advice):
    write_segment(spans=[{"name": "other", "duration_s": 5}], launched=launched)
    assert advice in findings()[0]["advice"]


@pytest.mark.trainer
@pytest.mark.parametrize("kind", ["lightning", "transformers", *loops.KINDS])
@pytest.mark.parametrize(("bad_calls", "since"), [(range(5, 9), 5), ([3], None)])
def test_a_loss_that_stays_infinite_has_diverged(kind, bad_calls, since, monkeypatch):
    plant, entropy = Plant(), torch.nn.functional.cross_entropy

    def loss(*args):
        return entropy(*args) + (math.inf if plant.calls["forward"] + 1 in bad_calls else 0)

    monkeypatch.setattr(torch.nn.functional, "cross_entropy", loss)
    if kind in loops.KINDS:
        with cofrecord([CofTimer()], folder="cof"):
            loops.train(kind, plant, steps=8)
    else:
        train(kind, [CofTimer()], plant, steps=8)
    steps = [each["figures"]["step"] for each in findings() if each["kind"] == "diverged"]
    assert steps == ([since] if since else [])


def test_a_loss_on_a_device_is_copied_now_and_then_and_read_once_it_has_arrived():
    device, noted = Gpu().device(), []
    device.read_later = lambda loss: torch.tensor(math.nan)
    for number in range(1, 21):
        check_loss(torch.empty((), device="meta"), step := Entry(None, number, 0.0), device)
        assert step.notes == {}
        step.settle()
        noted += [number] * bool(step.notes)
    assert noted == [10, 20]


@pytest.mark.trainer
@pytest.mark.parametrize("ignores", [False, True])
def test_skipping_batches_on_resume_is_named_with_the_price_of_the_remedy(ignores, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # Older trainers load their own checkpoints so.
    clock = Clock()

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            for row in planted.samples(400):
                clock.sleep(0.01)
                yield row

    def trainer(steps, callbacks, **options):
        made = planted.hf_trainer(callbacks, Plant(clock.sleep, forward=0.3), steps, 1, **options)
        made.train_dataset = Stream()
        return made

    trainer(60, [], save_every=60).train()
    trainer(70, [CofTimer(device=clock.device())], ignore_data_skip=ignores).train("checkpoint-60")
    found = findings()
    assert [each["kind"] for each in found] == ([] if ignores else ["startup"])
    if not ignores:
        assert found[0]["change"] == {"setting": "ignore_data_skip", "now": False, "proposed": True}
        assert (found[0]["figures"]["lost_s"], found[0]["steady_speedup"]) == (approx(2.4, abs=0.1), 1)
        assert "twice" in found[0]["advice"]


def test_the_trainers_own_start_up_is_named_by_its_innermost_function():
    segment = in_the_trainer("train", "get_train_dataloader", "_get_train_sampler", "__init__", "<listcomp>")
    write_segment(manifest={"framework": "transformers"}, **segment)
    (finding,) = findings()
    assert (finding["owner"], finding["speedup"], "`lengths`" in finding["advice"]) == ("_get_train_sampler", 3.5, True)


@pytest.mark.trainer
def test_a_slow_sanity_check_is_named_and_its_change_works():
    def checking(batches):
        clock = Clock()
        plant, options = Plant(clock.sleep, forward=0.1, validation=2), {"check_val_every_n_epoch": 9}
        trainer = planted.lightning_trainer(
            [CofTimer(device=clock.device())], 20, num_sanity_val_steps=batches, **options
        )
        trainer.fit(planted.module_class()(plant), planted.loader(None, 20), planted.loader(None, 2))
        return findings()

    (finding,) = checking(2)
    assert (finding["change"], finding["speedup"]) == ({"setting": "num_sanity_val_steps", "now": 2, "proposed": 0}, 3)
    assert checking(0) == []


@pytest.mark.parametrize(
    ("changes", "reason", "advice"), [("size", "size mismatch", "dynamic=True"), ("text", "==", "tensor")]
)
def test_recompiles_in_the_first_steps_have_dynamos_reason(changes, reason, advice):
    def double(x, mode):
        return 2 * x if mode else x

    compiled, loop = torch.compile(double, backend="eager", dynamic=False), Loop(CofTimer())
    for step in range(1, 31):
        size, mode = (min(step, 4), "a") if changes == "size" else (1, f"private-{min(step, 4)}")
        loop.step(
            forward=lambda size=size, mode=mode: compiled(torch.ones(size), mode), backward=1 if step <= 4 else 0.05
        )
    run = loop.finish()
    (finding,) = run.summary["findings"]
    assert run.table("recompiles")["step"].tolist() == [2, 3, 4]
    assert (finding["kind"], finding["figures"]["lost_s"]) == ("stall", approx(2.85))
    assert (finding["where"][0]["function"], finding["where"][0]["line"]) == ("double", double.__code__.co_firstlineno)
    assert reason in finding["figures"]["reason"] and advice in finding["advice"]
    assert "private" not in str(run.summary)


@pytest.mark.parametrize(
    ("reason", "kept"),
    [
        ("0/1: tensor 'L['x']' size mismatch at index 0. expected 1", "tensor x size mismatch at index 0. expected 1"),
        ("0/0: tensor 'd['private']' size mismatch at index 0", "tensor d[…] size mismatch at index 0"),
        ("0/0: s == frozenset({'private'})  # if s:  # job.py:3 in f", "s == frozenset({…})"),
        ("0/0: s == b'private # and more'", "s == b…"),
        ("self.step == 8\nUser stack: 'private'", "self.step == 8"),
    ],
)
def test_a_guards_texts_stay_out_of_the_record(reason, kept):
    assert without_texts(reason) == kept


@pytest.mark.parametrize("removes", [False, True])
def test_hooks_that_pile_up_are_named_and_the_fix_does_not_beat_the_speedup(removes):
    clock, net = Clock(), torch.nn.Sequential(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(net.parameters())

    def note(*args):
        clock.sleep(0.001)

    with cofrecord([CofTimer(device=clock.device())], folder="cof") as recording:
        for _ in range(120):
            handle = net[0].register_forward_hook(note)
            loss = net(torch.ones(1))
            clock.sleep(0.009)
            loss.backward()
            optimizer.step()
            if removes:
                handle.remove()
    summary = recording.run.summary
    assert [each["kind"] for each in summary["findings"]] == ([] if removes else ["slowdown"])
    for finding in summary["findings"]:
        assert (finding["where"][0]["function"], finding["figures"]["last_hooks"]) == ("note", 120)
        assert 1 <= finding["speedup"] / (summary["wall_s"] / 1.2) <= 1.2


def test_a_slowdown_beside_denormal_weights_names_them():
    net = torch.nn.Linear(8, 8)
    loop = Loop(CofTimer(), model=lambda: net).steps(30, forward=0.02)
    net.weight.data[:4] = 1e-41
    (finding,) = loop.steps(30, forward=0.1).finish().summary["findings"]
    assert finding["change"] == {"setting": "torch.set_flush_denormal", "now": False, "proposed": True}
    assert finding["figures"]["denormal_share"] == 0.5


SCRIPT = """\
import copy, gc, sys, time
import numpy as np, torch
from torch.utils.data import DataLoader
fault = sys.argv[1]
class Samples(torch.utils.data.Dataset):
    def __len__(self): return 8 * 60
    def __getitem__(self, index):
        if fault == "sample": time.sleep(0.004)
        return torch.ones(256)
class Net(torch.nn.Sequential):
    def forward(self, x):
        if fault == "python": sum(i * i for i in range(500_000))
        if fault == "operators":
            x = x + torch.stack([x[i % 8, 0].mul(2).tanh() for i in range(5000)]).mean()
        return super().forward(x)
net = Net(torch.nn.Linear(256, 1024), torch.nn.Linear(1024, 1024))
optimizer, table = torch.optim.SGD(net.parameters()), np.random.rand(1_000_000)
for step, batch in enumerate(DataLoader(Samples(), 8, num_workers=int(fault == "sample"))):
    net(batch).mean().backward()
    optimizer.step()
    if fault == "library": np.argsort(table)
    if fault == "collect" and step < 40: gc.collect()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "kind", "line", "advice"),
    [
        ("python", "hot_spot", 12, "a loop in Python"),
        ("operators", "hot_spot", 14, "a loop in Python"),
        ("library", "hot_spot", 21, "less often"),
        ("collect", "hot_spot", 22, "Remove the call"),
        # Only a host with CPUs to spare shows that the loading waits.
        ("sample", "input", 8, "mostly waits|`num_workers`"),
        ("none", None, None, None),
    ],
)
def test_an_unedited_script_has_its_line_in_its_first_finding(fault, kind, line, advice):
    Path("job.py").write_text(SCRIPT)
    cof("run", "-o", "out", "--", sys.executable, "job.py", fault)
    # Other tests run beside this one.
    found = [each for each in findings("out") if each["kind"] in ("hot_spot", "input", "other", "setting")]
    assert [(each["kind"], each["where"][0]["line"]) for each in found[:1]] == ([(kind, line)] if kind else [])
    assert not kind or re.search(advice, found[0]["advice"])
