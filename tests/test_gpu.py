"""What only a real CUDA device can show. `tests/benchmarks/run hardware` runs these and gives a verdict."""

import itertools
import json
import pickle
import time
from pathlib import Path

import pytest
import torch
from pytest import approx
from support.commands import SCRIPT, run, torchrun
from support.planted import BATCH, REAL_TOKENS, Plant, train
from support.records import Loop

from cofcallbacks import CofEnergy, CofMem, CofProfiler, CofTimer, coftimer, load_run
from cofcallbacks.devices.cuda import CudaDevice
from cofcallbacks.recording import device_clock
from cofcallbacks.schema import MIB

pytestmark = pytest.mark.gpu

ON_GPU = {"lightning": {"accelerator": "gpu", "devices": 1}, "transformers": {"use_cpu": False}}


def synchronised_s(work):
    torch.cuda.synchronize()
    start_s = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start_s


@pytest.fixture
def busy():
    """Enqueues about 50 ms of device work, in few enough kernels to leave the launch queue room."""
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.float16)

    def multiply(times):
        for _ in range(times):
            matrix @ matrix

    synchronised_s(lambda: multiply(20))
    times = max(1, round(0.05 / synchronised_s(lambda: multiply(10)) * 10))
    return lambda: multiply(times)


def loop(*callbacks):
    return Loop(*callbacks, device=CudaDevice(0), tensor_kind="cuda")


def test_event_times_agree_with_synchronised_timing_and_the_profiler(busy):
    steps = loop(CofTimer(), CofProfiler()).steps(14, forward=busy, other=torch.cuda.synchronize)
    record = steps.finish()
    forward_s = record.table("steps").set_index("step")["forward_s"]
    assert forward_s.loc[10:].median() == approx(min(synchronised_s(busy) for _ in range(5)), rel=0.1)
    assert forward_s.loc[6:8].sum() == approx(record.summary["gpu"]["compute_s"], rel=0.1)
    assert record.table("ops")["name"][0] == "aten::mm"


def test_a_busy_gpu_does_not_starve_while_the_host_loads(busy):
    steps = loop().steps(12, data=lambda: time.sleep(0.02), forward=busy).finish().table("steps")[2:]
    assert steps["data_s"].median() < 0.001
    assert steps["host_data_s"].median() == approx(0.02, rel=0.2)
    assert steps["lag_forward_s"].min() > 0.02


def test_live_events_stay_bounded_over_100_000_steps(monkeypatch):
    made, event_class = itertools.count(), torch.cuda.Event
    monkeypatch.setattr(torch.cuda, "Event", lambda **options: (next(made), event_class(**options))[1])
    assert loop().steps(100_000).finish().summary["steps"] == 100_000
    assert next(made) <= device_clock.EVENTS_MOST


def test_nothing_of_ours_synchronises():
    recording = loop(CofTimer(), CofMem(), CofEnergy())
    batch = {"input_ids": torch.ones(4, 8, device="cuda"), "attention_mask": torch.ones(4, 8, device="cuda")}
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(200):
            recording.timeline.work("forward")
            with coftimer("on the device", cuda_timer=True):
                recording.timeline.add_batch(*recording.recorder.counter.count(batch))
            recording.timeline.complete_step(0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert recording.finish().summary["tokens"] == 200 * 32


def test_memory_agrees_with_torch():
    torch.cuda.reset_peak_memory_stats()
    recording = loop(CofMem()).steps(3, forward=lambda: torch.empty(128 * MIB, dtype=torch.uint8, device="cuda"))
    memory = recording.finish().summary["memory"]
    torchs = (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated(), torch.cuda.memory_reserved())
    assert (memory["ma_bytes"], memory["mm_bytes"], memory["mr_bytes"]) == torchs
    assert (memory["mm_bytes"] - memory["ma_bytes"], memory["peak_phase"]) == (128 * MIB, "forward")


def test_a_trainer_on_the_gpu(framework, busy, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # transformers would use DataParallel.
    plant = Plant(actions={"forward": lambda call: busy()})
    _, net = train(framework, [CofTimer(), CofMem()], plant, steps=10, **ON_GPU[framework])
    summary = load_run(".").summary
    assert (summary["clock"], summary["tokens"]) == ("cuda", 10 * BATCH * REAL_TOKENS)
    assert summary["phase_s"]["forward"]["p50"] == approx(synchronised_s(busy), rel=0.2)
    assert summary["memory"]["parameters_bytes"] == 4 * sum(weights.numel() for weights in net.parameters())


def test_running_out_of_memory_saves_a_snapshot():
    too_much = {"forward": lambda call: call == 3 and torch.empty(2**45, device="cuda")}
    with pytest.raises(torch.cuda.OutOfMemoryError):
        train("lightning", [CofMem(snapshot_on_oom=True)], Plant(actions=too_much), **ON_GPU["lightning"])
    summary = load_run(".").summary
    assert (summary["status"], summary["failure"]["step"], summary["failure"]["phase"]) == ("oom", 3, "forward")
    assert pickle.loads(Path("cof", summary["memory"]["snapshot"]).read_bytes())["segments"]


def test_torch_compile_with_cuda_graphs():
    from torch._dynamo.utils import counters

    counters.clear()
    model = torch.compile(torch.nn.Linear(1024, 1024, device="cuda"), mode="reduce-overhead")
    inputs = torch.randn(1024, 1024, device="cuda")

    def forward():
        model.zero_grad()
        model(inputs).sum().backward()

    summary = loop(CofTimer(), CofMem()).steps(30, forward=forward).finish().summary
    assert counters["inductor"]["cudagraph_skips"] == 0
    assert (summary["steps"], "device times" in summary["unmeasured"]) == (30, False)


def test_nccl_on_one_rank():
    options = json.dumps(ON_GPU["lightning"] | {"strategy": "ddp"})
    run(*torchrun(1), SCRIPT[1], "lightning", "--callbacks", "CofComm", "--steps", 12, "--options", options)
    gradients = load_run(".").table("collectives").query("op == 'all_reduce' and phase == 'backward'")
    assert gradients.groupby("step")["bytes"].sum().tolist() == [4 * (16 * 8 + 8 * 16 + 16)] * 12


def test_joules_agree_with_zeus(busy):
    from zeus.monitor import ZeusMonitor

    zeus = ZeusMonitor(gpu_indices=[0], cpu_indices=[])
    zeus.begin_window("run")
    recording = loop(CofEnergy()).steps(200, forward=busy, other=torch.cuda.synchronize)
    recording.recorder.finish()
    theirs_j = zeus.end_window("run").total_energy
    (gpu,) = load_run(".").summary["energy_devices"]
    assert gpu["energy_j"] == approx(theirs_j, rel=0.05)
