"""Each private name of torch, Lightning and transformers that we use. A failure here names what has moved."""

import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from packaging.version import Version
from support import planted
from support.planted import Plant, train

from cofcallbacks import CofTimer
from cofcallbacks.adapters.hf import private as hf_private
from cofcallbacks.adapters.lightning import private as lightning_private
from cofcallbacks.adapters.lightning.actions import Actions
from cofcallbacks.probes import torch_private
from cofcallbacks.recording import rendezvous
from cofcallbacks.recording.flight_recorder import flight_records

pytestmark = pytest.mark.trainer


@pytest.fixture(params=["lightning.pytorch", "pytorch_lightning"])
def package(request):
    return request.param


def test_lightnings_counters_and_methods(package):
    trainer, _ = train(package, [], steps=3, accumulate=2)
    assert lightning_private.logger_step(trainer) == 3
    assert list(lightning_private.last_metrics(trainer)) == ["loss"]
    assert callable(getattr(trainer, lightning_private.RUN_STAGE))
    assert [callable(getattr(*each)) for each in lightning_private.loader_starts(trainer)] == [True, True]
    seen = []
    trainer = planted.lightning_trainer([], 3, package=package, limit_val_batches=0)
    plant = Plant(actions={"forward": lambda call: seen.append(lightning_private.batches_done(trainer))})
    trainer.fit(planted.module_class(package)(plant), planted.loader(None, 3))
    assert seen == [1, 2, 3]


def test_lightnings_class_names(package):
    assert lightning_private.is_tuner_exit(
        importlib.import_module(f"{package}.utilities.exceptions")._TunerExitException()
    )
    logger = importlib.import_module(f"{package}.loggers").TensorBoardLogger(".", prefix="mine")
    assert lightning_private.tag_prefix(logger) == "mine"
    assert importlib.import_module(f"{package}.core.optimizer")._MockOptimizer
    connector = importlib.import_module(f"{package}.trainer.connectors.callback_connector")._CallbackConnector
    assert list(inspect.signature(connector._attach_model_callbacks).parameters) == ["self"]
    assert connector._reorder_callbacks([]) == []


def test_lightning_names_every_action_that_we_wait_for(package, monkeypatch):
    waited_for, listeners, use = set(), [], Actions.use

    def use_and_note(actions, starts, stops):
        waited_for.update(starts, stops)
        listeners.append(actions)
        use(actions, starts, stops)

    monkeypatch.setattr(Actions, "use", use_and_note)
    trainer, _ = train(package, [CofTimer()], steps=2, validate_every=1)
    for call in (trainer.test, trainer.predict):
        call(trainer.lightning_module, planted.loader(None, 1))
    named = {name for actions in listeners for name in actions}
    heard = {key for name in named for key in (re.sub(r"^\[(\w+)\].*\.", r"\1.", name), name.rpartition(".")[2])}
    assert len(waited_for) > 10
    assert waited_for - heard == set()


def test_transformers_call_stack_and_methods():
    import transformers

    seen = {}

    def look(name):
        trainer = hf_private.calling_trainer()
        seen[name] = (trainer, hf_private.is_training(trainer), hf_private.running_evaluation())

    plant = Plant(actions={"forward": lambda call: look("train"), "validation": lambda call: look("evaluate")})
    trainer, _ = train("transformers", [], plant, steps=1)
    trainer.evaluate()
    assert seen["train"] == (trainer, True, None)
    assert (*seen["evaluate"][:2], seen["evaluate"][2].method) == (trainer, False, "evaluate")
    assert callable(getattr(trainer, hf_private.SAVE_CHECKPOINT))
    has_epochs = Version(transformers.__version__) >= Version("5.3")
    assert [hasattr(trainer, name) for name in hf_private.LOOPS] == [has_epochs, True]
    assert list(inspect.signature(trainer.get_batch_samples).parameters)[:2] == ["epoch_iterator", "num_batches"]
    assert type(trainer.callback_handler) is transformers.trainer_callback.CallbackHandler


def test_the_profilers_state_and_its_preparation():
    calls = []
    undo = torch_private.before_any_profiler(lambda: calls.append(torch_private.profiler_is_on()))
    with torch.profiler.profile() as profiler:
        calls.append(torch_private.profiler_is_on())
    undo()
    assert (calls, profiler.record_steps) == ([False, True], False)


@pytest.mark.recent_torch
def test_the_flight_recorder_and_the_groups_store():
    store = dist.HashStore()
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        dist.all_reduce(torch.ones(3))
        last = flight_records()["_dump_fr_trace"][-1]
        assert (last["profiling_name"], last["input_sizes"], last["input_dtypes"]) == (
            "gloo:all_reduce",
            [[3]],
            ["Float"],
        )
        assert {"record_id", "retired", "time_created_ns"} <= last.keys()
        assert torch_private.group_size(last["process_group"][0]) == 1
        rendezvous._default_store().set("key", "value")
        assert rendezvous._default_store().get("key") == b"value"
    finally:
        dist.destroy_process_group()


def test_dynamos_mark_and_its_callbacks():
    assert vars(torch.compiler.assume_constant_result(lambda: 1)) == {"_dynamo_marked_constant": True}
    starts = []
    stop = torch_private.on_compile(lambda *details: starts.append(1))
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    stop()
    torch.compile(lambda x: x + 2, backend="eager")(torch.ones(1))
    assert starts == [1]


def test_the_allocators_history():
    record = inspect.signature(inspect.unwrap(torch.cuda.memory._record_memory_history))
    record.bind(max_entries=1, stacks="python")
    assert "enabled" in record.parameters
    inspect.signature(torch.cuda.memory._snapshot).bind()


def test_the_raw_stream():
    """Only a CUDA build has the function. Every build declares it."""
    assert "def _cuda_getCurrentRawStream(" in Path(torch.__file__).with_name("_C").joinpath("__init__.pyi").read_text()
