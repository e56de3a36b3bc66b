"""Nothing of ours raises, blocks or grows in a training process."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from pytest import approx
from support.commands import ROOT, python, scalars
from support.planted import BATCH, Plant, hf_trainer, lightning_trainer, loader, module_class, samples, train
from support.records import Loop
from support.simulated import Clock, Gpu

from cofcallbacks import CofEnergy, CofMem, CofTimer, load_run
from cofcallbacks.devices.base import Device
from cofcallbacks.devices.host_memory import HostMemory
from cofcallbacks.probes import memory_split
from cofcallbacks.recording.scalars import Sink


def test_the_model_is_saved_whatever_becomes_of_stderr():
    """Its reader goes away, then it is a full pipe that nobody reads, then it is closed."""
    Path("train.py").write_text("""
import logging, os, sys
from cofcallbacks import CofEnergy, CofMem, CofTimer, coflogger
from support.planted import Plant, train

def gone():
    reader, writer = os.pipe()
    os.close(reader)
    os.dup2(writer, 2)

def stuck():
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    os.write(writer, bytes(2**20))
    os.set_blocking(writer, True)
    os.dup2(writer, 2)

def closed():
    sys.stderr.close()

import warnings, lightning
warnings.simplefilter("ignore")
logging.disable(logging.INFO)
for framework, mishap in (("lightning", gone), ("transformers", gone), ("lightning", stuck), ("lightning", closed)):
    faulty = CofTimer(count_samples=lambda batch: 1 / 0)
    train(framework, [faulty, CofMem()], Plant(actions={"data": lambda call: call == 1 and mishap()}))
    if mishap is not stuck:
        coflogger.info("done")
    print("saved", flush=True)
""")
    env = {name: value for name, value in os.environ.items() if name != "COF_STRICT"}
    env["PYTHONPATH"] = os.pathsep.join([str(ROOT / "tests"), env.get("PYTHONPATH", "")])
    done = subprocess.run([sys.executable, "train.py"], env=env, capture_output=True, text=True, timeout=120)
    assert (done.stdout.splitlines().count("saved"), done.returncode) == (4, 0), done.stderr


def test_a_costly_memory_reader_runs_less_often_and_is_not_blamed_on_the_user():
    """As mallinfo2 is, once the heap has half a million holes."""
    clock = Clock()

    class Fragmented(HostMemory):
        def read(self):
            clock.sleep(0.3)
            return super().read()

    device = Device(clock)
    device.memory = Fragmented
    short = Loop(CofTimer(), CofMem(), device=device).steps(300, forward=0.0012).finish().summary
    assert (short["own_cost_s"], short["findings"]) == (approx(0.6), [])
    assert short["step_s"]["p95"] == approx(0.0012)

    record = Loop(CofTimer(), CofMem(), device=device).steps(10_000, forward=0.1).finish()
    assert record.summary["own_cost_s"] == approx(0.3 * len(record.table("memory")))
    assert 0.003 < record.summary["own_cost_s"] / record.summary["wall_s"] < 0.01
    assert record.summary["findings"] == []


def test_a_slow_logger_gets_fewer_points_and_its_time_is_no_wait_for_data():
    clock, points = Clock(), []
    slow = Sink("slow", lambda scalars, step: (points.append(scalars), clock.sleep(0.2)))
    loop = Loop(CofTimer(), device=clock.device(), sinks=[slow], logging_steps=1)
    summary = loop.steps(5000, forward=0.1).finish().summary
    assert summary["own_cost_s"] == approx(0.2 * len(points))
    assert 5 < len(points) <= 0.01 * summary["wall_s"] / 0.2
    assert [point["cof_time/forward_ms"] for point in points] == approx([100] * len(points))
    assert (summary["time_s"]["data"], summary["findings"]) == (0, [])


@pytest.mark.trainer
def test_a_model_of_many_tensors_is_not_walked_at_every_micro_batch(framework, monkeypatch):
    clock, bytes_on = Clock(), memory_split._bytes_on
    monkeypatch.setattr(memory_split, "_bytes_on", lambda *args: (clock.sleep(0.3), bytes_on(*args))[1])
    train(framework, [CofMem(device=clock.device())], Plant(clock.sleep, forward=0.01), accumulate=8)
    summary = load_run(".").summary
    assert summary["wall_s"] == approx(6 * 8 * 0.01 + 3 * 0.3)
    sizes_bytes = [summary["memory"][f"{part}_bytes"] for part in ("parameters", "gradients", "optimizer")]
    assert (sizes_bytes, summary["findings"]) == ([1088, 1088, 2188], [])


@pytest.mark.trainer
@pytest.mark.parametrize("tensorboard", [False, True])
def test_no_step_touches_the_disk(framework, tensorboard, monkeypatch):
    from tensorboard.summary.writer.record_writer import RecordWriter
    from torch.utils.tensorboard.writer import FileWriter

    touched, in_steps, main = [], [False], threading.current_thread()

    def watch(owner, name, is_ours=lambda *args: True):
        plain = getattr(owner, name)

        def watched(*args, **kwargs):
            if in_steps[0] and threading.current_thread() is main and is_ours(*args):
                touched.append((name, args))
            return plain(*args, **kwargs)

        monkeypatch.setattr(owner, name, watched)

    watch(RecordWriter, "write")
    watch(FileWriter, "add_event", lambda writer, event, *rest: "cof_" in str(event))
    watch(Path, "open", lambda path, *rest: not path.is_relative_to("/proc"))
    watch(Path, "mkdir")
    if framework == "lightning":
        from lightning.pytorch.loggers import TensorBoardLogger

        options = {"log_every_n_steps": 2, "logger": tensorboard and TensorBoardLogger("logs")}
    else:
        options = {"logging_steps": 2, "report_to": ["tensorboard"] * tensorboard}
    plant = Plant(actions={"forward": lambda call: in_steps.__setitem__(0, call < 10)})
    train(framework, [CofTimer(), CofMem()], plant, steps=10, **options)
    assert touched == []
    assert len(scalars(".")["cof_time/step_ms"]) == 5


@pytest.mark.slow
def test_a_subclass_may_name_a_trainers_base_first_and_a_broken_protobuf_costs_only_the_curves():
    code = """
