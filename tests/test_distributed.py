"""Several ranks, on gloo."""

import json
from pathlib import Path

import pytest
from pytest import approx
from support.commands import SCRIPT, cof, python, run, scalars, torchrun
from support.planted import BATCH

from cofcallbacks import load_run

pytestmark = pytest.mark.trainer

PARAMETER_BYTES = 4 * (16 * 8 + 8 * 16 + 16)


def options(**values):
    return "--options", json.dumps(values)


@pytest.mark.recent_torch
@pytest.mark.slow
def test_three_ranks_keep_their_weights_and_list_every_collective(framework):
    """More steps than the Flight Recorder's ring holds. The bare run follows in the same processes."""
    ring, steps = 100, 120
    ddp = {"strategy": "ddp", "devices": 3} if framework == "lightning" else {"ddp_find_unused_parameters": False}
    job = (SCRIPT[1], framework, "--callbacks", "CofTimer CofMem CofComm", "--steps", steps, "--also_bare")
    command = (*torchrun(3), *job, *options(batches=3 * steps, **ddp))
    done = cof("run", "-p", "links", "-o", "out", "--", *command, env={"TORCH_FR_BUFFER_SIZE": str(ring)})
    assert done.stdout.count("identical True") == 3
    assert done.stderr.count("Reopen with") == 1

    record = load_run("out")
    summary, collectives = record.summary, record.table("collectives")
    assert (summary["segments"], summary["ranks"], summary["status"]) == (1, 3, "completed")
    assert (summary["steps"], summary["samples"]) == (steps, 3 * steps * BATCH)
    gradients = collectives.query("op == 'all_reduce' and phase == 'backward'")
    by_step = gradients.groupby(["rank", "step"])["bytes"].sum()
    assert (len(by_step), set(by_step)) == (3 * steps, {PARAMETER_BYTES})
    assert "collectives" not in summary["unmeasured"]
    timed = gradients.dropna(subset="duration_s")
    assert set(timed["step"]) == {6, 7, 8}
    assert (timed["bus_bytes_per_s"] * timed["duration_s"]).tolist() == approx([PARAMETER_BYTES * 4 / 3] * 9)
    loopback = record.table("links").query("link == 'lo'")
    assert loopback["sent_bytes"].sum() > steps * PARAMETER_BYTES
    assert (set(loopback["scope"]), loopback["step"].max()) == ({"whole port"}, steps)


@pytest.mark.parametrize(("framework", "phase"), [("lightning", "forward"), ("transformers", "data")])
def test_a_slow_rank_is_the_first_finding(framework, phase):
    """Lightning's own launcher, and torchrun."""
    slow = ("--callbacks", "CofTimer CofMem", "--steps", 20, "--delays", json.dumps({phase: 0.1}), "--slow_rank", 1)
    if framework == "lightning":
        run(*SCRIPT, framework, *slow, *options(strategy="ddp", devices=2, batches=40))
    else:
        run(*torchrun(2), SCRIPT[1], framework, *slow, *options(batches=60))
    summary = load_run(".").summary
    finding = summary["findings"][0]
    assert (finding["kind"], finding["rank"]) == ("straggler", 1)
    assert f"more in {phase}" in finding["evidence"]
    assert list(scalars(".")["cof_speed/samples_per_s"].values()) == [approx(summary["samples_per_s"], rel=0.5)]


@pytest.mark.slow
def test_ddp_spawn_records_from_its_workers_and_names_the_rank_that_raised():
    spawn = options(strategy="ddp_spawn", devices=2, batches=16)
    run(*SCRIPT, "lightning", "--callbacks", "CofTimer CofMem", "--fault", "raise", "forward", 5, 1, *spawn, status=1)
    summary = load_run(".").summary
    assert (summary["status"], summary["ranks"], summary["steps"]) == ("failed", 2, 4)
    assert [summary["failure"][key] for key in ("rank", "step", "phase")] == [1, 5, "forward"]


def test_a_rank_that_is_killed_hangs_nothing():
    fault = ("--fault", "SIGKILL", "forward", 15, 1, "--forward_s", 0.1, "--steps", 30, *options(batches=60))
    cof("run", "-o", "out", "--", *torchrun(2), SCRIPT[1], "transformers", *fault, status=1)
    summary = load_run("out").summary
    assert summary["status"] == "failed"
    assert 1 <= summary["steps"] <= 14


