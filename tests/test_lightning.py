"""What only Lightning does."""

import pickle

import lightning.pytorch as pl
import pytest
import torch
from pytest import approx
from support.commands import python
from support.planted import BATCH, Adam, Plant, lightning_trainer, loader, module_class, train
from support.simulated import Clock

from cofcallbacks import CofMem, CofTimer, load_run

pytestmark = pytest.mark.trainer

Module = module_class()


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def plant(clock):
    return Plant(clock.sleep, data=0.02, forward=0.05, backward=0.07, optimizer=0.011, validation=0.17, checkpoint=0.19)


def fit(module, clock, batches=4, callbacks=(), **options):
    defaults = {"max_epochs": 1, "limit_val_batches": 0}
    trainer = lightning_trainer([CofTimer(device=clock.device()), *callbacks], **defaults | options)
    trainer.fit(module, loader(module.net.plant, batches), loader(None, 2))
    return load_run(".")


def columns(run, *names):
    return [run.table("steps")[name].tolist() for name in names]


class Manual(Module):
    def __init__(self, plant, optimizers=1, accumulate=1, bare=False):
        super().__init__(plant)
        self.automatic_optimization = False
        self.count, self.accumulate, self.bare = optimizers, accumulate, bare

    def configure_optimizers(self):
        return [Adam(self.parameters(), self.net.plant) for _ in range(self.count)]

    def training_step(self, batch, batch_idx):
        optimizers = self.optimizers(use_pl_optimizer=not self.bare)
        for optimizer in optimizers if self.count > 1 else [optimizers]:
            loss = self.net(**batch)["loss"]
            loss.backward() if self.bare else self.manual_backward(loss)
            if (batch_idx + 1) % self.accumulate == 0:
                optimizer.step()
                optimizer.zero_grad()


def test_several_optimizers_make_one_step_of_a_batch(plant, clock):
    run = fit(Manual(plant, optimizers=2), clock)
    assert columns(run, "step", "forward_s", "backward_s", "optimizer_s") == [
        [1, 2, 3, 4],
        approx([0.1] * 4),
        approx([0.14] * 4),
        approx([0.022] * 4),
    ]


def test_accumulation_by_hand(plant, clock):
    run = fit(Manual(plant, accumulate=2), clock)
    assert columns(run, "micro_batches", "samples", "optimizer_s") == [[2, 2], [2 * BATCH] * 2, approx([0.011] * 2)]


def test_a_bare_backward_is_not_passed_off_as_forward(plant, clock):
    run = fit(Manual(plant, bare=True), clock)
    assert columns(run, "forward_backward_s", "optimizer_s") == [approx([0.12] * 4), approx([0.011] * 4)]
    assert run.table("steps")[["forward_s", "backward_s"]].isna().all(axis=None)
    assert run.summary["time_s"]["forward"] is None
    assert "backward()" in run.summary["unmeasured"]["time_s.forward"]


def test_lbfgs_repeats_forward_within_one_step(plant, clock):
    class Lbfgs(Module):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), max_iter=3)

    summary = fit(Lbfgs(plant), clock, batches=2).summary
    assert plant.calls["forward"] > 2
    assert (summary["steps"], summary["samples"]) == (2, 2 * BATCH)
    assert summary["time_s"]["forward"] == approx(0.05 * plant.calls["forward"])


def test_a_step_that_the_scaler_skips_still_ends(plant, clock):
    scaler = torch.amp.GradScaler("cpu", init_scale=float("inf"))
    run = fit(Module(plant), clock, plugins=[pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)])
    assert plant.calls["optimizer"] == 0
    assert columns(run, "step", "backward_s", "optimizer_s") == [[1, 2, 3, 4], approx([0.07] * 4), [0] * 4]


@pytest.mark.parametrize("manual", [False, True])
def test_unscaling_the_gradients_is_the_optimizers_time(plant, clock, manual):
    class Slow(torch.amp.GradScaler):
        def unscale_(self, optimizer):
            clock.sleep(0.005)
            super().unscale_(optimizer)

    precision = pl.plugins.MixedPrecision("16-mixed", "cpu", Slow("cpu", init_scale=1.0))
    run = fit(Manual(plant) if manual else Module(plant), clock, plugins=[precision])
    assert columns(run, "optimizer_s", "other_s") == [approx([0.016] * 4), [0] * 4]


