"""The `modules` table: what each module costs in the profiler's window, measured without changing anything."""

import copy
import gc
import gzip
import json
import pickle
import time
import weakref
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from support import planted
from support.commands import ROOT, run, torchrun
from support.records import Loop
from support.simulated import Gpu
from torch import nn
from torch.utils.checkpoint import checkpoint

from cofcallbacks import CofProfiler, CofTimer, cofrecord, load_run
from cofcallbacks.probes.modules import private as modules_private
from cofcallbacks.probes.modules.names import named_modules
from cofcallbacks.probes.profile.planned import ProfileProbe
from cofcallbacks.traces.file import Trace
from cofcallbacks.traces.modules import OWN_LABEL, module_times

ROWS, WIDTH, FLOAT_BYTES = 4, 8, 4
BATCH_BYTES = ROWS * WIDTH * FLOAT_BYTES
TORCHS_CALL = nn.Module._call_impl
counts_bytes = pytest.mark.recent_torch


class Slow(nn.Module):
    """Notes how long its sleeps really took, which a busy machine stretches."""

    def __init__(self, forward_s=0.0, backward_s=0.0):
        super().__init__()
        self.delays_s, self.slept_s = {"forward": forward_s, "backward": backward_s}, {"forward": [], "backward": []}

    def sleep(self, phase):
        start_s = time.perf_counter()
        time.sleep(self.delays_s[phase])
        self.slept_s[phase].append(time.perf_counter() - start_s)

    def forward(self, x):
        self.sleep("forward")
        return planted.PlantedBackward.apply(x, self.sleep)


class Block(nn.Module):
    def __init__(self, **delays):
        super().__init__()
        self.slow = Slow(**delays)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.ReLU(inplace=True), nn.Linear(4 * WIDTH, WIDTH))
        self.drop = nn.Dropout(0.1)

    def forward(self, x):
        return x + self.drop(self.mlp(self.slow(x)))


class Net(nn.Module):
    def __init__(self, around=lambda block, x: block(x), **delays):
        super().__init__()
        torch.manual_seed(0)
        self.around, self.first = around, nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(Block(**delays) for _ in range(2))

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = self.around(block, x)
        return {"out": [x.sum()]}


def fit(model, steps=4, each_step=lambda step: None, passes=1):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    data = torch.randn(1000, WIDTH)
    for step in range(1, steps + 1):
        for _ in range(passes):
            model(data[step : step + ROWS])["out"][0].backward()
        each_step(step)
        optimizer.step()
        optimizer.zero_grad()
    return [weights.detach().clone() for weights in model.parameters()]


def profiled(model, **options):
    """Steps 2 and 3 are the window."""
    with cofrecord(callbacks=[CofTimer(), CofProfiler(skip_steps=1, steps=2)], folder="cof"):
        weights = fit(model, **options)
    assert nn.Module._call_impl is TORCHS_CALL
    return weights, load_run("cof").table("modules").set_index("name")


def unmeasured():
    return load_run("cof").summary["unmeasured"]


def are_equal(ours, theirs):
    return all(torch.equal(*pair) for pair in zip(ours, theirs, strict=True))


def slept_s(model, phase, calls=slice(1, 3)):
    return sum(sum(block.slow.slept_s[phase][calls]) for block in model.blocks)


def test_planted_delays_go_to_their_module_and_to_those_around_it():
    model = Net(forward_s=0.01, backward_s=0.02)
    _, table = profiled(model)
    assert table["calls"].to_dict() == {"Net": 2, "first": 2} | {
        f"blocks.*{part}": 4 for part in ("", ".slow", ".mlp", ".mlp.0", ".mlp.1", ".mlp.2", ".drop")
    }
    assert table["type"][["blocks.*", "blocks.*.mlp.1"]].tolist() == ["Block", "ReLU"]
    for phase in ("forward", "backward"):
        times_s = table[f"{phase}_s"]
        assert times_s["blocks.*.slow"] >= 0.99 * slept_s(model, phase)
        assert times_s["blocks.*"] >= times_s[["blocks.*.slow", "blocks.*.mlp", "blocks.*.drop"]].sum() - 1e-9
        assert times_s["Net"] >= times_s[["blocks.*", "first"]].sum() - 1e-9
        assert times_s["Net"] <= load_run("cof").table("steps").query("step in (2, 3)")["step_s"].sum()
        assert (times_s > 0).all()
    events = json.loads(gzip.decompress(Path("cof/traces/segment-1-rank-0.json.gz").read_bytes()))["traceEvents"]
    assert sum(event["name"] == "blocks.1.mlp" for event in events) == 2


