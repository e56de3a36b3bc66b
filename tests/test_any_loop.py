"""`cofrecord` and `cofphase` as a script meets them: what they leave alone, what they share, and how they end."""

import copy
import io
import pickle
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from pytest import approx
from support import loops, planted, texts
from support.commands import scalars
from support.planted import Plant
from support.simulated import Clock
from torch import nn

from cofcallbacks import CofMem, CofProfiler, CofTimer, cofphase, cofrecord, coftimer, load_run
from cofcallbacks.adapters.loop.adapter import LoopAdapter
from cofcallbacks.adapters.loop.targets import TARGETS
from cofcallbacks.errors import InputError


def timed(clock, *more, **options):
    return cofrecord([CofTimer(device=clock.device()), *more], **{"folder": "cof"} | options)


def hooked_names():
    """All that we could have left behind."""
    found = {
        "finders": [each for each in sys.meta_path if "cofcallbacks" in repr(each)],
        "calls": dict(vars(nn.Module)),
    }
    optimizers = sys.modules["torch.optim.optimizer"]
    found["hooks"] = dict(optimizers._global_optimizer_pre_hooks), dict(optimizers._global_optimizer_post_hooks)
    for name in TARGETS.keys() & sys.modules.keys():
        for path in TARGETS[name]:
            owner, _, last = path.rpartition(".")
            found[name, path] = getattr(getattr(sys.modules[name], owner) if owner else sys.modules[name], last, None)
    return found


def test_the_defaults_record_time_and_memory_and_end_with_the_table(capfd):
    with cofrecord(total_steps=6) as recording:
        loops.train("torch")
    summary = recording.run.summary
    assert recording.run.path.parent == Path("cof_runs").absolute()
    assert [summary[key] for key in ("framework", "status", "steps", "samples")] == ["torch", "completed", 6, 24]
    assert (summary["memory"]["optimizer_bytes"], summary["settings"]["total_steps"]) == (2 * 1088 + 12, 6)
    assert "RAPL" in summary["unmeasured"]["energy_j"]
    assert "backward" in capfd.readouterr().err


@pytest.mark.trainer
def test_nothing_of_ours_is_in_the_model_and_all_is_undone():
    loops.train("fabric"), loops.train("accelerate")
    before, pickles = hooked_names(), []
    net = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    bare = pickle.dumps(net)
    with cofrecord(folder="cof"):
        assert hooked_names() != before
        net(torch.ones(2)).sum().backward()
        net.zero_grad()
        torch.save(net, saved := io.BytesIO())
        pickles += [pickle.dumps(copy.deepcopy(net)), saved.getvalue()]
        imported = torch.save, nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_
        assert (vars(net).keys(), net._compiled_call_impl) == (vars(pickle.loads(bare)).keys(), None)
        assert torch.jit.script(net)(torch.ones(2)).shape == (2,)
    assert hooked_names() == before
    assert pickle.loads(pickle.dumps(imported)) == imported
    assert not [data for data in pickles if b"cofcallbacks" in data]


