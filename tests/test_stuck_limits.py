"""When a rank counts as stuck, on a clock that the test moves."""

import threading
import time

import pytest
import torch
from support import planted
from support.commands import wait_until
from support.records import Loop
from support.simulated import Clock, Gpu

from cofcallbacks import CofTimer, load_run
from cofcallbacks.recording.recording import under_way
from cofcallbacks.recording.watchdog import Watchdog


@pytest.fixture(autouse=True)
def looks_only_when_told(monkeypatch):
    monkeypatch.setattr(Watchdog, "_look", lambda self, paused_s: None)


def idle(clock, seconds, paused_s=0.0):
    """Lets the time pass between two of the watchdog's looks, and says whether the rank is then overdue."""
    recording, started, done = under_way[-1], threading.Lock(), threading.Lock()

    def look():
        with started:
            time.sleep(0.01)
            recording.look(0.0, True)
            clock.sleep(seconds)
            recording.look(paused_s, True)
            recording.look(0.0, True)
        done.release()

    started.acquire(), done.acquire()
    threading.Thread(target=look).start()
    started.release(), done.acquire()
    return recording.vigil.beat().wait is not None


def limit_in(loop, phase):
    (loop.timeline.begin_span if phase in ("checkpoint", "validation") else loop.timeline.work)(phase)
    loop.clock.sleep(0.001)
    loop.timeline.cut()
    return loop.recording.vigil.beat().limit_s


def test_30_s_and_ten_times_the_longest_and_ten_minutes_for_a_first_time(caplog):
    loop = Loop(CofTimer())
    assert limit_in(loop, "forward") == 600
    loop.steps(2, forward=0.1)
    loop.step(forward=0.1, data=lambda: idle(loop.clock, 8))
    loop.step(data=0.1, forward=lambda: idle(loop.clock, 0))
    assert [limit_in(loop, phase) for phase in ("data", "forward", "checkpoint")] == [80, 30, 600]
    assert not idle(loop.clock, 599)
    loop.timeline.end_span()
    loop.step(data=0.1, forward=lambda: idle(loop.clock, 0))
    assert limit_in(loop, "checkpoint") == pytest.approx(5990)
    loop.timeline.end_span()
    limit_in(loop, "backward")
    assert not idle(loop.clock, 29) and "stuck" not in caplog.text
    assert idle(loop.clock, 2) and idle(loop.clock, 100)
    assert caplog.text.count("been stuck") == 1 and "in step 6 (backward)" in caplog.text
    loop.finish()


def test_the_time_of_an_unfinished_step_belongs_to_its_phase():
    loop = Loop(CofTimer()).steps(10, data=0.1, forward=0.3)
    loop.timeline.work("data")
    assert idle(loop.clock, 100)
    summary = wait_until(lambda: (found := load_run("cof").summary)["live"] == "stuck" and found)
    assert (summary["time_s"]["data"], summary["time_s"]["other"]) == (pytest.approx(101), pytest.approx(0, abs=1e-3))
    assert (summary["now"][0]["since_s"], summary["progress"]["step"]) == (100, 10)
    assert summary["findings"][0]["figures"]["stuck_s"] == pytest.approx(100, abs=3)
    loop.finish()


def test_a_process_that_was_suspended_as_a_whole_is_not_stuck():
    loop = Loop(CofTimer()).steps(3, forward=0.1)
    loop.timeline.work("forward")
    assert not idle(loop.clock, 3600, paused_s=3590)
    assert idle(loop.clock, 21)
    loop.finish()


def test_stuck_after_s_scales_both_limits_and_the_variable_wins(monkeypatch):
    loop = Loop(CofTimer(stuck_after_s=3))
    assert (limit_in(loop, "data"), limit_in(loop.steps(2), "data")) == (60, 3)
    loop.finish()
    monkeypatch.setenv("COF_STUCK_AFTER_S", "900")
    loop = Loop(CofTimer(stuck_after_s=3))
    assert (limit_in(loop, "data"), limit_in(loop.steps(2), "data")) == (900, 900)
    loop.finish()
    for bad in (0, -1, "30", True, float("nan")):
        with pytest.raises(ValueError, match="stuck_after_s must be a positive number of seconds"):
            CofTimer(stuck_after_s=bad)


def test_the_steps_that_a_gpu_finished_before_it_hung_are_written():
    gpu = Gpu()
    loop = Loop(CofTimer(), device=gpu.device())
    loop.steps(6, forward=lambda: gpu.launch(1.0, 0.001))
    loop.steps(2, forward=lambda: gpu.launch(1e6, 0.001))
    assert idle(loop.clock, 40)
    summary = wait_until(lambda: (found := load_run("cof").summary)["live"] == "stuck" and found["steps"] and found)
    assert (summary["steps"], summary["complete"], gpu.waits) == (6, True, 0)
    assert list(load_run("cof").table("steps")["forward_s"]) == pytest.approx([1.0] * 6)
    assert loop.finish().summary["steps"] == 8


@pytest.mark.trainer
def test_a_long_validation_and_a_first_checkpoint_are_no_hang_and_a_callback_is(framework, caplog):
    clock, overdue = Clock(), {}

    def passing(phase, seconds):
        return lambda call: overdue.setdefault(phase, []).append(idle(clock, seconds(call)))

    actions = {
        "validation": passing("validation", lambda call: 25),
        "checkpoint": passing("checkpoint", lambda call: 500),
    }
    actions["other"] = passing("other", lambda call: 40 * (call == 5))
    plant = planted.Plant(clock.sleep, actions, forward=0.1, data=0.1)
    planted.train(framework, [CofTimer(device=clock.device())], plant, 6, validate_every=2, save_every=3)
    assert overdue == {"validation": [False] * 6, "checkpoint": [False] * 2, "other": [False] * 4 + [True, False]}
    assert caplog.text.count("been stuck") == 1
    assert load_run(".").table("waits")[["step", "phase", "duration_s"]].to_numpy().tolist() == [[5, "other", 40]]


def test_the_scripts_own_work_between_epochs_and_after_a_save_gets_ten_minutes():
    loop = Loop(CofTimer()).steps(3, forward=0.1)
    assert loop.recording.vigil.beat().limit_s == 30
    loop.span("checkpoint", 1.0)
    assert loop.recording.vigil.beat().limit_s == 600
    assert loop.steps(1, forward=0.1).recording.vigil.beat().limit_s == 30

    def on_train_epoch_end():
        return idle(loop.clock, 500)

    assert not on_train_epoch_end()
    loop.finish()


def test_a_compile_in_the_middle_of_a_run_gets_ten_minutes():
    loop, overdue = Loop(CofTimer()).steps(3, forward=0.1), []

    def backend(graph, inputs):
        overdue.extend([idle(loop.clock, 590), idle(loop.clock, 20)])
        return graph

    loop.step(forward=lambda: torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1)))
    loop.step(data=0.1, forward=lambda: idle(loop.clock, 0))
    assert (overdue, limit_in(loop, "forward")) == ([False, True], 30)
    loop.finish()
