"""Each planted fault must be the first finding, and a healthy run must have none."""

import gc
import itertools
import random
import time

import pytest
import torch
from pytest import approx
from support.planted import Plant, train
from support.records import Loop
from support.simulated import Clock, Gpu

from cofcallbacks import CofEnergy, CofMem, CofTimer, load_run
from cofcallbacks.schema import GIB, MIB
from cofcallbacks.schema.facts import GpuActivity, ProfileFacts

HEALTHY = {"data": 0.001, "forward": 0.02, "backward": 0.04, "optimizer": 0.005}


def trained(framework, plant_for, steps=40, **options):
    clock = Clock()
    train(framework, [CofTimer(device=clock.device()), CofMem()], plant_for(clock), steps, **options)
    return load_run(".").summary


def kinds(summary):
    return [finding["kind"] for finding in summary["findings"]]


@pytest.mark.trainer
@pytest.mark.parametrize(
    ("kind", "delay", "lightning_says", "transformers_says"),
    [
        ("input", {"data": 0.08}, "`num_workers` is 0", "`dataloader_num_workers` is 0"),
        ("validation", {"validation": 1.0}, "`val_check_interval` (now 10)", "`eval_steps` (now 10)"),
        ("checkpoint", {"checkpoint": 1.5}, "`every_n_train_steps`", "`save_steps` (now 20)"),
    ],
)
def test_a_wait_is_found_and_its_speedup_is_what_removing_it_gives(
    framework, kind, delay, lightning_says, transformers_says
):
    often = {"validate_every": 10, "save_every": 20}
    slow = trained(framework, lambda clock: Plant(clock.sleep, **HEALTHY | delay), **often)
    mended = trained(framework, lambda clock: Plant(clock.sleep, **HEALTHY), **often)
    assert (kinds(slow), kinds(mended)) == ([kind], [])
    assert slow["findings"][0]["speedup"] == approx(slow["wall_s"] / mended["wall_s"], rel=0.05)
    assert (lightning_says if framework == "lightning" else transformers_says) in slow["findings"][0]["advice"]


@pytest.mark.trainer
def test_a_host_leak(framework):
    gc.collect()  # Or the heap may lose earlier tests' garbage meanwhile.
    kept = []
    leak = {"forward": lambda call: kept.append(torch.ones(MIB))}
    summary = trained(framework, lambda clock: Plant(clock.sleep, leak, **HEALTHY), steps=60)
    assert kinds(summary) == ["memory_leak"]
    assert float(summary["findings"][0]["evidence"].split()[4]) == approx(4, rel=0.05)


@pytest.mark.trainer
def test_a_stall(framework):
    def plant(clock):
        return Plant(clock.sleep, {"forward": lambda call: clock.sleep(2 * (call == 17))}, **HEALTHY)

    (finding,) = trained(framework, plant)["findings"]
    assert (finding["kind"], finding["speedup"]) == ("stall", approx((2 + 40 * 0.066) / (40 * 0.066), abs=0.01))
    assert "in the forward phase. Step 17 took 2.07 s" in finding["evidence"]


@pytest.mark.trainer
def test_the_loaders_restart_is_a_stall_and_not_slow_input(framework):
    def plant(clock):
        return Plant(clock.sleep, {"data": lambda call: clock.sleep(1 * (call % 10 == 1))}, **HEALTHY)

    (finding,) = trained(framework, plant, batches=10)["findings"]
    assert "the loader's restart" in finding["evidence"]
    assert "persistent_workers" not in finding["advice"]  # torch refuses it where there are no workers.


@pytest.mark.trainer
def test_a_tiny_run_on_the_real_clock_has_none_and_says_so(framework, capfd, no_collections):
    train(framework, [CofTimer(), CofMem()], steps=12, validate_every=4, save_every=6)
    assert load_run(".").summary["findings"] == []
    assert "No findings" in capfd.readouterr().err


@pytest.mark.parametrize("seed", range(5))
def test_noise_is_no_finding(seed):
    noise, loop = random.Random(seed), Loop(CofTimer())
    for _ in range(500):
        loop.step(**{phase: time_s * noise.lognormvariate(0, 0.3) for phase, time_s in HEALTHY.items()})
    assert loop.finish().summary["findings"] == []


def test_garbage_collection_is_named(monkeypatch):
    loop = Loop(CofTimer()).steps(20, **HEALTHY)

    def pause(stage, info):
        loop.clock.sleep(1.0 * (stage == "start"))

    def collect():
        gc.callbacks.append(pause)
        gc.collect(0)
        gc.callbacks.remove(pause)

    with monkeypatch.context() as patch:
        patch.setattr(time, "perf_counter", loop.clock)
        loop.step(forward=collect)
    (finding,) = loop.steps(20, **HEALTHY).finish().summary["findings"]
    assert "in garbage collection" in finding["evidence"]


def test_a_recompile_is_named():
    torch._dynamo.reset()
    double, loop = torch.compile(lambda x: 2 * x, backend="eager", dynamic=False), Loop(CofTimer())
    for step in range(1, 31):
        size = 1 + (step >= 20)
        loop.step(forward=lambda size=size: double(torch.ones(size)), backward=3 if step in (1, 20) else 0.05)
    (finding,) = loop.finish().summary["findings"]
    assert "1 of 30 steps lost 2.95 s in a recompile" in finding["evidence"]


