"""Callbacks and loggers by name, and the parts of an evaluation, on a clock that only the test moves."""

import copy
import pickle

import pytest
import torch
from pytest import approx
from support import loops, planted
from support.planted import Plant, train
from support.simulated import Clock

from cofcallbacks import CofTimer, cofrecord, load_run

pytestmark = pytest.mark.trainer


def slow_callback(framework, sleep):
    if framework == "lightning":
        from lightning.pytorch import Callback

        class Slow(Callback):
            def on_train_batch_end(self, *args):
                sleep(0.1)

            def on_train_start(self, *args):
                sleep(0.25)

    else:
        from transformers import TrainerCallback

        class Slow(TrainerCallback):
            def on_step_end(self, *args, **kwargs):
                sleep(0.1)

            def on_epoch_begin(self, *args, **kwargs):
                sleep(0.25)

    return Slow()


def test_a_callback_has_its_calls_and_seconds_and_is_named(framework):
    clock = Clock()
    slow = slow_callback(framework, clock.sleep)
    train(framework, [CofTimer(device=clock.device()), slow], Plant(clock.sleep, forward=0.05), steps=40)
    run = load_run(".")
    hook = "on_train_batch_end" if framework == "lightning" else "on_step_end"
    table = run.table("hooks").set_index("name")
    assert table.loc["Slow", ["calls", "seconds", "costliest"]].tolist() == [41, approx(4.25), hook]
    assert (table.drop("Slow")["seconds"] == 0).all() and not table.index.str.startswith("Cof").any()
    (finding,) = run.summary["findings"]
    assert (finding["owner"], finding["where"][0]["function"], finding["steady_speedup"]) == (f"Slow.{hook}", hook, 3)
    assert framework == "lightning" or vars(slow) == {}


def slow_logger(framework, sleep):
    """The options of a trainer that has it."""
    if framework == "lightning":
        from lightning.pytorch.loggers.logger import DummyLogger

        class Remote(DummyLogger):
            def log_metrics(self, metrics, step=None):
                sleep(0.002 * ("loss" in metrics))

        return [], lambda steps: {"logger": Remote(), "log_every_n_steps": steps}
    from transformers import PrinterCallback

    class Remote(PrinterCallback):
        def on_log(self, *args, logs, **kwargs):
            sleep(0.002 * ("loss" in logs))

    return [Remote()], lambda steps: {"logging_steps": steps}


def test_logging_each_step_of_a_small_model_is_a_setting_whose_change_works(framework):
    def logged_every(steps):
        clock = Clock()
        callbacks, options = slow_logger(framework, clock.sleep)
        plant = Plant(clock.sleep, forward=0.001)
        train(framework, [CofTimer(device=clock.device()), *callbacks], plant, steps=300, **options(steps))
        return load_run(".").summary

    slow = logged_every(1)
    (finding,) = slow["findings"]
    setting = "log_every_n_steps" if framework == "lightning" else "logging_steps"
    assert (finding["kind"], finding["owner"]) == ("setting", "Remote")
    assert finding["change"] == {"setting": setting, "now": 1, "proposed": approx(150, abs=50)}
    mended = logged_every(finding["change"]["proposed"])
    assert mended["findings"] == []
    assert slow["wall_s"] / mended["wall_s"] <= finding["speedup"] == 3


def test_a_checkpoint_that_a_callback_saves_is_one_finding():
    clock = Clock()
    train(
        "lightning", [CofTimer(device=clock.device())], Plant(clock.sleep, forward=0.05, checkpoint=1), 20, save_every=5
    )
    run = load_run(".")
    assert run.table("hooks").set_index("name").loc["ModelCheckpoint", "seconds"] == approx(4)
    assert [finding["kind"] for finding in run.summary["findings"]] == ["checkpoint"]


def test_a_logger_still_copies_and_pickles_while_it_is_timed():
    from lightning.pytorch.loggers import CSVLogger

    logger, copies = CSVLogger("."), []
    plant = Plant(
        actions={"forward": lambda call: copies.extend([copy.copy(logger), pickle.loads(pickle.dumps(logger))])}
    )
    train("lightning", [CofTimer()], plant, steps=1, logger=logger)
    assert [each.name for each in copies] == ["lightning_logs"] * 2
    assert not {"log_metrics", "save"} & vars(logger).keys()


def parts_of(phase):
    return {part: time_s for part, time_s in load_run(".").summary["inside_s"][phase].items() if time_s}


def test_lightnings_validation_and_sanity_check_have_their_parts():
    clock = Clock()

    class Module(planted.module_class()):
        def on_validation_epoch_end(self):
            clock.sleep(0.5)

    plant = Plant(clock.sleep, forward=0.01, validation=0.2, held_out=1)
    trainer = planted.lightning_trainer(
        [CofTimer(device=clock.device())], 6, val_check_interval=2, num_sanity_val_steps=2
    )
    trainer.fit(Module(plant), planted.loader(None, 6), loops.loader(plant, 2, "held_out"))
    assert parts_of("validation") == approx({"loader": 6, "model": 1.2, "metrics": 1.5})
    assert parts_of("startup") == approx({"loader": 2, "model": 0.4, "metrics": 0.5})
    assert "Its loader took 6.00 s, the model 1.20 s, and the metrics 1.50 s" in str(load_run(".").summary["findings"])


def test_a_trainers_evaluation_has_its_parts():
    clock = Clock()
    plant = Plant(clock.sleep, forward=0.01, validation=0.2)
    options = {"eval_strategy": "steps", "eval_steps": 2}
    trainer = planted.hf_trainer([CofTimer(device=clock.device())], plant, 6, 6, **options)
    metrics = trainer.compute_metrics = lambda result: clock.sleep(2 * (trainer.compute_metrics is metrics)) or {}
    trainer.preprocess_logits_for_metrics = lambda logits, labels: clock.sleep(0.1) or logits
    trainer.train()
    assert parts_of("validation") == approx({"model": 1.2, "outputs": 0.6, "metrics": 6})
    assert load_run(".").summary["findings"][0]["advice"].startswith("Compute the metrics")


def test_a_loops_validation_has_its_parts():
    clock = Clock()
    plant = Plant(clock.sleep, forward=0.01, validation=0.2, held_out=1)
    net = planted.Net(plant)
    optimizer, held_out = torch.optim.SGD(net.parameters()), loops.loader(plant, 2, "held_out")
    with cofrecord([CofTimer(device=clock.device())], folder="cof"):
        for batch in loops.loader(plant, 3):
            net.train()(**batch)["loss"].backward()
            optimizer.step()
            with torch.no_grad():
                for each in held_out:
                    net.eval()(**each)
                    clock.sleep(0.05)
    assert parts_of("validation") == approx({"loader": 6, "model": 1.2, "metrics": 0.3})