@pytest.mark.parametrize("pickler", ["cloudpickle", "dill"])
def test_a_class_that_is_pickled_whole_has_nothing_of_ours_after_a_compile(pickler):
    pickler = pytest.importorskip(pickler)

    class Local(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(2, 1)

        def forward(self, x):
            return self.layer(x)

    clock, net, batch = Clock(), Local(), torch.ones(2)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    with cofrecord([CofTimer(device=clock.device())], folder="cof") as recording:
        for _ in range(3):
            loss = torch.compile(lambda x: 2 * x, backend="eager")(net(batch))
            clock.sleep(0.01)
            loss.backward()
            copied = pickler.loads(data := pickler.dumps(net))
            assert torch.equal(copied.layer.weight, net.layer.weight)
            optimizer.step()
    assert b"cofcallbacks" not in data
    assert (Local._compiled_call_impl, copied(batch).shape) == (None, (1,))
    assert recording.run.table("steps")["forward_s"].tolist() == approx([0.01] * 3)


class OwnCall(nn.Module):
    """As transformers' layers do. Dynamo then traces Module.__call__ itself."""

    def __call__(self, *args):
        return super().__call__(*args)

    def forward(self, x):
        return x.sin()


class Broken(nn.Module):
    def __init__(self, breaks):
        super().__init__()
        self.first, self.second, self.breaks = OwnCall(), nn.Linear(4, 1), breaks

    def forward(self, x):
        with cofphase("inside"):
            x = self.first(x)
        if self.breaks:
            torch._dynamo.graph_break()
        return self.second(x).sum()


def compiled_training(way, graphs):
    """Returns a function that trains for three steps and validates."""
    torch.manual_seed(0)
    net = Broken(way.endswith("break"))
    optimizer = torch.optim.SGD(net.parameters(), 0.1)

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    def compiled(function):
        return torch.compile(function, backend=backend, fullgraph=way in ("model", "function"))

    model = compiled(net) if way.startswith("model") else compiled(lambda x: net(x)) if way == "function" else net
    if way == "in place":
        net.compile(backend=backend)

    def step(batch):
        model(batch).backward()
        None if way.startswith("step") else nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()

    whole = compiled(step) if way.startswith("step") else step

    def train():
        for batch in torch.utils.data.DataLoader(torch.ones(6, 4), 2):
            whole(batch)
        with torch.no_grad():
            for batch in torch.utils.data.DataLoader(torch.ones(4, 4), 2):
                model(batch)
        return [weights.tolist() for weights in net.parameters()]

    return train


@pytest.mark.parametrize("starts_warm", [False, pytest.param(True, marks=pytest.mark.recent_torch)])
@pytest.mark.parametrize("way", ["model", "model with a break", "in place", "function", "step", "step with a break"])
def test_compiled_code_gets_no_new_graph_break_or_recompile(way, starts_warm):
    from torch._dynamo.utils import counters, guard_failures

    def outcome(recording):
        torch.compiler.reset()
        counters.clear()
        train = compiled_training(way, graphs := [])
        train() if starts_warm else None
        with recording:
            train()
        return train(), graphs, sum(counters["graph_break"].values()), sum(map(len, guard_failures.values()))

    assert outcome(cofrecord([CofTimer(), CofMem()], folder="cof")) == outcome(torch.enable_grad())
    summary = load_run("cof").summary
    assert (summary["steps"], summary["samples"]) == (3, 6)
    assert min(summary["time_s"][phase] for phase in ("forward", "backward", "optimizer", "validation")) > 0


@pytest.mark.parametrize("has_own_call", [False, True])
def test_a_model_whose_class_is_defined_after_a_compile_is_seen(has_own_call):
    clock = Clock()
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    with timed(clock) as recording:

        class Late(OwnCall if has_own_call else nn.Module):
            def forward(self, x):
                clock.sleep(0.02)
                return x * self.scale

        net = Late()
        net.scale = nn.Parameter(torch.ones(()))
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for _ in range(5):
            net(2).backward()
            optimizer.step()
    assert (recording.run.summary["time_s"]["forward"], recording.run.summary["settings"]["model"]) == (
        approx(0.1),
        "Late",
    )


@pytest.mark.recent_torch
def test_each_way_to_save_is_a_checkpoint():
    import torch.distributed.checkpoint as sharded
    from safetensors.torch import save_file

    state = {"weights": torch.ones(2)}
    saves = [
        lambda: torch.save(state, "zipped.pt"),
        lambda: torch.save(state, "old.pt", _use_new_zipfile_serialization=False),
        lambda: save_file(state, "safe.safetensors"),
        lambda: sharded.save(state, checkpoint_id="sharded", no_dist=True),
        lambda: pickle.dumps(state),
    ]
    with cofrecord([CofTimer()], folder="cof") as recording:
        loops.train("torch", Plant(actions={"other": lambda call: saves[call - 1]()}), steps=5)
    assert recording.run.table("spans").query("name == 'checkpoint'")["step"].unique().tolist() == [1, 2, 3, 4]


def test_training_on_a_second_thread_is_said_to_be_unseen(caplog):
    with cofrecord([CofTimer()], folder="cof") as recording:
        loops.train("torch")
        thread = threading.Thread(target=loops.train, args=["torch"])
        thread.start(), thread.join()
    assert (recording.run.summary["steps"], len(caplog.messages)) == (6, 1)
    assert "second thread" in recording.run.summary["unmeasured"]["threads"]


@pytest.mark.parametrize(
    "given",
    [
        lambda step, ids: [{"input_ids": ids[:, :4]}],
        lambda step, ids: [{"input_ids": ids}] * (1 + (step > 2)),
        lambda step, ids: [{"input_ids": ids, "logits_to_keep": 1}],
    ],
    ids=["cropped", "a second pass later", "few logits"],
)
def test_the_mfu_is_null_where_the_model_does_not_get_each_batch_whole_and_once(given):
    net = texts.llama()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    with cofrecord([CofTimer(peak_flops=1e9)], folder="cof") as recording:
        for step, batch in enumerate(loops.loader(str, 6)):
            sum(net(**inputs).logits.sum() for inputs in given(step, batch["input_ids"])).backward()
            optimizer.step()
    summary = recording.run.summary
    assert (summary["mfu"], "flops_per_step" in summary["unmeasured"]["mfu"]) == (None, True)


@pytest.mark.recent_torch
@pytest.mark.parametrize(("sizes", "flops"), [([4] * 6, 2 * 2 * 4 * 8 * 16), ([4, 4, 4, 8, 8, 8], None)])
def test_flops_are_counted_without_a_loader_while_the_inputs_keep_their_size(sizes, flops):
    net = nn.Linear(8, 16)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    with cofrecord([CofTimer(flops_per_step="count", peak_flops=1e9)], folder="cof") as recording:
        for size in sizes:
            net(torch.ones(size, 8)).sum().backward()
            optimizer.step()
    assert (recording.run.summary["mfu_basis"] or {}).get("flops") == flops


def test_an_update_inside_a_graph_ends_the_step_and_has_no_time_of_its_own():
    class Plain(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for weights in self.param_groups[0]["params"]:
                weights -= weights.grad

    net = nn.Linear(1, 1)
    optimizer = Plain(net.parameters(), {})
    update = torch.compile(lambda: optimizer.step(), backend="eager", fullgraph=True)
    with cofrecord(folder="cof") as recording:
        for batch in torch.utils.data.DataLoader(torch.ones(8, 1), 2):
            net(batch).sum().backward()
            update()
    summary = recording.run.summary
    assert (summary["steps"], summary["samples"], summary["time_s"]["optimizer"]) == (4, 8, None)
    assert "compiled function" in summary["unmeasured"]["time_s.optimizer"]


def test_a_phase_of_the_users_takes_its_time_from_ours_and_appears_beside_them():
    from torch.utils.tensorboard import SummaryWriter

    clock = Clock()
    net = planted.Net(plant := Plant(clock.sleep, forward=0.03, validation=0.01))
    optimizer, batch = planted.Adam(net.parameters(), plant), next(iter(loops.loader(str, 1)))

    @cofphase("Roll out")
    @torch.no_grad()
    def roll_out():
        net.eval()(**batch)
        with cofphase("reward"):
            clock.sleep(0.002)

    with SummaryWriter("logs") as writer, timed(clock, folder=None, writer=writer) as recording:
        with cofphase("download"):
            clock.sleep(2)
        for _ in range(10):
            roll_out()
            net.train()(**batch)["loss"].backward()
            optimizer.step()
            with cofphase("AVERAGE" if plant.calls["optimizer"] > 5 else "average"), coftimer("by hand"):
                clock.sleep(0.005)
            recording.log(loss=0.5)
        with cofphase("Validation"):
            net(**batch)["loss"].backward()
            optimizer.step()
    summary = recording.run.summary
    expected_s = {"download": 2, "Roll out": 0.1, "reward": 0.02, "average": 0.05, "forward": 0.3, "validation": 0.03}
    assert {phase: summary["time_s"][phase] for phase in expected_s} == approx(expected_s)
    assert sum(filter(None, summary["time_s"].values())) == approx(summary["wall_s"])
    assert [summary["phase_s"][phase]["mean"] for phase in ("Roll out", "average")] == approx([0.01, 0.005])
    assert (summary["steps"], recording.run.path) == (10, Path("logs/cof").absolute())
    curves = scalars("logs")
    assert (curves["cof_time/average_ms"], curves["loss"]) == ({10: approx(5)}, {10: 0.5})
    assert "cof_timer/by hand_ms" in curves


@pytest.mark.trainer
def test_a_phase_under_a_trainer(framework):
    clock = Clock()
    actions = {"forward": lambda call: cofphase("loss")(clock.sleep)(0.004)}
    actions["validation"] = lambda call: cofphase("metrics")(clock.sleep)(0.5)
    plant = Plant(clock.sleep, actions, forward=0.03, validation=0.01)
    planted.train(framework, [CofTimer(device=clock.device()), CofMem()], plant, validate_every=3)
    summary = load_run(".").summary
    times_s = [summary["time_s"][phase] for phase in ("loss", "forward", "metrics", "validation")]
    assert (times_s, summary["wall_s"]) == (approx([0.024, 0.18, 2.0, 0.04]), approx(2.244))
    assert summary["phase_s"]["loss"]["p50"] == approx(0.004)


def test_phases_beyond_the_limit_count_in_others_and_none_is_kept_outside_a_recording(caplog):
    clock = Clock()
    with cofphase("before"):
        clock.sleep(1)
    with timed(clock) as recording:
        for number in range(40):
            cofphase(f"part {number}")(clock.sleep)(1)
        thread = threading.Thread(target=cofphase("elsewhere")(time.sleep), args=(0,))
        thread.start(), thread.join()
    time_s = recording.run.summary["time_s"]
    assert (time_s["part 31"], time_s["startup"]) == (1, approx(8))
    assert not {"part 32", "before", "elsewhere"} & time_s.keys()
    assert sum("32 phases" in message for message in caplog.messages) == 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: cofphase(print), "Decorate with"),
        (lambda: cofphase(" "), "printable"),
        (lambda: cofphase("a\nb"), "printable"),
        (lambda: cofphase("Step"), "Choose another"),
        (lambda: cofrecord(CofTimer()), "a list of ours"),
        (lambda: cofrecord(writer="logs"), "SummaryWriter"),
        (lambda: cofrecord(total_steps=0), "1 or more"),
        (lambda: cofrecord().count(samples=torch.ones(2)), "one element"),
        (lambda: cofrecord().log(loss="low"), "loss must be a number"),
    ],
)
def test_bad_arguments_name_the_remedy(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("phase", ["data", "forward", "backward", "optimizer", "other", "validation", "checkpoint"])
def test_an_error_is_recorded_where_it_was_raised(phase):
    before = hooked_names()
    plant = Plant(actions={phase: lambda call: 1 / (call - (1 if phase == "checkpoint" else 3))})
    with pytest.raises(ZeroDivisionError), cofrecord(folder="cof"):
        loops.train("torch", plant, every=3)
    failure = load_run("cof").summary["failure"]
    assert (failure["step"], failure["phase"], hooked_names()) == (3, phase, before)


def test_a_fault_of_ours_costs_one_warning_and_unhooks_torch(lenient, monkeypatch, caplog):
    monkeypatch.setattr(LoopAdapter, "update", lambda *args: 1 / 0)
    before, plant = hooked_names(), Plant()
    with cofrecord([CofTimer()], folder="cof") as recording:
        loops.train("torch", plant)
        recording.count(samples=1)
        assert {**hooked_names(), "finders": None} == {**before, "finders": None}
    assert (plant.calls["optimizer"], len(caplog.messages)) == (6, 1)
    assert "ZeroDivisionError" in recording.run.summary["unmeasured"]["recording"]


def test_switched_off_it_hooks_and_writes_nothing(monkeypatch):
    monkeypatch.setenv("COF_DISABLE", "1")
    before = hooked_names()
    with cofrecord() as recording, cofphase("all"):
        assert hooked_names() == before
        recording.count(samples=1), recording.log(loss=1)
    assert (recording.run, list(Path().iterdir())) == (None, [])


@pytest.mark.trainer
@pytest.mark.parametrize("has_its_own", [True, False])
def test_it_stands_back_for_a_trainer_which_records_into_its_folder(framework, has_its_own):
    seen = []
    plant = Plant(actions={"forward": lambda call: seen.append(vars(nn.Module)["_compiled_call_impl"])})
    with cofrecord([CofTimer(), CofMem()], folder="mine") as recording:
        planted.Net(None)(**next(iter(loops.loader(str, 1))))
        trainer, _ = planted.train(framework, [CofTimer()] * has_its_own, plant)
    summary = recording.run.summary
    assert [summary[key] for key in ("framework", "segments", "steps")] == [framework, 1, 6]
    assert (recording.run.path.name, summary["memory"]["parameters_bytes"], seen) == ("mine", 1088, [None] * 6)
    callbacks = getattr(trainer, "callback_handler", trainer).callbacks
    assert [type(each).__name__ for each in callbacks if isinstance(each, CofMem)] == []


def test_a_loop_may_have_a_trainer_validate_and_go_on():
    clock = Clock()
    plant = Plant(clock.sleep, forward=0.03, validation=0.01)
    module, trainer = planted.module_class()(plant), planted.lightning_trainer([])
    plant.actions["other"] = lambda call: call == 3 and trainer.validate(module, planted.loader(None, 2), verbose=False)
    with timed(clock) as recording:
        loops.train("torch", plant)
    summary = recording.run.summary
    assert (summary["framework"], summary["steps"], summary["time_s"]["validation"]) == ("torch", 6, approx(0.02))


@pytest.mark.trainer
def test_fabrics_loggers_get_the_curves():
    from lightning.fabric import Fabric
    from lightning.fabric.loggers import CSVLogger, TensorBoardLogger

    loggers = [TensorBoardLogger("boards"), CSVLogger("tables")]
    fabric = Fabric(accelerator="cpu", loggers=loggers, plugins=planted.no_mpi("lightning.fabric"))
    net = planted.Net(None)
    model, optimizer = fabric.setup(net, planted.Adam(net.parameters(), None))
    with cofrecord(folder="cof"):
        for batch in fabric.setup_dataloaders(loops.loader(str, 60)):
            fabric.backward(model(**batch)["loss"])
            optimizer.step()
    assert list(scalars("boards")["cof_time/forward_ms"]) == [50, 60]
    assert "cof_speed/samples_per_s" in next(Path("tables").rglob("metrics.csv")).read_text()


def test_a_callback_given_to_fabric_raises_with_the_remedy():
    from lightning.fabric import Fabric

    fabric = Fabric(accelerator="cpu", callbacks=[timer := CofTimer()], plugins=planted.no_mpi("lightning.fabric"))
    _, optimizer = fabric.setup(net := nn.Linear(1, 1), torch.optim.SGD(net.parameters(), 0.1))
    with pytest.raises(InputError, match=r"cofrecord\(callbacks=\[CofTimer\(\)\]\)"):
        optimizer.step()
    with cofrecord([timer], folder="cof") as recording:
        net(torch.ones(1)).backward()
        optimizer.step()
    assert recording.run.summary["steps"] == 1


@pytest.mark.recent_torch
def test_the_profiler_and_the_flop_counter_leave_validation_out():
    callbacks = [CofTimer(flops_per_step="count", peak_flops=1e9), CofProfiler(skip_steps=3, steps=2)]
    with cofrecord(callbacks, folder="cof") as recording:
        with torch.no_grad():
            net = planted.Net(None).eval()
            [net(**batch) for batch in loops.loader(str, 3)]
        loops.train("torch", steps=12, every=3)
    run = recording.run
    assert run.table("ops").set_index("name")["calls"]["aten::embedding"] == 2
    assert run.table("steps").query("profiled == True")["step"].tolist()[:2] == [5, 6]
    assert run.summary["mfu_basis"]["flops"] == 3 * 2 * 8 * 16


def test_a_transformers_model_gets_an_mfu_from_its_layers():
    from torch.utils.flop_counter import FlopCounterMode
    from transformers import GPT2Config, GPT2LMHeadModel

    net = GPT2LMHeadModel(
        GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=2, attn_implementation="eager")
    )
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    with cofrecord([CofTimer(peak_flops=1e9)], folder="cof") as recording:
        for batch in loops.loader(str, 6):
            net(**batch).loss.backward()
            optimizer.step()
    with FlopCounterMode(display=False) as counter:
        net(**batch).loss.backward()
    assert recording.run.summary["mfu_basis"]["flops"] * 32 == approx(counter.get_total_flops())


def test_the_loop_may_run_on_another_thread_and_load_in_workers():
    def train():
        net = nn.Linear(1, 1)
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for batch in torch.utils.data.DataLoader(torch.ones(12, 1), 2, num_workers=1, collate_fn=collate):
            net(batch).sum().backward()
            optimizer.step()

    def collate(rows):
        return nn.Linear(1, 1)(torch.stack(rows)).detach()

    with cofrecord(folder="cof") as recording:
        thread = threading.Thread(target=train)
        thread.start(), thread.join()
    assert [recording.run.summary[key] for key in ("steps", "segments", "status")] == [6, 1, "completed"]