@counts_bytes
def test_saved_bytes_are_of_one_pass_without_weights_and_with_each_storage_once():
    _, table = profiled(Net(), passes=2)
    assert table["activation_bytes"].to_dict() == {
        "first": BATCH_BYTES,  # Its input, and not the data set of which that is a slice.
        "blocks.*.slow": 0,
        "blocks.*.mlp.0": 2 * BATCH_BYTES,
        "blocks.*.mlp.1": 2 * 4 * BATCH_BYTES,
        "blocks.*.mlp.2": 0,  # Its input is the ReLU's output.
        "blocks.*.mlp": 2 * 5 * BATCH_BYTES,
        "blocks.*.drop": 2 * BATCH_BYTES,
        "blocks.*": 2 * 6 * BATCH_BYTES,
        "Net": 13 * BATCH_BYTES,
    }


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoints_second_pass_is_backward_time_of_the_modules_that_run_again(reentrant):
    def model():
        return Net(lambda block, x: checkpoint(block, x, use_reentrant=reentrant), forward_s=0.01, backward_s=0.01)

    weights, table = profiled(net := model())
    assert are_equal(weights, fit(model()))
    again_s = slept_s(net, "forward", slice(3, 6, 2))
    assert table["calls"]["blocks.*.slow"] == 4
    assert table["backward_s"]["blocks.*.slow"] >= 0.99 * (again_s + slept_s(net, "backward"))
    assert table["backward_s"]["Net"] >= table["backward_s"]["blocks.*"] > table["backward_s"]["blocks.*.slow"]
    if modules_private.shows_saved_tensors():
        assert table["activation_bytes"]["blocks.*"] == 0


@counts_bytes
@pytest.mark.slow
def test_the_users_saved_tensor_hooks_run_as_often_as_without_us():
    def under_hooks(train):
        calls = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: calls.append("pack") or [tensor.detach()], lambda box: calls.append("unpack") or box[0]
        ):
            return train(Net()), calls

    ((weights, table), calls), (plain_weights, plain_calls) = under_hooks(profiled), under_hooks(fit)
    assert are_equal(weights, plain_weights)
    assert calls == plain_calls
    assert table["activation_bytes"].dropna().to_dict() == {"blocks.*.slow": 0}
    assert "saved_tensors_hook" in unmeasured()["modules.activation_bytes"]