import os
del os.environ["COF_STRICT"]
sys.modules["tensorboard.compat.proto.event_pb2"] = None
from cofcallbacks import CofMem, CofTimer, load_run
from transformers import TrainerCallback

class Mine(TrainerCallback, CofTimer):
    pass

from lightning.pytorch import Callback

class Both(Callback, TrainerCallback, CofMem):
    pass

from support.planted import train
for framework in ("transformers", "lightning"):
    os.environ["COF_RUN_DIR"] = framework
    train(framework, [Mine(), Both(), CofMem()])
    summary = load_run(framework).summary
    assert (summary["samples"], summary["memory"]["parameters_bytes"]) == (24, 1088)
    assert "event_pb2" in summary["unmeasured"]["logger.record"]
assert isinstance(Mine(), TrainerCallback) and isinstance(Both(), Callback)
"""
    assert python(code).stderr.count("TensorBoard file was switched off") == 2


@pytest.mark.parametrize("used_before", [False, True])
def test_a_cuda_timer_around_a_change_of_device_gives_the_hosts_time(used_before, caplog):
    """Around `fit` under DDP, where a rank chooses its GPU only once it is inside."""
    gpu = Gpu(others=[Gpu()])
    if used_before:
        gpu.allocate(1)
    timer = gpu.timer("fit")
    with timer:
        gpu.set_device(1)
        gpu.cards[1].allocate(1)
        gpu.launch(0.5, 2.0)
    with timer:
        gpu.launch(0.25, 0.001)
    assert (timer.take_s(), gpu.has_context) == (approx(2.25), used_before)
    (warning,) = caplog.messages
    assert ("the current GPU changed" if used_before else "no GPU was in use") in warning


@pytest.mark.trainer
def test_a_loop_of_predictions_is_one_segment_and_one_line(framework, capsys):
    from cofcallbacks.store import writer

    clock = Clock()
    plant, callbacks = Plant(clock.sleep, validation=0.01), [CofTimer(device=clock.device()), CofMem()]
    if framework == "lightning":
        trainer, module = lightning_trainer(callbacks), module_class()(plant)
        arguments = (module, loader(None, 2))
    else:
        trainer, arguments = hf_trainer(callbacks, plant, 1, 1), (samples(2 * BATCH),)
    for _ in range(40):
        trainer.predict(*arguments)
        clock.sleep(5)
    assert len([path for path in Path().rglob("*") if path.is_file()]) <= 6
    assert capsys.readouterr().err.count("cofcallbacks: predict took") == 1
    writer.close_lingering()
    record = load_run(".")
    assert [record.summary[key] for key in ("segments", "status", "complete")] == [1, "completed", True]
    assert len(record.table("spans").query("name == 'predict'")) == 40
    if framework == "lightning":  # In transformers a call's first batch is known only by the real clock.
        assert record.summary["wall_s"] == approx(40 * 0.02)

    plant.actions["validation"] = lambda call: 1 / 0
    with pytest.raises(ZeroDivisionError):
        trainer.predict(*arguments)
    if framework == "lightning":
        assert load_run(".").summary["failure"]["phase"] == "predict"


def test_models_that_take_turns_to_predict_leave_few_files_beside_a_tensorboard_logger():
    trainer = lightning_trainer([CofTimer(), CofMem()], logger=True)
    modules = [module_class()(Plant()), type("Other", (module_class(),), {})(Plant())]
    for module in modules * 20:
        trainer.predict(module, loader(None, 1))
    assert sorted(path.name for path in Path().rglob("segment-*")) == ["segment-1", "segment-2"]
    assert len(list(Path().rglob("events.out.*"))) <= 2


def test_a_repeated_call_measures_only_its_own_energy(nvml):
    import time

    trainer = lightning_trainer([CofEnergy(gpu_indices=[0])])
    module = module_class()(Plant(validation=1.2))
    for _ in range(2):
        trainer.predict(module, loader(None, 1))
        time.sleep(0.6)
    summary = load_run(".").summary
    assert (summary["segments"], summary["energy_j"]) == (1, approx(300 * summary["wall_s"], rel=0.15))


@pytest.mark.trainer
def test_cof_disable_switches_everything_off(framework, monkeypatch, capsys):
    from cofcallbacks import cofmem

    monkeypatch.setenv("COF_DISABLE", "1")
    threads, earlier = set(), set(threading.enumerate())  # An earlier test's watchdog ends at its next look.
    plant = Plant(actions={"forward": lambda call: threads.update(threading.enumerate())})
    train(framework, [CofTimer(), CofMem(), CofEnergy()], plant, validate_every=2)
    cofmem("silent")
    assert [path for path in Path().rglob("*") if path.is_file()] == []
    assert [thread for thread in threads - earlier if thread.name.startswith("cof")] == []
    assert "cof" not in capsys.readouterr().err.lower()


@pytest.mark.trainer
def test_push_to_hub_uploads_nothing_of_the_record(monkeypatch):
    import transformers
    from huggingface_hub import HfApi

    uploaded, choose_files = [], HfApi._prepare_upload_folder_additions

    def stop_before_the_network(*args, **kwargs):
        uploaded.extend(file.path_in_repo for file in choose_files(*args, **kwargs))
        raise ConnectionAbortedError

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(HfApi, "_prepare_upload_folder_additions", stop_before_the_network)
    monkeypatch.setattr(transformers.Trainer, "create_model_card", lambda *args, **kwargs: None)
    train("transformers", [CofTimer()], output_dir="out/first_stage")
    with monkeypatch.context() as as_under_cof_run:
        as_under_cof_run.setenv("COF_RUN_DIR", "out/cof_runs/today")
        train("transformers", [CofTimer()], output_dir="out")
    trainer, _ = train("transformers", [CofTimer(), CofMem()], output_dir="out")
    trainer.hub_model_id = "nobody/nothing"
    with pytest.raises(ConnectionAbortedError):
        trainer.push_to_hub()
    assert sorted(uploaded) == ["model.safetensors", "training_args.bin"]
    assert load_run("out/_cof").summary["steps"] == 6


@pytest.mark.trainer
def test_an_error_does_not_quote_a_nested_setting():
    secret = "-".join(["correct", "horse", "battery"])

    def connect(call):
        raise ConnectionError(f"login with {secret} refused")

    module = module_class()(Plant(actions={"forward": connect}))
    module.hparams["store"] = {"login": {"password": secret}}
    with pytest.raises(ConnectionError):
        lightning_trainer([CofTimer()], 2, limit_val_batches=0).fit(module, loader(None, 2))
    assert load_run(".").summary["failure"]["error"] == "ConnectionError: login with *** refused"


@pytest.mark.trainer
def test_a_kept_recording_keeps_no_model_alive():
    import gc
    import weakref

    callbacks = [CofTimer(), CofMem()]
    trainer = hf_trainer(callbacks, None, 1, 1)
    trainer.evaluate()
    weights = weakref.ref(next(trainer.model.parameters()))
    del trainer
    gc.collect()
    assert weights() is None


def test_our_threads_leave_a_tight_address_space_to_the_training():
    code = """
import resource, time, psutil, torch
from support.records import Loop
from cofcallbacks import CofEnergy, CofMem, CofStacks, CofTimer
callbacks = [CofTimer(), CofMem(), CofEnergy(), CofStacks()]
[callback.probes() for callback in callbacks]
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 400 * 2**20,) * 2)
loop = Loop(*callbacks).steps(3, forward=lambda: time.sleep(0.2))
print(len(torch.empty(250 * 2**20, dtype=torch.uint8)))
loop.recording.close()
"""
    assert python(code).stdout == f"{250 * 2**20}\n"
