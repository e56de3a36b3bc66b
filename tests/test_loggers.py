"""Scalars reach every logger, on the trainer's own axis."""

import csv
import logging
from pathlib import Path

import lightning.pytorch as pl
import pytest
from pytest import approx
from support.commands import scalars
from support.planted import BATCH, Plant, lightning_trainer, loader, train
from support.simulated import Clock, Gpu
from test_lightning import Manual

from cofcallbacks import CofMem, CofTimer, load_run

pytestmark = pytest.mark.trainer


class Strict(pl.loggers.Logger):
    """Rejects a step that goes backwards."""

    name, version = "strict", 0

    def __init__(self):
        super().__init__()
        self.points = []

    def log_metrics(self, metrics, step=None):
        assert not self.points or step >= self.points[-1][0]
        self.points.append((step, metrics))

    def log_hyperparams(self, params):
        pass

    def steps_of(self, tag):
        return [step for step, metrics in self.points if tag in metrics]


def fit_slower_and_slower(framework, steps=25, **options):
    """Step n spends n ms in forward."""
    clock = Clock()
    plant = Plant(actions={"forward": lambda call: clock.sleep(call / 1000)})
    return train(framework, [CofTimer(device=clock.device()), CofMem()], plant, steps, **options)[0]


def test_lightnings_loggers_get_each_windows_mean():
    loggers = [pl.loggers.TensorBoardLogger("logs"), pl.loggers.CSVLogger("csv")]
    fit_slower_and_slower("lightning", logger=loggers, log_every_n_steps=10)
    found = scalars("logs")
    assert found["cof_time/forward_ms"] == approx({9: 5.5, 19: 15.5, 24: 23})
    assert found["cof_speed/samples_per_s"][9] == approx(BATCH / 0.0055)
    assert found["cof_memory/MA_gib"].keys() == found["cof_memory/MR_gib"].keys() == {9, 19, 24}
    assert found["loss"].keys() == {9, 19}
    with next(Path("csv").rglob("metrics.csv")).open() as file:
        rows = [row for row in csv.DictReader(file) if row["cof_time/step_ms"]]
    assert {int(row["step"]): float(row["cof_time/step_ms"]) for row in rows} == approx({9: 5.5, 19: 15.5, 24: 23})
    assert not Path("logs/lightning_logs/version_0/cof/tensorboard").exists()


def test_transformers_tensorboard_gets_bare_tags_and_keeps_its_loss():
    trainer = fit_slower_and_slower("transformers", report_to=["tensorboard"], logging_steps=10)
    found = scalars("runs")
    assert found["cof_time/forward_ms"] == approx({10: 5.5, 20: 15.5, 25: 23})
    assert found["train/loss"].keys() == {10, 20}
    assert not any("cof" in key for entry in trainer.state.log_history for key in entry)


def test_without_a_logger_events_go_into_the_record_every_50_steps(framework):
    options = {"log_every_n_steps": 1000} if framework == "lightning" else {}
    fit_slower_and_slower(framework, steps=60, **options)
    assert list(scalars(load_run(".").path / "tensorboard")["cof_time/step_ms"].values()) == approx([25.5, 55.5])


def test_the_axis_never_goes_back_with_two_optimizers_or_a_resume(monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    logger = Strict()
    for epochs, saved in ((1, None), (2, "last.ckpt")):
        options = {"logger": logger, "log_every_n_steps": 2, "max_epochs": epochs, "limit_val_batches": 0}
        trainer = lightning_trainer([CofTimer()], **options)
        trainer.fit(Manual(None, optimizers=2), loader(None, 4), ckpt_path=saved)
        trainer.save_checkpoint("last.ckpt")
    assert logger.steps_of("cof_time/step_ms") == [1, 3, 5, 7]
    assert load_run(".").table("steps")["step"].tolist() == [5, 6, 7, 8]


def test_a_gpus_late_times_carry_their_step_as_a_field():
    gpu, logger = Gpu(queue_size=40), Strict()
    plant = Plant(actions={"forward": lambda call: gpu.launch(0.05, 0.005)})
    train("lightning", [CofTimer(device=gpu.device())], plant, 12, logger=logger, log_every_n_steps=1, validate_every=5)
    ours = [metrics.get("cof_step", step) for step, metrics in logger.points if "cof_time/step_ms" in metrics]
    assert ours == list(range(12))


def test_a_logger_that_raises_costs_one_warning(lenient, caplog):
    class Broken(Strict):
        def log_metrics(self, metrics, step=None):
            if "cof_time/step_ms" in metrics:
                raise ConnectionError("the tracker is down")

    good = Strict()
    with caplog.at_level(logging.WARNING, "cofcallbacks"):
        train("lightning", [CofTimer()], logger=[Broken(), good], log_every_n_steps=2)
    assert len([record for record in caplog.records if record.name == "cofcallbacks"]) == 1
    assert good.steps_of("cof_time/step_ms") == [1, 3, 5]
    summary = load_run(".").summary
    assert summary["status"] == "completed"
    assert "the tracker is down" in summary["unmeasured"]["logger.Broken"]


def test_mlflow(framework, monkeypatch, tmp_path):
    mlflow = pytest.importorskip("mlflow")
    store = (tmp_path / "mlruns").as_uri()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    mlflow.set_tracking_uri(store)
    if framework == "lightning":
        options = {"logger": pl.loggers.MLFlowLogger("test", tracking_uri=store), "log_every_n_steps": 10}
    else:
        options = {"report_to": ["mlflow"], "logging_steps": 10}
    fit_slower_and_slower(framework, **options)
    if mlflow.active_run():
        mlflow.flush_async_logging()
        mlflow.end_run()
    client = mlflow.MlflowClient(store)
    (found,) = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    history = client.get_metric_history(found.info.run_id, "cof_time/forward_ms")
    assert [point.value for point in history] == approx([5.5, 15.5, 23])
    assert not Path("mlruns/cof").exists()


def test_wandb_offline(framework, monkeypatch):
    wandb = pytest.importorskip("wandb")
    run, logged = wandb.init(mode="offline", dir="."), []
    log = type(run).log
    monkeypatch.setattr(type(run), "log", lambda self, data, **kw: logged.append(data) or log(self, data, **kw))
    monkeypatch.setattr(wandb, "log", run.log)
    try:
        if framework == "lightning":
            fit_slower_and_slower(framework, logger=pl.loggers.WandbLogger(experiment=run), log_every_n_steps=10)
            tag, axis, steps = "cof_time/forward_ms", "trainer/global_step", (9, 19, 24)
        else:
            fit_slower_and_slower(framework, report_to=["wandb"], logging_steps=10)
            tag, axis, steps = "train/cof_time/forward_ms", "train/global_step", (10, 20, 25)
    finally:
        run.finish()
        wandb.teardown()
    assert {row[axis]: row[tag] for row in logged if tag in row} == approx(
        dict(zip(steps, (5.5, 15.5, 23), strict=True))
    )
