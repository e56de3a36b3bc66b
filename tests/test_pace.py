"""The time left, the recent speed and the loss."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import planted
from support.commands import scalars
from support.records import Loop
from support.simulated import Clock

from cofcallbacks import CofTimer, cofrecord, load_run
from cofcallbacks.recording.job import Job, Plan
from cofcallbacks.recording.pace import Pacer
from cofcallbacks.recording.recording import under_way
from cofcallbacks.recording.timeline import Timeline


def promised_ends(framework, steps, **options):
    """At each step, when the run said that it would end; and when it did."""
    clock, said = Clock(), []
    actions = {"forward": lambda call: said.append((clock(), under_way[-1].pacer.read()))}
    delays = {"data": 0.1, "forward": 1.0, "backward": 2.0, "validation": 1.0, "checkpoint": 6.0}
    planted.train(
        framework, [CofTimer(device=clock.device())], planted.Plant(clock.sleep, actions, **delays), steps, **options
    )
    return said, clock()


@pytest.mark.trainer
@pytest.mark.parametrize(
    "options",
    [{"validate_every": 3, "save_every": 7}, {"validate_every": 20, "accumulate": 2}, {"batches": 8, "save_every": 4}],
    ids=["often", "before the first validation", "epochs"],
)
def test_the_time_left_holds_from_a_fifth_of_the_way(framework, options):
    said, end_s = promised_ends(framework, 40, **options)
    assert {pace.total_steps for _, pace in said} == {40}
    for now_s, pace in said:
        if pace.steps_done >= 8:
            assert pace.eta_s == pytest.approx(end_s - now_s, rel=0.03, abs=0.3)


@pytest.mark.trainer
def test_after_a_resume_the_rates_and_the_time_left_are_of_this_call(framework):
    planted.train(framework, [], steps=20, batches=40, save_every=20)
    resume = "checkpoint-20" if framework == "transformers" else "saved/epoch=0-step=20.ckpt"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
        said, end_s = promised_ends(framework, 40, resume=resume)
    now_s, pace = said[5]
    assert (pace.steps_done, pace.total_steps, pace.samples_per_s) == (25, 40, pytest.approx(4 / 3.1))
    assert pace.eta_s == pytest.approx(end_s - now_s, rel=0.02)


@settings(max_examples=25)
@given(
    total=st.integers(50, 400),
    spans=st.dictionaries(
        st.sampled_from(["validation", "checkpoint"]), st.tuples(st.integers(1, 10), st.floats(0.1, 20)), max_size=2
    ),
)
def test_whatever_recurs_is_part_of_the_time_left(total, spans):
    clock, said = Clock(), []
    job = Job("torch", "fit", clock.device(), "", plan=Plan(total))
    line = Timeline(job.device, lambda entry: (pacer.add_span if entry.span else pacer.add_step)(entry))
    pacer = Pacer(job, line)
    for step in range(1, total + 1):
        line.work("forward")
        if step > total / 5 + 1:
            said.append((clock(), pacer.read().eta_s))
        clock.sleep(30 if step == 1 else 1)
        line.complete_step(step)
        for name in (name for name, (every, _) in spans.items() if step % every == 0):
            line.begin_span(name)
            clock.sleep(spans[name][1])
            line.end_span()
    assert [now_s + eta_s for now_s, eta_s in said] == pytest.approx([clock()] * len(said))


def test_a_trainer_whose_plan_cannot_be_read_costs_only_the_time_left(lenient):
    loop = Loop(CofTimer())
    loop.recording.learn_plan(lambda: 1 / 0)
    summary = loop.steps(5, forward=1.0).finish().summary
    assert (summary["steps"], summary["progress"]["total_steps"]) == (5, None)
    assert "ZeroDivisionError" in summary["unmeasured"]["progress.total_steps"]


def test_something_that_came_once_is_soon_not_expected_again():
    loop = Loop(CofTimer(), plan=Plan(100)).steps(10, forward=1.0)
    loop.span("checkpoint", 50.0)
    assert loop.steps(20, forward=1.0).recording.pacer.read().eta_s == pytest.approx(70)
    assert loop.steps(71, forward=1.0).recording.pacer.read().total_steps is None
    loop.finish()


@pytest.mark.trainer
def test_lightnings_time_limit_bounds_the_time_left():
    said = []
    plant = planted.Plant(actions={"forward": lambda call: said.append(under_way[-1].pacer.read().eta_s)})

    def stop(call):
        trainer.should_stop = call == 3

    plant.actions["other"] = stop
    trainer = planted.lightning_trainer([CofTimer()], max_time="00:02:00:00", limit_val_batches=0)
    trainer.fit(planted.module_class()(plant), planted.loader(None, 5))
    assert said == pytest.approx([7200] * 3, abs=100)


def train(losses, scaler=None, **options):
    clock, weight = Clock(), torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(weight.parameters(), lr=0.0)
    with cofrecord(callbacks=[CofTimer(device=clock.device())], folder="cof", **options):
        for value in losses:
            loss = weight(torch.zeros(1)).sum() * 0 + value
            clock.sleep(1.0)
            (scaler.scale(loss) if scaler else loss).backward()
            optimizer.step()
    return load_run("cof")


def test_a_loops_loss_is_without_the_scalers_factor_and_its_time_left_goes_to_the_loggers():
    run = train([2.5] * 120, torch.amp.GradScaler("cpu"), total_steps=120)
    assert set(run.table("steps")["loss"]) == {2.5}
    assert run.summary["progress"] == {
        "step": 120,
        "total_steps": 120,
        "eta_s": None,
        "step_s": pytest.approx(1.0),
        "loss": 2.5,
        "samples_per_s": None,
        "tokens_per_s": None,
    }
    assert scalars("cof")["cof_speed/eta_s"][50] == pytest.approx(70, abs=2)


def test_a_resumed_loop_counts_the_jobs_steps():
    run = train([1.0] * 70, total_steps=100, steps_done=30)
    assert (run.summary["progress"]["step"], run.summary["progress"]["total_steps"]) == (100, 100)
    assert list(scalars("cof")["cof_speed/eta_s"].values()) == pytest.approx([20, 0], abs=2)


@pytest.mark.trainer
def test_the_loss_of_a_step_is_that_of_all_its_batches(framework):
    trainer, _ = planted.train(framework, [CofTimer()], steps=3, accumulate=2)
    losses = load_run(".").table("steps")["loss"]
    if framework == "lightning":
        assert list(losses) == pytest.approx([math.log(16)] * 3, rel=0.15)
    else:
        assert losses.mean() == pytest.approx(trainer.state.log_history[-1]["train_loss"])


def test_a_loss_that_stays_infinite_is_printed_once_and_one_that_recovers_never(caplog):
    run = train([1.0, math.inf, math.nan, 1.0, 1.0, *[math.nan] * 10])
    assert [line for line in caplog.messages if "finite" in line] == [
        "cofcallbacks: the loss has not been finite since step 6. Training goes on."
    ]
    assert run.summary["progress"]["loss"] == "nan"