def test_validation_in_the_middle_of_a_group_stays_out_of_the_step(plant, clock):
    run = fit(Module(plant), clock, batches=6, accumulate_grad_batches=3, val_check_interval=2, limit_val_batches=2)
    assert columns(run, "step_s") == [approx([3 * 0.14 + 0.011] * 2)]
    assert run.summary["time_s"]["validation"] == approx(3 * 0.34)


def test_the_sanity_check_is_startup_and_early_stopping_completes(plant, clock):
    stopping = pl.callbacks.EarlyStopping("eval_loss", mode="max", patience=1)
    run = fit(Module(plant), clock, 4, [stopping], max_epochs=50, limit_val_batches=2, num_sanity_val_steps=2)
    summary = run.summary
    assert (summary["status"], summary["steps"]) == ("completed", 8)
    assert (summary["time_s"]["startup"], summary["time_s"]["validation"]) == approx((0.34, 0.68))
    assert run.table("steps").query("epoch_start == True")["step"].tolist() == [1, 5]


def test_a_weights_only_checkpoint_after_validation(plant, clock):
    saving = pl.callbacks.ModelCheckpoint("saved", monitor="eval_loss", save_weights_only=True)
    trainer = pl.Trainer(
        callbacks=[CofTimer(device=clock.device()), saving], max_epochs=1, val_check_interval=4, num_sanity_val_steps=0
    )
    trainer.fit(Module(plant), loader(plant, 4), loader(None, 2))
    time_s = load_run("lightning_logs/version_0/cof").summary["time_s"]
    assert (time_s["checkpoint"], time_s["validation"], time_s["data"]) == approx((0.19, 0.34, 0.08))


def test_skipped_batches_are_not_counted(plant, clock):
    class Skips(Module):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 2 else None

        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) if batch_idx else None

    summary = fit(Skips(plant), clock, max_epochs=2).summary
    assert (summary["steps"], summary["samples"], summary["wall_s"]) == (4, 4 * BATCH, approx(clock() - 1000))


def test_a_step_that_fetches_for_itself(plant, clock):
    class Fetches(Module):
        def training_step(self, dataloader_iter):
            return self.net(**next(dataloader_iter)[0])["loss"]

    summary = fit(Fetches(plant), clock).summary
    assert (summary["time_s"]["data"], summary["time_s"]["forward"]) == approx((0.08, 0.2))
    assert summary["samples"] is None


def test_a_loader_without_a_length(plant, clock):
    batches = list(loader(None, 5))

    def slowly():
        for batch in batches:
            plant("data")
            yield batch

    lightning_trainer([CofTimer(device=clock.device())], max_epochs=1, limit_val_batches=0).fit(Module(plant), slowly())
    summary = load_run(".").summary
    assert (summary["steps"], summary["time_s"]["data"] + summary["time_s"]["startup"]) == (5, approx(0.1))


def test_each_call_adds_a_segment_and_the_summary_is_of_the_training(plant, clock):
    trainer, module = lightning_trainer([CofTimer(device=clock.device())], 2, limit_val_batches=2), Module(plant)
    trainer.fit(module, loader(plant, 4))
    trainer.fit_loop.epoch_loop.max_steps = 3
    trainer.fit(module, loader(plant, 4))
    for call in (trainer.validate, trainer.test, trainer.predict):
        call(module, loader(None, 2))

    assert load_run(".").table("steps")["step"].tolist() == [3]
    assert load_run(".").summary["segments"] == 5
    for segment, phase in ((3, "validation"), (4, "test"), (5, "predict")):
        summary = load_run(".", segment).summary
        assert summary["time_s"][phase] == summary["wall_s"] == approx(0.34)
    assert not {"start", "stop"} & vars(trainer.profiler).keys()