@pytest.mark.parametrize("work_grows", [False, True])
def test_a_slowdown_is_not_confused_with_longer_batches(work_grows):
    loop = Loop()
    for step in range(100):
        tokens = 100 + 2 * step * work_grows
        loop.step((4, tokens, tokens), forward=0.05 + step / 1000)
    summary = loop.finish().summary
    assert kinds(summary) == ([] if work_grows else ["slowdown"])
    assert work_grows or summary["wall_s"] / 5 <= summary["findings"][0]["speedup"] <= 2.4


def test_padding():
    (finding,) = Loop().steps(20, counts=(4, 25, 100), forward=0.1).finish().summary["findings"]
    assert (finding["kind"], finding["speedup"]) == ("padding", 4)


def test_the_worst_comes_first():
    loop = Loop().steps(40, data=0.05, forward=0.05)
    loop.span("validation", 10)
    loop.span("checkpoint", 5)
    assert kinds(loop.finish().summary) == ["validation", "checkpoint", "input"]


def on_gpu(gpu, *callbacks, steps=100, **work):
    busy = {"forward": lambda: gpu.launch(0.02, 0.002), "backward": lambda: gpu.launch(0.04, 0.002)}
    return Loop(*callbacks, device=gpu.device()).steps(steps, **busy | work)


@pytest.fixture
def steady_host(monkeypatch):
    """The test process's own growth is not what these are about."""
    monkeypatch.setattr("psutil.Process.memory_info", lambda self: type("Info", (), {"rss": GIB}))


def test_a_device_leak_gives_the_steps_left(steady_host):
    gpu = Gpu(total_bytes=10 * GIB)
    (finding,) = on_gpu(gpu, CofMem(), optimizer=lambda: gpu.allocate(10 * MIB)).finish().summary["findings"]
    assert (
        finding["evidence"] == "Device memory grows by 10 MiB a step. At that rate the 10.00 GiB last 925 more steps."
    )


def test_a_cache_that_fills_once_is_no_leak(steady_host):
    gpu, step = Gpu(), itertools.count()
    loop = on_gpu(gpu, CofMem(), optimizer=lambda: gpu.allocate(50 * MIB * (next(step) < 50)))
    assert loop.finish().summary["findings"] == []


@pytest.mark.parametrize(
    ("state", "evidence"),
    [({"peak": 76 * GIB}, "is 95% of"), ({"retries": 5}, "5 times"), ({"reserved": 30 * GIB}, "20.00 GiB of the")],
)
def test_memory_pressure(steady_host, state, evidence):
    gpu = Gpu()
    gpu.allocate(10 * GIB)
    (finding,) = on_gpu(gpu, CofMem(), optimizer=lambda: vars(gpu).update(state)).finish().summary["findings"]
    assert (finding["kind"], evidence in finding["evidence"]) == ("memory_pressure", True)


def test_launch_bound_is_told_from_a_full_queue():
    starved, blocked = Gpu(), Gpu(queue_size=16)
    passes = dict.fromkeys(("forward", "backward"), lambda: starved.launch(0.005, 0.08))
    assert kinds(on_gpu(starved, **passes).finish().summary) == ["launch_bound"]
    assert kinds(on_gpu(blocked).finish().summary) == []


@pytest.mark.parametrize(("overlap", "speedups"), [(0.2, [1.67]), (0.9, [])])
def test_communication_that_is_not_hidden(overlap, speedups):
    loop = on_gpu(Gpu())
    loop.recording.record.publish(ProfileFacts(gpu=GpuActivity(1.0, 0.0, 0.6, 0.5, overlap)))
    findings = loop.finish().summary["findings"]
    assert [(each["kind"], each["speedup"]) for each in findings] == [("communication", each) for each in speedups]


def test_throttling(nvml):
    nvml.set(throttle=0x40, clock_mhz=990)
    loop = on_gpu(Gpu(), CofEnergy(), steps=70)
    time.sleep(4.2)
    (finding,) = loop.finish().summary["findings"]
    assert (finding["kind"], finding["advice"]) == ("throttled", "Check its cooling.")
    assert "990 of 1980 MHz" in finding["evidence"]


def test_a_slow_hook_between_epochs():
    loop = Loop().steps(20, forward=0.05)
    loop.span("other", 4)
    (finding,) = loop.finish().summary["findings"]
    assert (finding["kind"], finding["speedup"], "between or after epochs" in finding["evidence"]) == ("other", 5, True)


def test_very_short_epochs_want_lasting_workers_and_not_more():
    loop = Loop(settings={"num_workers": 2})

    def restart():
        loop.timeline.entry.notes["epoch_start"] = True
        loop.clock.sleep(0.2)

    for _ in range(20):
        loop.steps(1, data=restart, forward=0.01).steps(1, forward=0.01)
    assert "`persistent_workers`" in loop.finish().summary["findings"][0]["advice"]


def test_more_workers_come_with_a_warning_for_an_iterable_dataset():
    loop = Loop(settings={"num_workers": 0, "iterable_dataset": True}).steps(20, data=0.1)
    assert "shards itself by worker" in loop.finish().summary["findings"][0]["advice"]


@pytest.mark.parametrize(("later_s", "kinds"), [(0.1, []), (3.0, ["validation"])])
def test_compiling_in_the_first_validation_is_no_reason_to_validate_less(later_s, kinds):
    loop = Loop(CofTimer())
    loop.span("validation", lambda: (loop.clock.sleep(20), loop.timeline.entry.notes.update(compiled=True)))
    for _ in range(4):
        loop.steps(20, forward=0.1).span("validation", later_s)
    assert [finding["kind"] for finding in loop.finish().summary["findings"]] == kinds
