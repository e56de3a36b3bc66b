"""Each test runs on a simulated GPU, and on the real one where there is one (`tests/benchmarks/run hardware`)."""

import itertools
import json
import pickle
import time
from pathlib import Path

import pytest
import torch
from pytest import approx
from support.commands import SCRIPT, python, run, torchrun
from support.planted import BATCH, REAL_TOKENS, Plant, lightning_trainer, loader, module_class

from cofcallbacks import CofEnergy, CofMem, CofProfiler, CofTimer, cofmem, load_run
from cofcallbacks.by_hand.timers import CofTimers
from cofcallbacks.by_hand.writers import Writers
from cofcallbacks.devices.cuda import Cuda
from cofcallbacks.recording import device_clock
from cofcallbacks.schema import GIB, MIB


def synchronised_s(gpu, work):
    gpu.cuda.synchronize()
    start_s = gpu.now_s()
    work()
    gpu.cuda.synchronize()
    return gpu.now_s() - start_s


def test_event_times_agree_with_synchronised_timing_and_the_profiler(gpu):
    def forward():
        gpu.busy(0.05)

    record = gpu.loop(CofTimer(), CofProfiler()).steps(14, forward=forward, other=gpu.cuda.synchronize).finish()
    forward_s = record.table("steps").set_index("step")["forward_s"]
    assert forward_s.loc[10:].median() == approx(min(synchronised_s(gpu, forward) for _ in range(3)), rel=0.02)
    assert record.table("steps").query("profiled == True")["step"].tolist() == [6, 7, 8, 9]
    if gpu.is_real:  # torch's profiler sees no simulated kernel.
        assert forward_s.loc[6:8].sum() == approx(record.summary["gpu"]["compute_s"], rel=0.05)


def test_a_busy_gpu_does_not_starve_while_the_host_loads(gpu):
    recording = gpu.loop().steps(12, data=lambda: gpu.sleep(0.02), forward=lambda: gpu.busy(0.05))
    steps = recording.finish().table("steps")[2:]
    assert steps["data_s"].median() < 0.001
    assert steps["host_data_s"].median() == approx(0.02, rel=0.2)
    assert steps["lag_forward_s"].min() > 0.02


def test_live_events_stay_bounded(gpu, monkeypatch):
    made, event_class = itertools.count(), gpu.cuda.Event
    monkeypatch.setattr(gpu.cuda, "Event", lambda **options: (next(made), event_class(**options))[1])
    assert gpu.loop().steps(10_000, forward=lambda: gpu.busy(1e-5)).finish().summary["steps"] == 10_000
    assert next(made) <= device_clock.EVENTS_MOST


def test_the_host_gets_through_its_steps_while_the_gpu_is_still_on_the_first(gpu):
    """torch's sync debug mode would miss a wait for an event, or for the whole device."""
    batch = {"input_ids": torch.ones(4, 8, device=gpu.kind), "attention_mask": torch.ones(4, 8, device=gpu.kind)}
    timer, held = CofTimers(Writers(), [Cuda(gpu.cuda)])("on the device", cuda_timer=True), gpu.allocate(MIB)
    recording = gpu.loop(CofTimer(), CofMem(), logging_steps=5)

    def step():
        recording.timeline.work("forward")
        with timer:
            recording.timeline.add_batch(*recording.recording.count(batch))
            cofmem("inside")
        recording.timeline.complete_step(0)

    step()  # CUDA waits for the device when it loads a kernel.
    gpu.busy(2.0)
    behind = gpu.cuda.Event()
    behind.record()
    for _ in range(29):
        step()
    assert not behind.query()
    assert recording.finish().summary["tokens"] == 30 * 32
    del held


def test_memory_agrees_with_torch(gpu):
    memory = gpu.loop(CofMem()).steps(3, forward=lambda: gpu.allocate(128 * MIB)).finish().summary["memory"]
    torchs = (gpu.cuda.memory_allocated(), gpu.cuda.max_memory_allocated(), gpu.cuda.memory_reserved())
    assert (memory["ma_bytes"], memory["mm_bytes"], memory["mr_bytes"]) == torchs
    assert (memory["mm_bytes"] - memory["ma_bytes"], memory["peak_phase"]) == (128 * MIB, "forward")


def test_a_trainers_phases_and_its_queue_before_backward(gpu, framework):
    actions = {"forward": lambda call: gpu.busy(0.03), "backward": lambda call: gpu.busy(0.06)}
    plant = Plant(actions=actions | {"other": lambda call: gpu.cuda.synchronize()})
    _, net = gpu.train(framework, [CofTimer(), CofMem()], plant, steps=10)
    record = load_run(".")
    summary, steps = record.summary, record.table("steps")[3:]
    assert (summary["clock"], summary["tokens"]) == ("cuda", 10 * BATCH * REAL_TOKENS)
    assert [summary["phase_s"][phase]["p50"] for phase in ("forward", "backward")] == approx([0.03, 0.06], abs=0.004)
    assert steps[["lag_forward_s", "lag_backward_s"]].median().tolist() == approx([0.03, 0.09], abs=0.005)
    assert summary["memory"]["parameters_bytes"] == 4 * sum(weights.numel() for weights in net.parameters())


def test_manual_optimizations_queue_before_backward(gpu):
    class Manual(module_class()):
        def training_step(self, batch, batch_idx):
            self.manual_backward(self.net(**batch)["loss"])
            self.optimizers().step()
            gpu.cuda.synchronize()

    module = Manual(Plant(actions={"forward": lambda call: gpu.busy(0.03), "backward": lambda call: gpu.busy(0.06)}))
    module.automatic_optimization = False
    trainer = lightning_trainer([CofTimer()], 8, limit_val_batches=0, **gpu.trainer_options("lightning"))
    trainer.fit(module, loader(None, 8))
    assert load_run(".").table("steps")["lag_forward_s"].median() == approx(0.03, abs=0.005)


