"""Calls that fail before our recording begins or after it ends, and calls within calls."""

import pytest
from support.commands import python
from support.planted import BATCH, Plant, lightning_trainer, loader, module_class, train

from cofcallbacks import CofMem, CofTimer, load_run

pytestmark = pytest.mark.trainer


def later_failure():
    failure = load_run(".").summary["later_failure"]
    return failure and tuple(failure[key] for key in ("segment", "stage", "phase", "error"))


@pytest.mark.parametrize("hook", ["prepare_data", "setup"])
def test_a_rerun_that_finds_no_data_leads(hook):
    import lightning.pytorch as pl

    def find_nothing(self, **how):
        raise FileNotFoundError("train.csv")

    train("lightning", [CofTimer()])
    data = type("Data", (pl.LightningDataModule,), {hook: find_nothing, "train_dataloader": lambda self: []})()
    with pytest.raises(FileNotFoundError):
        lightning_trainer([CofTimer(), CofMem()], 2).fit(module_class()(Plant()), datamodule=data)
    assert later_failure() == (2, "fit", "startup", "FileNotFoundError: train.csv")
    assert load_run(".").summary["segments"] == 2


def test_a_modules_teardown_that_raises_leads():
    class Exporting(module_class()):
        def teardown(self, stage):
            raise OSError("no export")

    with pytest.raises(OSError, match="no export"):
        lightning_trainer([CofTimer()], 2, limit_val_batches=0).fit(Exporting(Plant()), loader(None, 2))
    assert later_failure() == (2, "fit", "other", "OSError: no export")


_AFTER_A_TRAINING = """
import sys
from support.planted import Plant, train
from cofcallbacks import CofTimer
trainer, _ = train("transformers", [CofTimer()], Plant(actions={"validation": lambda call: 1 / 0}))
"""


def test_an_evaluation_that_dies_in_its_first_batch_leads():
    done = python(_AFTER_A_TRAINING + "trainer.evaluate()", status=1)
    assert later_failure() == (2, "evaluate", "startup", "ZeroDivisionError: division by zero")
    assert done.stderr.count("Traceback") == 1


@pytest.mark.slow
def test_an_error_that_a_notebook_has_outlived_is_not_recorded_at_exit():
    cell = """
def run_cell():
    try:
        trainer.evaluate()
    except ZeroDivisionError as error:
        sys.last_value = error
run_cell()
"""
    python(_AFTER_A_TRAINING + cell)
    assert (later_failure(), load_run(".").summary["segments"]) == (None, 1)


@pytest.mark.parametrize("call", ["fit", "predict"])
def test_a_hook_may_hand_the_same_callbacks_to_another_trainer(call):
    callbacks = [CofTimer(), CofMem()]

    class Probing(module_class()):
        def on_train_batch_end(self, *args):
            inner = lightning_trainer(callbacks, 1, limit_val_batches=0, default_root_dir="inner")
            getattr(inner, call)(module_class()(Plant()), loader(None, 1))

    trainer = lightning_trainer(callbacks, 5, limit_val_batches=0, default_root_dir="outer")
    trainer.fit(Probing(Plant()), loader(None, 5))
    summary = load_run("outer").summary
    assert [summary[key] for key in ("status", "complete", "steps", "samples")] == ["completed", True, 5, 5 * BATCH]


def test_a_hook_may_call_its_own_trainer():
    class Predicting(module_class()):
        def on_fit_end(self):
            self.trainer.predict(self, loader(None, 1))

    lightning_trainer([CofTimer()], 3, limit_val_batches=0).fit(Predicting(Plant()), loader(None, 3))
    summary = load_run(".").summary
    assert [summary[key] for key in ("status", "steps", "segments")] == ["completed", 3, 1]