@counts_bytes
def test_what_a_selective_checkpoint_keeps_is_unknown_and_not_zero():
    def model():
        contexts = partial(torch.utils.checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
        return Net(lambda block, x: checkpoint(block.mlp[0], x, use_reentrant=False, context_fn=contexts)[:, :WIDTH])

    weights, table = profiled(model())
    assert are_equal(weights, fit(model()))
    assert table["activation_bytes"].dropna().to_dict() == {"first": BATCH_BYTES}


def test_torch_still_notices_a_saved_tensor_that_was_changed_and_func_still_works():
    def in_the_window(step):
        if step == 2:
            assert nn.Module._call_impl is not TORCHS_CALL
            output = model.first(x := torch.ones(1, WIDTH))
            x.add_(1)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                output.sum().backward()
            gradient = torch.func.grad(lambda x: model.first(x).sum())(x)
            assert torch.allclose(gradient[0], model.first.weight.sum(0))

    model = Net()
    assert profiled(model, each_step=in_the_window)[1]["calls"]["first"] == 4


def test_a_model_that_is_pickled_or_copied_in_the_window_carries_nothing_of_ours_and_is_not_kept():
    def in_the_window(step):
        assert b"cofcallbacks" not in pickle.dumps(held[0].blocks[0].mlp)
        copy.deepcopy(held[0].first)(torch.ones(WIDTH))

    held = [Net()]
    assert profiled(held[0], each_step=in_the_window)[1]["calls"]["first"] == 2
    left = weakref.ref(held.pop())
    gc.collect()
    assert left() is None


def test_an_error_in_the_window_leaves_torch_as_it_was():
    with pytest.raises(ZeroDivisionError):
        profiled(Net(), each_step=lambda step: 1 / (step - 2))
    assert nn.Module._call_impl is TORCHS_CALL


@pytest.mark.parametrize("compiled_at", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_compiled_code_is_not_compiled_again_and_the_summary_says_why_it_has_no_rows(compiled_at):
    def graphs(train):
        def compile_blocks(step):
            if step == compiled_at:
                for block in model.blocks:
                    block.mlp = torch.compile(block.mlp, backend=lambda graph, inputs: made.append(1) or graph)

        torch.compiler.reset()
        made, model = [], Net()
        compile_blocks(0)
        return train(model, steps=5, each_step=compile_blocks), len(made)

    ((weights, table), ours), (plain_weights, plain) = graphs(profiled), graphs(fit)
    assert (len(table), ours, are_equal(weights, plain_weights)) == (0, plain, True)
    assert "torch.compile" in unmeasured()["modules"]
    assert len(load_run("cof").table("ops"))


@pytest.mark.trainer
def test_a_trainers_model_has_rows_and_the_same_weights(framework):
    _, net = planted.train(framework, [CofProfiler(skip_steps=1, steps=2)], steps=4, accumulate=2)
    table = load_run(".").table("modules").set_index("name")
    inside = "net." if framework == "lightning" else ""
    names = ["net" if inside else "Net", *(f"{inside}layers{part}" for part in ("", ".0", ".1", ".2"))]
    assert table["calls"].to_dict() == dict.fromkeys(names, 4)
    assert (table[["forward_s", "backward_s"]] > 0).all(axis=None)
    if modules_private.shows_saved_tensors():
        assert table["activation_bytes"][f"{inside}layers.2"] == planted.BATCH * planted.LENGTH * 8 * FLOAT_BYTES
    assert are_equal(net.parameters(), planted.train(framework, [], steps=4, accumulate=2)[1].parameters())


@pytest.mark.slow
@counts_bytes
def test_gpt2s_blocks_are_rolled_up():
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_positions=8, n_embd=32, n_layer=3, n_head=2))
    planted.train("transformers", [CofProfiler(skip_steps=1, steps=2)], steps=4, model=model)
    table = load_run(".").table("modules").set_index("name")
    assert table.loc["transformer.h.*.mlp", ["type", "calls"]].tolist() == ["GPT2MLP", 6]
    inputs_bytes = planted.BATCH * planted.LENGTH * 32 * FLOAT_BYTES
    saved_bytes = table["activation_bytes"]
    assert saved_bytes[["transformer.h.*.mlp.c_fc", "lm_head"]].tolist() == [3 * inputs_bytes, inputs_bytes]
    assert saved_bytes["transformer.h.*.mlp.c_proj"] == 3 * 4 * inputs_bytes
    assert table["backward_s"].idxmax() == table["forward_s"].idxmax() == "GPT2LMHeadModel"


@pytest.mark.slow
def test_ddp_has_rows_on_each_rank_and_the_same_weights():
    Path("job.py").write_text(f"""
import sys, torch
sys.path.insert(0, {str(ROOT / "tests")!r})
from test_modules import CofProfiler, Net, are_equal, cofrecord, fit
torch.distributed.init_process_group("gloo")
with cofrecord(callbacks=[CofProfiler(skip_steps=1, steps=2)], folder="cof"):
    weights = fit(torch.nn.parallel.DistributedDataParallel(Net()))
assert are_equal(weights, fit(torch.nn.parallel.DistributedDataParallel(Net())))
torch.distributed.destroy_process_group()
""")
    run(*torchrun(2), "job.py")
    table = load_run("cof").table("modules").query("name == 'blocks.*.mlp' and backward_s > 0")
    assert table[["rank", "calls"]].to_numpy().tolist() == [[0, 4], [1, 4]]