@pytest.mark.recent_torch
def test_we_add_no_collective_even_where_only_rank_0_has_the_callbacks():
    python("""
import os, torch
from cofcallbacks import CofEnergy, CofMem, CofTimer
from cofcallbacks.recording.flight_recorder import flight_records
from support.planted import train

def collectives(callbacks):
    before = len(flight_records()["_dump_fr_trace"])
    train("transformers", callbacks, steps=4, batches=8, validate_every=2)
    return [(r["profiling_name"], r["input_sizes"]) for r in flight_records()["_dump_fr_trace"][before:]]

if "RANK" in os.environ:
    collectives([])
    bare = collectives([])
    assert collectives([CofTimer(), CofMem(), CofEnergy()] if os.environ["RANK"] == "0" else []) == bare != []
""")
    done = run(*torchrun(2), "snippet.py")
    assert "nothing from rank 1" in done.stderr
    summary = load_run(".").summary
    assert (summary["missing_ranks"], summary["samples"], summary["status"]) == ([1], None, "unfinished")


@pytest.mark.recent_torch
@pytest.mark.slow
def test_fsdp2_counts_a_ranks_shard_and_its_gathers():
    Path("fsdp.py").write_text(f"""
import sys
sys.path.insert(0, {str(Path(__file__).parent)!r})
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from lightning.pytorch.strategies import DDPStrategy
from cofcallbacks import CofComm, CofMem, CofTimer
from support import planted

class Sharded(planted.module_class()):
    def configure_model(self):
        fully_shard(self.net, mesh=init_device_mesh("cpu", (2,)))

class NoWrapper(DDPStrategy):
    def configure_ddp(self):
        pass

callbacks = [CofTimer(), CofMem(), CofComm()]
trainer = planted.lightning_trainer(callbacks, 10, strategy=NoWrapper(), devices=2, limit_val_batches=0)
trainer.fit(Sharded(None), planted.loader(None, 20))
""")
    run(*torchrun(2), "fsdp.py")
    record = load_run(".")
    assert record.summary["memory"]["parameters_bytes"] == PARAMETER_BYTES // 2
    collectives = record.table("collectives").query("rank == 0 and step == 4")
    assert collectives.query("op == 'all_gather' and phase == 'forward'")["bytes"].tolist() == [PARAMETER_BYTES // 2]
    assert collectives.query("op != 'all_gather' and phase == 'backward'")["bytes"].tolist() == [PARAMETER_BYTES]


def test_a_collective_that_never_retires_holds_up_no_other(monkeypatch):
    """As NCCL's for batch_isend_irecv. Those that retire late still get their duration."""
    import time
    from collections import deque
    from itertools import count

    from support.records import Loop

    from cofcallbacks import CofComm
    from cofcallbacks.probes import comm, torch_private

    ring, ids = deque(maxlen=100), count()

    def all_reduce():
        if ring and ring[-1]["record_id"] != 3:
            ring[-1] |= {"retired": True, "duration_ms": 2.0}
        record = {"record_id": next(ids), "retired": False, "time_created_ns": time.time_ns(), "process_group": ("0",)}
        ring.append(record | {"profiling_name": "nccl:all_reduce", "input_dtypes": ["Float"], "input_sizes": [[5]]})

    monkeypatch.setenv("TORCH_NCCL_TRACE_BUFFER_SIZE", "100")
    monkeypatch.setattr("torch.distributed.is_initialized", lambda: True)
    monkeypatch.setattr(comm, "flight_records", lambda: {"nccl": [dict(record) for record in ring]})
    monkeypatch.setattr(torch_private, "group_size", lambda name: 2)
    listed = Loop(CofComm(durations=False)).steps(1000, backward=all_reduce).finish().table("collectives")
    assert (listed["step"].tolist(), set(listed["phase"])) == (list(range(1, 1001)), {"backward"})
    assert listed.loc[listed["duration_s"].isna(), "step"].tolist() == [4, 1000]


@pytest.mark.recent_torch
def test_overwritten_collectives_are_counted():
    code = """
import torch, torch.distributed as dist
from cofcallbacks import CofComm
from support.records import Loop
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
burst = lambda: [dist.all_reduce(torch.ones(1)) for _ in range(80)]
Loop(CofComm(durations=False)).steps(1, backward=burst).finish()
"""
    python(code, env={"TORCH_FR_BUFFER_SIZE": "50"})
    record = load_run(".")
    assert len(record.table("collectives")) == 50
    assert record.summary["unmeasured"]["comm.overflow"].startswith("30 were overwritten")