def test_memory_is_that_of_the_training_and_not_of_the_teardown(gpu):
    class Heavy(module_class()):
        def on_train_start(self):
            gpu.hold(self, 2 * GIB)

        def on_train_end(self):
            self.torchs = (gpu.cuda.memory_allocated(), gpu.cuda.max_memory_allocated(), gpu.cuda.memory_reserved())

    module = Heavy(Plant(actions={"forward": lambda call: gpu.allocate(GIB)}))
    trainer = lightning_trainer([CofMem()], 5, limit_val_batches=0, **gpu.trainer_options("lightning"))
    trainer.fit(module, loader(None, 5))
    memory = load_run(".").summary["memory"]
    assert gpu.cuda.memory_allocated() < GIB
    assert [memory[f"{name}_bytes"] for name in ("ma", "mm", "mr")] == approx(module.torchs, abs=MIB)
    assert memory["ma_bytes"] >= 2 * GIB


def test_the_clock_follows_the_training_to_another_stream(gpu):
    def forward():
        gpu.busy(0.02)

    recording = gpu.loop().steps(3, forward=forward, other=gpu.cuda.synchronize)
    with gpu.cuda.stream(gpu.cuda.Stream()):
        steps = recording.steps(6, forward=forward).finish().table("steps")
    assert steps["step_s"].isna().sum() == 1
    assert steps["forward_s"].dropna().tolist() == approx([0.02] * 8, rel=0.1)


def test_running_out_of_memory_saves_a_snapshot(gpu):
    too_much = {"forward": lambda call: call == 3 and gpu.allocate(2**45)}
    with pytest.raises(torch.cuda.OutOfMemoryError):
        gpu.train("lightning", [CofMem(snapshot_on_oom=True)], Plant(actions=too_much))
    summary = load_run(".").summary
    assert (summary["status"], summary["failure"]["step"], summary["failure"]["phase"]) == ("oom", 3, "forward")
    assert pickle.loads(Path("cof", summary["memory"]["snapshot"]).read_bytes())["segments"]


def test_an_allocator_without_a_history_costs_only_the_snapshot(gpu):
    if gpu.is_real:  # The allocator is chosen once in a process.
        code = """
import torch
from cofcallbacks import CofMem
from cofcallbacks.devices.cuda import CudaDevice
from support.records import Loop
held = torch.empty(2**27, dtype=torch.uint8, device="cuda")
Loop(CofMem(snapshot_on_oom=True), device=CudaDevice(0)).steps(3).recording.close()
"""
        python(code, env={"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"})
    else:
        gpu.cuda.backend = "cudaMallocAsync"
        gpu.cuda.allocate(128 * MIB)
        gpu.loop(CofMem(snapshot_on_oom=True)).steps(3).finish()
    summary = load_run(".").summary
    assert summary["memory"]["ma_bytes"] == 128 * MIB
    assert summary["unmeasured"]["memory.snapshot"] == "the cudaMallocAsync allocator keeps no history"


def test_torch_compile_with_cuda_graphs(gpu):
    from torch._dynamo.utils import counters

    counters.clear()
    how = {"mode": "reduce-overhead"} if gpu.is_real else {"backend": "eager"}
    model = torch.compile(torch.nn.Linear(64, 64, device=gpu.kind), **how)
    inputs = torch.randn(64, 64, device=gpu.kind)

    def forward():
        model.zero_grad()
        model(inputs).sum().backward()

    summary = gpu.loop(CofTimer(), CofMem()).steps(30, forward=forward).finish().summary
    assert (counters["inductor"]["cudagraph_skips"], counters["stats"]["unique_graphs"]) == (0, 1)
    assert (summary["steps"], "device_times" in summary["unmeasured"]) == (30, False)


@pytest.mark.parametrize("blocking", [False, True])
def test_every_collective_is_listed_though_the_ring_is_small(gpu, blocking):
    """NCCL on the real GPU, and gloo beside the simulated one. With a blocking wait, NCCL retires no record."""
    if blocking and not gpu.is_real:
        pytest.skip("gloo has no such mode")
    options = json.dumps(gpu.options["lightning"] | {"strategy": "ddp"})
    env = {"TORCH_NCCL_TRACE_BUFFER_SIZE": "30", "TORCH_NCCL_BLOCKING_WAIT": str(int(blocking))}
    job = ("lightning", "--callbacks", "CofComm", "--steps", 100, "--options", options)
    run(*torchrun(1), SCRIPT[1], *job, env=env)
    record = load_run(".")
    gradients = record.table("collectives").query("op == 'all_reduce' and phase == 'backward'")
    assert gradients.groupby("step")["bytes"].sum().tolist() == [4 * (16 * 8 + 8 * 16 + 16)] * 100
    assert record.table("steps")["profiled"].any() != gpu.is_real


def test_joules_agree_with_the_cards_counter(gpu, request):
    import pynvml

    if not gpu.is_real:
        request.getfixturevalue("nvml")
    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{gpu.cuda.get_device_properties(0).uuid}")
    recording = gpu.loop(CofEnergy())
    before_mj, until_s = pynvml.nvmlDeviceGetTotalEnergyConsumption(card), time.monotonic() + 3
    while time.monotonic() < until_s:
        recording.step(forward=lambda: gpu.busy(0.01), other=lambda: time.sleep(0.01))
    recording.recording.close()
    used_j = (pynvml.nvmlDeviceGetTotalEnergyConsumption(card) - before_mj) / 1000
    (found,) = load_run(".").summary["energy_devices"]
    assert (found["energy_j"], found["sensors_disagree"]) == (approx(used_j, rel=0.1), False)
