"""The time line's own logic, on the host's clock and on a simulated GPU."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from support.planted import Plant, train
from support.records import Loop
from support.simulated import Clock, Gpu

from cofcallbacks import CofMem, CofTimer, load_run
from cofcallbacks.devices.base import Device
from cofcallbacks.recording import device_clock
from cofcallbacks.recording.timeline import Timeline

IN_STEP = st.sampled_from(["data", "h2d", "forward", "backward", "optimizer", "other"])
CALLS = st.one_of(
    st.tuples(st.sampled_from(["work", "enter"]), IN_STEP),
    st.tuples(st.just("begin_span"), st.sampled_from(["validation", "checkpoint"])),
    st.tuples(st.sampled_from(["end_span", "idle"])),
    st.tuples(st.just("complete_step"), st.just(0)),
    st.tuples(st.just("add_batch"), st.just((1, None, None))),
)
SECONDS = st.floats(0, 2)


@given(st.lists(st.tuples(CALLS, SECONDS, SECONDS), max_size=60), st.booleans(), st.booleans())
def test_any_order_of_calls_gives_every_second_one_owner(calls, on_gpu, watched):
    gpu, entries = Gpu(queue_size=8), []
    timeline = Timeline(gpu.device() if on_gpu else gpu.clock.device(), entries.append)
    if watched:
        timeline.watchers = (lambda ended, entering: gpu.clock.sleep(0.001),)
    for (name, *arguments), host_s, device_s in calls:
        getattr(timeline, name)(*arguments)
        gpu.launch(device_s if on_gpu else 0, host_s)
    timeline.finish()

    assert len(set(map(id, entries))) == len(entries)
    for clock in ["host_s", "device_s"] if on_gpu else ["host_s"]:
        times_s = [time_s for entry in entries for time_s in getattr(entry, clock).values()]
        assert min(times_s) >= 0
        assert sum(times_s) == approx(gpu.clock() - 1000, abs=1e-4)
    assert [entry.step for entry in entries if entry.span is None] == list(range(1, timeline.steps_done + 1))


@pytest.mark.trainer
def test_a_busy_gpu_does_not_starve_while_the_host_loads(framework):
    gpu = Gpu()
    waits_in_steps = []
    actions = {"forward": lambda call: gpu.launch(0.05, 0.005), "other": lambda call: waits_in_steps.append(gpu.waits)}
    train(framework, [CofTimer(device=gpu.device()), CofMem()], Plant(gpu.clock.sleep, actions, data=0.02), steps=30)

    run = load_run(".")
    steps, summary = run.table("steps")[2:-1], run.summary
    assert steps["data_s"].max() == 0
    assert steps["host_data_s"].tolist() == approx([0.02] * 27)
    assert steps["forward_s"].tolist() == approx([0.05] * 27)
    assert steps["host_forward_s"].tolist() == approx([0.005] * 27)
    assert (summary["clock"], summary["wall_s"]) == ("cuda", approx(gpu.clock() - 1000))
    assert (max(waits_in_steps), gpu.waits) == (0, 1)
    assert summary["findings"] == []


def test_a_slow_loader_starves_the_gpu_for_the_difference():
    gpu = Gpu()
    run = Loop(device=gpu.device()).steps(10, data=0.08, forward=lambda: gpu.launch(0.05, 0.005)).finish()
    assert run.table("steps")["data_s"][1:].tolist() == approx([0.035] * 9)
    assert run.table("steps")["lag_forward_s"].tolist() == approx([0.045] * 10)


def test_a_full_queue_blocks_the_host_but_the_lag_shows_it():
    gpu = Gpu(queue_size=20)
    steps = Loop(device=gpu.device()).steps(40, forward=lambda: gpu.launch(0.05, 0.001)).finish().table("steps")[20:-1]
    assert steps["host_step_s"].mean() == approx(0.05)
    assert steps["lag_forward_s"].min() > 0.1


def test_a_drifting_device_clock_builds_up_no_lag():
    gpu = Gpu()
    gpu.drift = 1.001
    steps = Loop(device=gpu.device()).steps(2000, forward=lambda: gpu.launch(0, 0.01)).finish().table("steps")
    assert steps["lag_forward_s"].max() < 1e-4


@pytest.mark.parametrize("hung", [False, True])
def test_live_events_stay_bounded_over_100_000_steps(hung):
    gpu, delivered = Gpu(queue_size=64), [0, 0]
    gpu.hung = hung

    def deliver(entry):
        delivered[entry.lost] += entry.span is None

    timeline = Timeline(gpu.device(), deliver)
    for step in range(100_000):
        timeline.work("data")
        timeline.enter("forward")
        gpu.launch(0.002, 0.001)
        timeline.complete_step(step)
    assert gpu.events_made == device_clock.EVENTS_MOST if hung else gpu.events_made < 80
    assert sum(delivered) > 100_000 - device_clock.EVENTS_MOST
    timeline.finish(healthy=not hung)
    assert delivered == ([0, 100_000] if hung else [100_000, 0])


def test_an_empty_pool_gives_null_device_times_and_the_totals_still_add_up(monkeypatch):
    monkeypatch.setattr(device_clock, "EVENTS_MOST", 30)
    gpu = Gpu()
    run = Loop(device=gpu.device()).steps(50, forward=lambda: gpu.launch(0.05, 0.02)).finish()
    steps = run.table("steps")
    assert 0 < steps["step_s"].isna().sum() < 50
    assert steps["forward_s"].dropna().tolist() == approx([0.05] * steps["step_s"].count())
    assert steps["host_forward_s"].tolist() == approx([0.02] * 50)
    assert run.summary["wall_s"] == approx(gpu.clock() - 1000)
    assert "got no events" in run.summary["unmeasured"]["device_times"]


def test_no_event_is_touched_during_a_graph_capture():
    gpu = Gpu()
    loop = Loop(device=gpu.device()).steps(3, forward=0.01)
    loop.step(forward=lambda: setattr(gpu, "capturing", True), optimizer=lambda: setattr(gpu, "capturing", False))
    steps = loop.steps(3, forward=0.01).finish().table("steps")
    assert steps["step_s"].isna().tolist() == [False] * 3 + [True] + [False] * 3


def test_times_stay_exact_after_a_day():
    gpu = Gpu()
    loop = Loop(device=gpu.device())
    loop.span("validation", 86_400)
    steps = loop.steps(5, forward=lambda: gpu.launch(0.001234)).finish().table("steps")
    assert steps["forward_s"].tolist() == approx([0.001234] * 5, abs=1e-7)


def test_a_count_on_the_device_is_read_only_once_its_step_is_done():
    gpu = Gpu()
    loop = Loop(device=gpu.device())

    class Count:
        def __init__(self):
            self.ready_s = gpu.launch(0.05)

        def __int__(self):
            assert gpu.clock() >= self.ready_s
            return 24

    for step in range(1, 6):
        loop.timeline.work("forward")
        loop.timeline.add_batch((4, Count(), 32), on_device=True)
        loop.timeline.complete_step(step)
    assert loop.finish().summary["tokens"] == 120


def test_another_accelerator_gets_host_times_that_say_so():
    summary = Loop(CofMem(), device=Device(Clock(), "mps")).steps(60, data=0.05).finish().summary
    assert "host's time" in summary["unmeasured"]["device_times"]
    assert (summary["peak_memory_bytes"], summary["findings"]) == (None, [])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: CofTimer(count_samples=3), "count_samples must be a function"),
        (lambda: CofTimer(flops_per_step="lots"), "flops_per_step"),
        (lambda: CofTimer(peak_flops=989), "989e12"),
        (lambda: CofMem(reset_peak="yes"), "True or False"),
        (lambda: CofMem(device="cuda:0"), "Leave it out"),
    ],
)
def test_bad_arguments_raise_at_construction(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
