import gc

import pytest
import torch
from pytest import approx
from support.commands import python
from support.planted import Plant, train
from support.records import Loop
from support.simulated import Gpu

from cofcallbacks import CofMem, load_run
from cofcallbacks.devices import host_memory
from cofcallbacks.devices.base import Device
from cofcallbacks.probes.memory_split import gradient_bytes, state_bytes
from cofcallbacks.schema import GIB, MIB

PARAMETER_BYTES = 4 * (16 * 8 + 8 * 16 + 16)


def spike(gpu, size_bytes):
    """Allocated and freed between two boundaries."""
    return lambda: (gpu.allocate(size_bytes), gpu.allocate(-size_bytes))


def recorded_alone(code):
    """In a process of its own. Here a tensor could get pages that an earlier test has freed, and left resident."""
    python(f"import torch\nfrom cofcallbacks import CofMem\nfrom support.records import Loop\nMIB = {MIB}\n{code}")
    return load_run("cof")


@pytest.mark.trainer
def test_a_128_mib_activation_shows_in_mm_and_in_the_split(framework):
    gc.collect()  # Or the heap may lose earlier tests' garbage meanwhile.
    held = []
    actions = {"forward": lambda call: held.append(torch.ones(32 * MIB)), "backward": lambda call: held.clear()}
    train(framework, [CofMem(device=Device())], Plant(actions=actions))  # A new device owns the peak that it finds.
    run = load_run(".")
    memory = run.summary["memory"]
    assert memory["mm_bytes"] - memory["ma_bytes"] == approx(128 * MIB, abs=8 * MIB)
    assert memory["activations_bytes"] == approx(128 * MIB, abs=2 * MIB)
    assert (memory["source"], memory["peak_phase"]) == ("mallinfo2", "forward")
    assert (memory["parameters_bytes"], memory["gradients_bytes"]) == (PARAMETER_BYTES, PARAMETER_BYTES)
    assert memory["optimizer_bytes"] == 2 * PARAMETER_BYTES + 3 * 4  # Two moments, and a step count for each tensor.
    assert run.summary["peak_memory_bytes"] >= run.table("memory")["rss_bytes"].max() - 2 * MIB


def test_the_phase_that_set_the_peak_is_named_without_a_reset():
    gpu = Gpu()
    gpu.allocate(GIB)
    loop = Loop(CofMem(), device=gpu.device()).steps(20, forward=spike(gpu, GIB), backward=spike(gpu, 3 * GIB))
    summary = loop.finish().summary
    assert (summary["peak_memory_bytes"], gpu.resets) == (4 * GIB, 0)
    assert (summary["memory"]["peak_phase"], summary["memory"]["peak_step"]) == ("backward", 1)
    assert loop.points[-1][1] == {"cof_memory/MA_gib": 1, "cof_memory/MM_gib": 4, "cof_memory/MR_gib": 4}


def test_a_peak_in_validation_is_named_and_one_between_samples_is_not_guessed():
    gpu = Gpu()
    loop = Loop(CofMem(), device=gpu.device()).steps(15, forward=spike(gpu, GIB))
    loop.span("validation", spike(gpu, 2 * GIB))
    assert loop.steps(3).finish().summary["memory"]["peak_phase"] == "validation"

    loop = Loop(CofMem(), device=gpu.device()).steps(14).steps(1, forward=spike(gpu, 5 * GIB)).steps(10)
    summary = loop.finish().summary
    assert (summary["peak_memory_bytes"], summary["memory"]["peak_phase"]) == (5 * GIB, None)
    assert "not sampled" in summary["unmeasured"]["memory.peak_phase"]


def test_a_leak_between_samples_is_not_put_down_to_other():
    gc.collect()
    kept = []
    summary = Loop(CofMem()).steps(35, forward=lambda: kept.append(torch.empty(MIB))).finish().summary
    assert summary["memory"]["mm_bytes"] > 140 * MIB
    assert summary["memory"]["peak_phase"] is None


@pytest.mark.parametrize(("earlier_peak_mib", "phase"), [(0, "validation"), (512, None)])
def test_an_evaluation_that_sets_the_hosts_peak_and_frees_it_again(earlier_peak_mib, phase):
    run = recorded_alone(f"""
torch.ones({earlier_peak_mib} * MIB, dtype=torch.uint8)
held = []
loop = Loop(CofMem()).steps(5, forward=lambda: held.append(torch.ones(10 * MIB)), backward=held.clear)
loop.span("validation", lambda: torch.ones(64 * MIB))
loop.steps(5).recording.close()
""")
    assert run.summary["memory"]["peak_phase"] == phase


