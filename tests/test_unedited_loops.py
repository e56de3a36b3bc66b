"""Scripts that know nothing of us, under `cof run` and `cof-sweep`."""

import json
import sys
from pathlib import Path

import pytest
from pytest import approx
from support import loops
from support.commands import COF_SWEEP, ROOT, cof, run, torchrun, write_json

from cofcallbacks import load_run

TWO_RANKS = [pytest.param(kind, "ddp", marks=pytest.mark.slow) for kind in ("fabric", "accelerate")]
TWO_RANKS += [("torch", "ddp"), pytest.param("torch", "fsdp", marks=[pytest.mark.slow, pytest.mark.recent_torch])]
ONE_RANK = [("torch", None), *(pytest.param(kind, None, marks=pytest.mark.slow) for kind in ("fabric", "accelerate"))]
DELAYS = {"data": 0.01, "forward": 0.02, "backward": 0.03, "optimizer": 0.015, "other": 0.005}
TRAIN = """
net = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(net.parameters(), 0.1)
for step, batch in enumerate(torch.utils.data.DataLoader(torch.ones(12, 1), 2), 1):
    net(batch).sum().backward()
    {before_the_update}
    optimizer.step()
"""


def script(*parts, before_the_update="pass"):
    Path("train.py").write_text("\n".join(parts).format(before_the_update=before_the_update))
    return "-o", "out", "--", sys.executable, "train.py"


@pytest.mark.parametrize(("kind", "sharding"), [*ONE_RANK, *TWO_RANKS])
def test_each_phase_has_its_delay_and_the_weights_do_not_change(kind, sharding):
    """Real sleeps only ever run long, so this checks floors. The accuracy benchmark checks the ceilings."""
    ranks, start = (2, torchrun(2)) if sharding else (1, [sys.executable])

    def command(name, delays):
        return *start, loops.__file__, kind, 20, name, json.dumps(delays), *filter(None, [sharding])

    done = cof("run", "-o", "out", "--", *command("recorded", DELAYS | {"validation": 0.01, "checkpoint": 0.05}))
    run(*command("bare", {}))
    for rank in range(ranks):
        assert Path(f"recorded-{rank}.json").read_text() == Path(f"bare-{rank}.json").read_text()
    summary = load_run("out").summary
    facts = [summary[key] for key in ("framework", "segments", "ranks", "status", "complete", "steps", "samples")]
    assert facts == [kind, 1, ranks, "completed", True, 20, 80 * ranks]
    assert all(summary["phase_s"][phase]["p50"] >= delay_s for phase, delay_s in DELAYS.items())
    assert summary["time_s"]["validation"] >= 0.08 and summary["time_s"]["checkpoint"] >= 0.1 / ranks
    assert sum(filter(None, summary["time_s"].values())) == approx(summary["wall_s"])
    for part in ("parameters", "gradients"):
        assert summary["memory"][f"{part}_bytes"] == (544 if sharding == "fsdp" else 1088)
    assert done.stderr.count("whole step") == 1


@pytest.mark.parametrize("trains", [TRAIN, "from support import planted; planted.train('lightning', [])"])
def test_the_time_before_the_first_step_is_start_up_with_the_imports(trains):
    looks = "torch.nn.Linear(1, 1)(next(iter(torch.utils.data.DataLoader(torch.ones(1, 1)))))"
    head = f"import sys, time; sys.path.insert(0, {str(ROOT / 'tests')!r}); time.sleep(1.5); import torch"
    cof("run", *script(head, looks, trains))
    summary = load_run("out").summary
    assert (summary["segments"], summary["steps"]) == (1, 6)
    assert load_run("out").rows.segment.statuses[0].launch_s > 1.5
    assert 1.5 < summary["time_s"]["startup"] < summary["wall_s"] < summary["launcher"]["duration_s"]


@pytest.mark.slow
@pytest.mark.parametrize("trains", [TRAIN, "from support import planted; planted.train('lightning', [])"])
def test_a_sweep_leaves_the_imports_out_for_a_loop_as_for_a_trainer(trains):
    script(f"import sys, time; sys.path.insert(0, {str(ROOT / 'tests')!r}); time.sleep(1.5); import torch", trains)
    run(COF_SWEEP, write_json("grid.json", {"program": "train.py", "parameters": {"mode": ["a"]}}))
    (record,) = map(load_run, Path("cof_sweeps/grid/runs").iterdir())
    assert (record.summary["steps"], record.rows.segment.statuses[0].launch_s) == (6, 0)
    assert record.summary["wall_s"] < record.summary["launcher"]["duration_s"] - 1.5