def test_the_tuners_trials_are_not_steps(plant, clock, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    module = Module(plant)
    module.lr = 0.01
    trainer = lightning_trainer([CofTimer(device=clock.device())], 3, limit_val_batches=0)
    pl.tuner.Tuner(trainer).lr_find(module, loader(plant, 30), num_training=25)
    trainer.fit(module, loader(plant, 30))
    assert load_run(".", 1).summary["status"] == "completed"
    assert load_run(".").table("steps")["step"].tolist() == [1, 2, 3]


def test_the_users_profiler_still_profiles():
    trainer, _ = train("lightning", [CofTimer()], profiler="simple")
    assert len(trainer.profiler.recorded_durations["run_training_batch"]) == load_run(".").summary["steps"] == 6


class Pickler(pl.Callback):
    def on_train_batch_end(self, trainer, *args):
        trainer.fit_loop._data_fetcher, fetcher = None, trainer.fit_loop._data_fetcher
        trainer.fit_loop._combined_loader._iterator, iterator = None, trainer.fit_loop._combined_loader._iterator
        self.copy = pickle.loads(pickle.dumps(trainer))
        trainer.fit_loop._data_fetcher, trainer.fit_loop._combined_loader._iterator = fetcher, iterator


def test_the_trainer_pickles_in_mid_run_as_spawned_loaders_need():
    module = Module(None)
    module.plant = str
    fit(module, Clock(), batches=1, callbacks=[pickler := Pickler()])
    assert pickler.copy.profiler.start("train_dataloader_next") is None
    assert pickler.copy.save_checkpoint.func.__self__ is pickler.copy


class Silent(Module):
    """Dynamo cannot trace Lightning's self.log."""

    def training_step(self, batch, batch_idx):
        return self.net(**batch)["loss"]


@pytest.mark.parametrize("manual", [False, True])
def test_torch_compile_gains_no_graph_and_marks_its_steps(manual):
    def graphs_of(callbacks):
        torch._dynamo.reset()
        graphs = []
        module = Manual(None) if manual else Silent(None)
        module.plant = str
        compiled = torch.compile(module, backend=lambda graph, inputs: graphs.append(graph) or graph.forward)
        lightning_trainer(callbacks, 6, limit_val_batches=0).fit(compiled, loader(None, 6))
        return len(graphs)

    assert graphs_of([CofTimer(), CofMem()]) == graphs_of([]) > 0
    steps = load_run(".").table("steps")
    assert steps["compiled"][0]
    assert (steps["backward_s"] > 0).sum() == 6


def test_lightning_cli_takes_a_class_path():
    pytest.importorskip("jsonargparse")
    code = """
from cofcallbacks import CofTimer
assert not {"torch", "lightning", "pytorch_lightning", "transformers"} & sys.modules.keys()
early = CofTimer()
import lightning.pytorch as pl
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringDataModule, BoringModel
pl.Trainer(callbacks=[early], max_steps=2, logger=False, default_root_dir="early").fit(BoringModel())
LightningCLI(BoringModel, BoringDataModule)
"""
    callbacks = """[{"class_path": "cofcallbacks.CofTimer", "init_args": {"flops_per_step": 1e6, "peak_flops": 1e12}},
                    {"class_path": "cofcallbacks.CofMem", "init_args": {"reset_peak": true}}]"""
    python(code, "fit", "--trainer.max_steps=5", "--trainer.accelerator=cpu", f"--trainer.callbacks={callbacks}")
    summary = load_run("lightning_logs").summary
    assert (summary["steps"], summary["mfu_basis"]["flops"], load_run("early").summary["steps"]) == (5, 1e6, 2)
    assert summary["peak_memory_bytes"] > 0


def test_a_subclass_may_use_any_hook():
    calls = []

    class Mine(CofTimer):
        def on_train_batch_start(self, *args):
            calls.append("start")

        def on_train_batch_end(self, *args):
            super().on_train_batch_end(*args)
            calls.append("end")

    train("lightning", [Mine()], steps=3)
    assert (calls, load_run(".").summary["samples"]) == (["start", "end"] * 3, 3 * BATCH)
