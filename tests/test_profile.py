"""Operator profiles, and traces that others made."""

import gc
import gzip
import json
import sys
from pathlib import Path

import pytest
import torch
from pytest import approx
from support.commands import COF, ROOT, cof, refused
from support.planted import Plant, train
from support.records import Loop
from support.simulated import Clock
from torch.profiler import profile, record_function, schedule

from cofcallbacks import CofProfiler, CofTimer, load_run
from cofcallbacks.analysis.foreign_trace import summarise_trace
from cofcallbacks.errors import InputError
from cofcallbacks.traces import file as trace

# It knows nothing of cofcallbacks. It notes torch's own figures for whichever profile is exported.
SMALL_TRANSFORMER = f"""
import json, sys, torch
sys.path.insert(0, {str(ROOT / "tests")!r})
from support import planted

export = torch.profiler.profile.export_chrome_trace
def export_and_note(profiler, path):
    export(profiler, path)
    own = {{each.key: [each.count, each.self_cpu_time_total / 1e6] for each in profiler.key_averages()}}
    json.dump(own, open("key_averages.json", "w"))
torch.profiler.profile.export_chrome_trace = export_and_note

build = planted.Net.__init__
def build_transformer(net, plant):
    build(net, plant)
    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    net.layers = torch.nn.Sequential(torch.nn.Embedding(16, 256), layer, torch.nn.Linear(256, 16))
planted.Net.__init__ = build_transformer
planted.train(sys.argv[1], [], steps=12)
"""


@pytest.mark.slow
def test_an_unedited_scripts_operators_agree_with_key_averages(framework):
    Path("train.py").write_text(SMALL_TRANSFORMER)
    cof("run", "-p", "time,profile", "-o", "out", "--", sys.executable, "train.py", framework)
    record, theirs = load_run("out"), json.loads(Path("key_averages.json").read_text())
    ops = record.table("ops")
    for op in ops.head(10).itertuples():
        assert [op.calls, op.self_cpu_s] == approx(theirs[op.name], rel=0.02)
    top = sorted((name for name in theirs if name.startswith("aten::")), key=lambda name: -theirs[name][1])[:5]
    assert set(top) <= set(ops["name"].head(6))
    assert not ops["name"].str.contains("ProfilerStep|Optimizer.step|cof").any()
    assert ops["self_device_s"].isna().all()

    events = json.loads(gzip.decompress(Path("out/traces/segment-1-rank-0.json.gz").read_bytes()))["traceEvents"]
    forwards = [event for event in events if event.get("cat") == "cof_phase" and event["name"] == "forward"]
    assert {event["args"]["step"] for event in forwards} == {6, 7, 8}
    for attention in (event for event in events if event["name"] == "aten::scaled_dot_product_attention"):
        assert any(phase["ts"] <= attention["ts"] <= phase["ts"] + phase["dur"] for phase in forwards)
    assert "aten::mm" in cof("read", "out").stdout


@pytest.mark.trainer
def test_profiled_steps_stay_out_of_the_statistics_and_the_profiler_is_dropped(framework):
    clock = Clock()
    plant = Plant(actions={"forward": lambda call: clock.sleep(1 if 6 <= call <= 8 else 0.01)})
    train(framework, [CofTimer(device=clock.device()), CofProfiler()], plant, steps=15)
    record = load_run(".")
    assert record.table("steps").query("profiled == True")["step"].tolist() == [6, 7, 8, 9]
    assert (record.summary["step_s"]["max"], record.summary["findings"]) == (approx(0.01), [])
    assert not [thing for thing in gc.get_objects() if type(thing) is profile]


def adding():
    torch.ones(2).add_(1)


def adds(profiler):
    return next(each.count for each in profiler.key_averages() if each.key == "aten::add_")


def test_a_users_profiler_that_is_running_is_not_disturbed():
    with profile() as theirs:
        summary = Loop(CofProfiler()).steps(10, forward=adding).finish().summary
    assert adds(theirs) == 10
    assert "a profiler of its own" in summary["unmeasured"]["profile"]


def test_a_users_profiler_that_starts_in_our_window_takes_over():
    loop = Loop(CofProfiler()).steps(6, forward=adding)
    with profile() as theirs:
        loop.steps(5, forward=adding)
    assert adds(theirs) == 5
    assert "a profiler of its own" in loop.finish().summary["unmeasured"]["profile"]