def test_somebody_elses_reset_does_not_lower_mm():
    gpu = Gpu()
    loop = Loop(CofMem(), device=gpu.device()).steps(1, forward=spike(gpu, 3 * GIB))
    run = loop.steps(30, forward=spike(gpu, GIB), other=gpu.reset_peak_memory_stats).finish()
    assert run.table("memory")["mm_bytes"].is_monotonic_increasing
    assert run.summary["peak_memory_bytes"] == 3 * GIB


def test_a_second_fit_below_the_inherited_peak_has_none_unless_it_resets():
    gpu = Gpu()
    device = gpu.device()

    def peak_of(callback, size_bytes):
        return Loop(callback, device=device).steps(5, forward=spike(gpu, size_bytes)).finish().summary

    assert peak_of(CofMem(), 3 * GIB)["peak_memory_bytes"] == 3 * GIB
    second = peak_of(CofMem(), GIB)
    assert second["peak_memory_bytes"] is None
    assert "reset_peak=True" in second["unmeasured"]["peak_memory_bytes"]
    assert peak_of(CofMem(reset_peak=True), GIB)["peak_memory_bytes"] == GIB


def test_resets_give_each_phase_its_own_peak():
    gpu = Gpu()
    loop = Loop(CofMem(reset_peak=True), device=gpu.device())
    samples = loop.steps(12, forward=spike(gpu, 3 * GIB), backward=spike(gpu, GIB)).finish().table("memory")
    peaks = samples.groupby("phase")["phase_peak_bytes"].max()
    assert (peaks["forward"], peaks["backward"], peaks["optimizer"]) == (3 * GIB, GIB, 0)


def test_resets_on_the_host_see_a_tensor_that_is_freed_within_its_phase():
    run = recorded_alone("Loop(CofMem(reset_peak=True)).steps(2, forward=lambda: torch.ones(32 * MIB).sum()).finish()")
    peaks = run.table("memory").groupby("phase")["phase_peak_bytes"].max()
    assert peaks["forward"] - peaks["backward"] == approx(128 * MIB, abs=16 * MIB)


@pytest.mark.parametrize(("step_s", "spacing"), [(0.02, 10), (0.001, 100)])
def test_samples_thin_out_but_a_leak_shows_within_100_steps(step_s, spacing):
    samples = Loop(CofMem()).steps(1000, forward=step_s).finish().table("memory")
    assert len(samples) < 200
    resting = set(samples.query("resting == True")["step"])
    assert set(range(10, 100, 10)) <= resting
    assert sorted(resting & set(range(610, 701))) == list(range(600 + spacing, 701, spacing))


def test_without_mallinfo2_ma_is_the_resident_size(monkeypatch):
    monkeypatch.setattr(host_memory, "_heap_reader", lambda: None)
    samples = Loop(CofMem()).steps(2).finish().table("memory")
    assert set(samples["source"]) == {"rss"}
    assert samples["ma_bytes"].equals(samples["rss_bytes"])


def test_tied_weights_count_once_and_sparse_gradients_count():
    embedding, head = torch.nn.Embedding(10, 4, sparse=True), torch.nn.Linear(4, 10, bias=False)
    head.weight = torch.nn.Parameter(embedding.weight.data)
    embedding(torch.tensor([1, 1, 2])).sum().backward()
    model = torch.nn.ModuleList([embedding, head, torch.nn.LazyLinear(3)])
    split = state_bytes("cpu", model, [None]) | gradient_bytes("cpu", model)
    assert (split["parameters_bytes"], split["optimizer_bytes"]) == (160, 0)
    assert 0 < split["gradients_bytes"] <= 48


@pytest.mark.recent_torch
def test_a_module_that_fsdp_leaves_gathered_counts_as_its_shards():
    """This also fails when one of FSDP2's private names moves."""
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2,))
        net = torch.nn.Sequential(torch.nn.Linear(8, 8, bias=False), torch.nn.Linear(8, 4, bias=False))
        fully_shard(net[0], mesh=mesh)
        fully_shard(net, mesh=mesh)
        before = state_bytes("cpu", net, [])
        with torch.no_grad():
            net(torch.ones(1, 8))
        assert before["parameters_bytes"] == state_bytes("cpu", net, [])["parameters_bytes"] == 4 * (64 + 32) // 2
        assert not hasattr(net[1].weight, "to_local"), "the root is no longer left gathered"
    finally:
        torch.distributed.destroy_process_group()
