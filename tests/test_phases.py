"""Real trainers on an injected clock: each planted delay must land in its own phase, exactly."""

import copy
import pickle

import pytest
import torch
from pytest import approx
from support import planted
from support.planted import BATCH, LENGTH, REAL_TOKENS, Plant, train
from support.simulated import Clock

from cofcallbacks import CofEnergy, CofMem, CofTimer, load_run

pytestmark = pytest.mark.trainer

NOTHING_TO_SAY = {"live", "later_live", "failure", "later_failure", "later_unfinished", "launcher", "mfu_basis"}

DELAYS = {"data": 0.02, "h2d": 0.003, "forward": 0.05, "backward": 0.07, "optimizer": 0.011, "other": 0.013}


@pytest.fixture
def clock():
    return Clock()


@pytest.mark.parametrize("framework", ["lightning", "pytorch_lightning", "transformers"])
def test_each_delay_shows_in_its_own_phase(framework, clock):
    plant = Plant(clock.sleep, validation=0.17, checkpoint=0.19, **DELAYS)
    callbacks = [CofMem(), CofTimer(device=clock.device())]
    train(framework, callbacks, plant, steps=6, accumulate=3, validate_every=2, save_every=3)

    run = load_run(".")
    summary, steps = run.summary, run.table("steps")
    h2d_s = None if framework == "transformers" else approx(18 * 0.003)
    assert summary["time_s"] == {
        "startup": 0,
        "data": approx(18 * 0.02),
        "h2d": h2d_s,
        "forward": approx(18 * 0.05),
        "backward": approx(18 * 0.07),
        "optimizer": approx(6 * 0.011),
        "validation": approx(3 * 2 * 0.17),
        "test": 0,
        "predict": 0,
        "checkpoint": approx(2 * 0.19),
        "other": approx(plant.calls["other"] * 0.013),
    }
    assert summary["wall_s"] == approx(clock() - 1000)
    assert (summary["status"], summary["steps"], summary["clock"]) == ("completed", 6, "host")
    assert steps["step"].tolist() == [1, 2, 3, 4, 5, 6]
    assert steps["forward_s"].tolist() == steps["host_forward_s"].tolist() == approx([0.15] * 6)
    assert set(steps["micro_batches"]) == {3}
    assert (summary["samples"], summary["tokens"]) == (18 * BATCH, 18 * BATCH * REAL_TOKENS)
    assert steps["padded_tokens"].sum() == 18 * BATCH * LENGTH
    assert run.table("spans").query("name == 'validation'")["step"].tolist() == [2, 4, 6]
    nulls = {key for key, value in summary.items() if value is None} - NOTHING_TO_SAY
    assert nulls <= summary["unmeasured"].keys()


@pytest.mark.parametrize("accumulate", [1, 3, 4])
def test_throughput_does_not_depend_on_accumulation(framework, clock, accumulate):
    plant = Plant(clock.sleep, forward=0.01)
    train(framework, [CofTimer(device=clock.device())], plant, steps=24 // accumulate, accumulate=accumulate)
    summary = load_run(".").summary
    assert (summary["samples"], summary["samples_per_s"]) == (24 * BATCH, approx(BATCH / 0.01))


def test_an_epochs_short_last_group_is_a_step(framework, clock):
    train(framework, [CofTimer(device=clock.device())], steps=3, accumulate=3, batches=7)
    import transformers

    if framework == "lightning" or transformers.__version__ >= "4.52":  # Older ones drop the last group's step.
        assert load_run(".").table("steps")["micro_batches"].tolist() == [3, 3, 1]
    else:
        assert load_run(".").table("steps")["micro_batches"].tolist()[:2] == [3, 3]


def test_a_resume_goes_on_counting_in_a_new_segment(framework, clock, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # Old trainers pickle more than weights.
    timer, plant = CofTimer(device=clock.device()), Plant(clock.sleep, forward=0.01)
    train(framework, [timer], plant, steps=10, save_every=10)
    saved = "checkpoint-10" if framework == "transformers" else "saved/epoch=0-step=10.ckpt"
    train(framework, [timer], plant, steps=20, batches=10, resume=saved)

    first, second = load_run(".", segment=1).summary, load_run(".").summary
    assert (second["segments"], second["steps"], second["samples"]) == (2, 10, 10 * BATCH)
    assert second["tokens_per_s"] == approx(first["tokens_per_s"]) == approx(BATCH * REAL_TOKENS / 0.01)
    steps = load_run(".", segment="all").table("steps")
    assert steps["step"].tolist() == list(range(1, 21))
    assert steps["segment"].tolist() == [1] * 10 + [2] * 10


def test_mixed_precision(framework, clock):
    options = {"bf16": True} if framework == "transformers" else {"precision": "bf16-mixed"}
    train(framework, [CofTimer(device=clock.device()), CofMem()], Plant(clock.sleep, **DELAYS), **options)
    time_s = load_run(".").summary["time_s"]
    assert [time_s[phase] for phase in ("forward", "backward", "optimizer")] == approx([0.3, 0.42, 0.066])


def test_weights_and_random_state_are_bit_identical(framework):
    def outcome(callbacks):
        _, net = train(framework, callbacks, steps=12, accumulate=2, validate_every=5)
        return [*net.parameters(), torch.get_rng_state()]

    measured = outcome([CofTimer(flops_per_step=1e6, peak_flops=1e12), CofMem(), CofEnergy()])
    assert all(torch.equal(*pair) for pair in zip(outcome([]), measured, strict=True))


def test_the_model_and_the_callbacks_copy_in_mid_run(framework):
    timer, copies, nets = CofTimer(), [], []

    def copy_all(call):
        net = nets[0]
        net.plant, plant = None, net.plant
        copies.extend([pickle.loads(pickle.dumps(net)), copy.deepcopy(net), pickle.loads(pickle.dumps(timer))])
        net.plant = plant

    hook = torch.nn.modules.module.register_module_forward_pre_hook(lambda module, _: nets.append(module))
    try:
        train(framework, [timer, CofMem()], Plant(actions={"other": copy_all}), steps=2)
    finally:
        hook.remove()
    assert [type(each) for each in copies] == [planted.Net, planted.Net, CofTimer] * 2
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in nets[0].modules())


def test_overrides_count_unusual_batches(framework, clock):
    timer = CofTimer(count_samples=lambda batch: 7, count_tokens=lambda batch: torch.tensor(11), device=clock.device())
    train(framework, [timer], steps=3, accumulate=2)
    summary = load_run(".").summary
    assert (summary["samples"], summary["tokens"]) == (42, 66)


def test_any_callback_records_alone_and_twice_is_once(framework):
    train(framework, [CofMem(), CofMem()])
    run = load_run(".")
    assert (run.summary["segments"], run.summary["steps"]) == (1, 6)
    assert not run.table("memory").duplicated(["start_s"]).any()


def test_cof_run_dir_names_the_record(framework, monkeypatch, capfd):
    monkeypatch.setenv("COF_RUN_DIR", "my [record]'s/lr=0.1")
    train(framework, [CofTimer(), CofMem()])
    assert load_run("my [record]'s/lr=0.1").summary["steps"] == 6
    table = capfd.readouterr().err
    assert all(word in table for word in ("forward", "whole step", "samples/s", "in use", "cof read 'my [record]"))