def test_a_users_profiler_on_a_schedule_keeps_its_window():
    seen = []
    window = schedule(wait=6, warmup=1, active=2, repeat=1)
    with profile(schedule=window, on_trace_ready=lambda done: seen.append(adds(done))) as theirs:
        Loop(CofProfiler()).steps(12, forward=adding, other=theirs.step).finish()
    assert seen == [2]
    del theirs
    gc.collect()


def test_a_run_too_short_to_profile_says_so():
    assert "skip_steps" in Loop(CofProfiler()).steps(3).finish().summary["unmeasured"]["gpu"]


@pytest.mark.parametrize(
    ("name", "counts", "times_us", "overlap"),
    [
        ("nccl_data", (2700, 21), (660551, 503051, 115656, 46876), 0.1561),
        ("sampled_rank-0", (1154, 10), (1222847, 675191, 210320, 396199), 0.1495),
    ],
)
def test_real_traces(shared_data, name, counts, times_us, overlap):
    summary = json.loads(cof("read", shared_data / f"traces/{name}.json.gz", "--json").stdout)
    assert (summary["kernels"], summary["comm_kernels"]) == counts
    assert [1e6 * summary["gpu"][f"{key}_s"] for key in ("span", "idle", "compute", "comm")] == approx(times_us, abs=1)
    assert summary["gpu"]["overlap"] == approx(overlap, abs=5e-5)
    if name == "nccl_data":
        totals = {total["op"]: total["bytes"] for total in summary["captured"]["collectives"]}
        assert totals["all_reduce"] == 306_684_384


def test_a_real_trace_without_a_gpu(shared_data):
    summary = summarise_trace(shared_data / "traces/cpu_only.json.gz")
    assert (summary["kernels"], summary["gpu"], summary["unmeasured"]["gpu"]) == (
        0,
        None,
        "the trace holds no GPU kernel",
    )


def test_a_small_trace_by_hand():
    def event(category, name, start_us, duration_us, **args):
        return {"ph": "X", "cat": category, "name": name, "ts": start_us, "dur": duration_us, "args": args}

    nccl = {"Collective name": "allreduce", "In msg nelems": 1000, "dtype": "Float", "Group size": 4}
    events = [
        event("cpu_op", "aten::linear", 0, 50),
        event("cpu_op", "aten::mm", 10, 30, **{"External id": 7}),
        event("kernel", "gemm", 100, 400, **{"External id": 7}),
        event("kernel", "ncclDevKernel_AllReduce", 400, 400, **nccl),
        event("gpu_memcpy", "Memcpy DtoH", 1000, 100),
    ]
    Path("trace.json").write_text(json.dumps({"traceEvents": events}))
    summary = summarise_trace(Path("trace.json"))
    assert summary["gpu"] == approx(
        {"span_s": 1e-3, "idle_s": 2e-4, "compute_s": 4e-4, "comm_s": 4e-4, "overlap": 0.25}
    )
    assert summary["captured"]["ops"] == [
        {"name": "aten::mm", "calls": 1, "self_cpu_s": 3e-5, "self_device_s": 4e-4},
        {"name": "aten::linear", "calls": 1, "self_cpu_s": 2e-5, "self_device_s": 0},
    ]
    assert summary["captured"]["collectives"][0]["bus_bytes_per_s"] == approx(4000 * 1.5 / 4e-4)
    assert "overlap 25.0%" in cof("read", "trace.json").stdout


def test_a_cut_or_foreign_or_huge_file_gets_a_message(monkeypatch):
    with profile() as profiler, record_function("label"):
        adding()
    profiler.export_chrome_trace("whole.json")
    whole = Path("whole.json").read_bytes()
    for name, content, cause in [
        ("cut.json", whole[:-200], "cut short"),
        ("cut.json.gz", gzip.compress(whole)[:-20], "not a whole gzip file"),
        ("config.json", b'{"lr": 0.1}', "not a Chrome trace"),
        ("browser.json", b'{"traceEvents": []}', "no torch operator"),
        ("model.pt", b"PK\x03\x04\xff\xfe", "not JSON"),
    ]:
        Path(name).write_bytes(content)
        with pytest.raises(InputError, match=cause):
            summarise_trace(Path(name))
    assert "cut short" in refused(COF, "read", "cut.json")
    monkeypatch.setattr(trace, "TRACE_BYTES_MOST", 10_000)
    Path("bomb.json.gz").write_bytes(gzip.compress(b" " * 10**6))
    with pytest.raises(InputError, match="the limit for a trace"):
        summarise_trace(Path("bomb.json.gz"))