def test_the_profiler_that_cofcomm_brings_along_watches_no_module():
    class Comm:
        def probes(self):
            probe = ProfileProbe(1, 2)
            probe.implied = True
            return [probe]

    model = Net()
    record = Loop(Comm(), model=lambda: model).steps(4, forward=lambda: model(torch.ones(WIDTH))).finish()
    assert (len(record.table("modules")), len(record.table("ops")) > 0) == (0, True)


def test_the_hosts_time_is_not_passed_off_as_a_devices():
    model = Net()
    loop = Loop(CofProfiler(skip_steps=1, steps=2), device=Gpu().device(), model=lambda: model)
    table = loop.steps(4, forward=lambda: model(torch.ones(WIDTH))).finish().table("modules")
    assert (len(table), table[["forward_s", "backward_s"]].isna().all(axis=None)) == (9, True)
    assert unmeasured()["modules.forward_s"] == "the trace holds no kernel of the device"


def test_a_trace_by_hand_on_the_host_and_on_a_device():
    def event(name, start_us, duration_us, category="cpu_op", thread=1, **args):
        return {"ph": "X", "cat": category, "name": name, "tid": thread, "ts": start_us, "dur": duration_us} | {
            "args": args
        }

    def launch(at_us, kernel_us, thread, name="gemm"):
        call = event("launch", at_us, 1, "cuda_runtime", thread, correlation=at_us)
        return [call, event(name, 5000 + at_us, kernel_us, "kernel", 7, correlation=at_us)]

    def node(number, start_us, duration_us, built_by=1):
        args = {"Sequence number": number, "Fwd thread id": built_by}
        return event("autograd::engine::evaluate_function: MmBackward0", start_us, duration_us, thread=2, **args)

    def operator(number, start_us):
        return event("aten::mm", start_us, 5, **{"Sequence number": number, "Fwd thread id": 0})

    events = [
        *(event("outer", 0, 100, "user_annotation"), operator(7, 1), event("inner", 10, 50, "user_annotation")),
        *(operator(7, 20), event(OWN_LABEL, 40, 20, "user_annotation"), operator(8, 70), operator(9, 110)),
        *(node(9, 200, 1), node(8, 210, 20), node(7, 240, 300)),
        *(*launch(21, 1000, 1), *launch(71, 2000, 1), *launch(211, 4000, 2), *launch(241, 8000, 2)),
        *launch(250, 16000, 2, "ncclDevKernel_AllReduce"),
    ]
    rows = {"outer": ("outer", "A"), "inner": ("inner", "B")}

    def times_us(on_device):
        times = module_times(Trace({"traceEvents": events}), rows, on_device)
        return [1e6 * by[row] for by in (times.forward_s, times.backward_s) if by for row in rows.values()]

    assert times_us(on_device=False) == approx([80, 30, 320, 300])
    assert times_us(on_device=True) == approx([3000, 1000, 12000, 8000])
    events.append(node(7, 600, 10, built_by=2))
    assert times_us(on_device=False) == approx([80, 30])


@given(st.lists(st.sampled_from([nn.ReLU, nn.Tanh]), min_size=1, max_size=4))
def test_numbered_siblings_are_rolled_up_only_where_all_are_of_one_type(kinds):
    model = nn.ModuleDict({"layers": nn.Sequential(*(kind() for kind in kinds))})
    _, _, *layers = named_modules(model)
    assert [layer.path for layer in layers] == [f"layers.{index}" for index in range(len(kinds))]
    repeats = kinds[1:] and all(kind is kinds[0] for kind in kinds)
    assert [layer.rolled_up for layer in layers] == ["layers.*" if repeats else layer.path for layer in layers]


def test_wrappers_leave_no_mark_on_names_and_several_models_are_told_apart():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    first, second = (nn.Sequential(checkpoint_wrapper(nn.ReLU()), nn.ReLU()) for _ in range(2))
    names = [each.rolled_up for each in named_modules(nn.ModuleList([first[1], nn.DataParallel(first), second]))]
    assert names == ["Sequential", *["Sequential.*"] * 2, "Sequential#2", *["Sequential#2.*"] * 2]