def test_a_sweep_has_the_start_of_the_first_loaders_workers():
    slow = "class Slow(list):\n    def __iter__(self):\n        time.sleep(0.5)\n        return super().__iter__()"
    script("import time, torch", slow, TRAIN.replace("1), 2)", "1), 2, sampler=Slow(range(12)), num_workers=1)"))
    run(COF_SWEEP, write_json("grid.json", {"program": "train.py", "parameters": {"mode": ["a"]}}))
    (record,) = map(load_run, Path("cof_sweeps/grid/runs").iterdir())
    assert (record.summary["steps"], record.summary["time_s"]["startup"] >= 0.5) == (6, True)


def test_a_script_with_its_own_recording_gets_one_segment_with_the_providers_too():
    block = "".join(f"    {line}\n" for line in TRAIN.splitlines()) + "    recording.log(loss=2)"
    head = "from cofcallbacks import cofphase, cofrecord, CofTimer\nimport torch"
    done = cof("run", *script(head, "with cofrecord([CofTimer()], folder='unused') as recording:", block))
    summary = load_run("out").summary
    assert (summary["segments"], summary["steps"], summary["metrics"]) == (1, 6, {"loss": 2})
    assert (summary["memory"]["parameters_bytes"], done.stderr.count("whole step")) == (8, 1)
    assert not Path("unused").exists()


@pytest.mark.parametrize(
    ("line", "exit_status", "status", "step"),
    [("assert step < 3", 1, "failed", 3), ("torch.empty(2**60, dtype=torch.uint8)", 1, "oom", 1)],
)
def test_an_error_that_ends_the_script_is_in_the_record(line, exit_status, status, step):
    cof("run", *script("import torch", TRAIN, before_the_update=line), status=exit_status)
    summary = load_run("out").summary
    assert (summary["status"], summary["failure"]["step"], summary["steps"]) == (status, step, step - 1)
    assert line in summary["failure"]["traceback"]


def test_a_script_that_only_runs_a_model_is_told_that_no_step_was_seen():
    done = cof("run", *script("import torch", "torch.nn.Linear(1, 1)(torch.ones(2**26, 1))"))
    summary = load_run("out").summary
    assert (summary["steps"], summary["status"], summary["peak_memory_bytes"] > 2**29) == (0, "completed", True)
    assert "no step was seen" in done.stderr.lower()


@pytest.mark.slow
def test_spawned_loaders_workers_record_nothing():
    parts = """
import torch
class Rows(torch.utils.data.Dataset):
    def __len__(self): return 12
    def __getitem__(self, index): return torch.nn.Linear(1, 1)(torch.ones(1)).detach()
if __name__ == "__main__":
"""
    train = TRAIN.replace("torch.ones(12, 1), 2", "Rows(), 2, num_workers=1, multiprocessing_context='spawn'")
    cof("run", *script(parts, *(f"    {line}" for line in train.splitlines())))
    assert [load_run("out").summary[key] for key in ("segments", "steps", "samples")] == [1, 6, 12]


@pytest.mark.slow
def test_a_sweep_ranks_the_example_and_its_advice_speaks_of_the_loader():
    grid = {"program": str(ROOT / "examples/train_plain.py"), "parameters": {"load-ms": [0, 5], "epochs": [1]}}
    run(COF_SWEEP, write_json("grid.json", grid))
    summaries = [load_run(folder).summary for folder in Path("cof_sweeps/grid/runs").iterdir()]
    slow, fast = sorted(summaries, key=lambda summary: summary["samples_per_s"])
    assert (slow["framework"], slow["samples"], fast["samples"]) == ("torch", 1024, 1024)
    assert slow["findings"][0]["kind"] == "input"
    assert "`num_workers` is 0" in slow["findings"][0]["advice"]


def test_nothing_of_the_scripts_is_kept_alive():
    """A loader's iterator that only the garbage collector frees waits five seconds for each of its workers."""
    code = """
import gc, weakref, torch
torch.optim.SGD([torch.ones(1)], 0.1)
gc.disable()
def train():
    loader, net = torch.utils.data.DataLoader(torch.ones(8, 1), 2), torch.nn.Linear(1, 1)
    optimizer, batches = torch.optim.SGD(net.parameters(), 0.1), iter(loader)
    for batch in batches:
        (loss := net(batch).sum()).backward()
        optimizer.step()
    return [weakref.ref(thing) for thing in (loader, net, optimizer, batches, batch, loss)]
print([ref() for ref in train()])
"""
    assert cof("run", *script(code)).stdout == f"{[None] * 6}\n"
