"""Whatever goes wrong, the training is not harmed by us, and the record opens and says what happened."""

import errno
import json
import logging
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from benchmarks.endurance import kill_trial
from pytest import approx
from support.commands import ROOT, SCRIPT, cof, files_holding, run, wait_until
from support.planted import Plant, train
from support.records import Loop
from support.simulated import Gpu

from cofcallbacks import CofMem, CofTimer, load_run
from cofcallbacks.probes.memory import MemoryProbe
from cofcallbacks.recording.timeline import Timeline
from cofcallbacks.schema import GIB
from cofcallbacks.store import paths


def raises_at(wanted_call, error):
    def action(call):
        if call == wanted_call:
            raise error

    return action


def our_warnings(caplog):
    return [r.getMessage() for r in caplog.records if r.name == "cofcallbacks" and r.levelno >= logging.WARNING]


@pytest.mark.trainer
@pytest.mark.parametrize("phase", ["forward", "backward", "data"])
def test_an_error_leaves_its_step_and_phase(framework, phase):
    # accelerate's loader fetches one batch ahead.
    call = 4 if (framework, phase) == ("transformers", "data") else 3
    with pytest.raises(ZeroDivisionError):
        train(framework, [CofTimer(), CofMem()], Plant(actions={phase: raises_at(call, ZeroDivisionError("planted"))}))
    summary = load_run(".").summary
    failure = summary["failure"]
    assert (summary["status"], summary["steps"]) == ("failed", 2)
    assert (failure["rank"], failure["step"], failure["phase"]) == (0, 3, phase)
    assert "ZeroDivisionError: " in failure["error"]
    assert "in action" in failure["traceback"]


@pytest.mark.trainer
@pytest.mark.parametrize("phase", ["validation", "checkpoint", "optimizer"])
def test_lightning_names_the_phase_around_a_step_too(phase):
    with pytest.raises(KeyError):
        plant = Plant(actions={phase: raises_at(1, KeyError())})
        train("lightning", [CofTimer()], plant, validate_every=1, save_every=1)
    assert load_run(".").summary["failure"]["phase"] == phase


@pytest.mark.trainer
def test_running_out_of_memory_reads_as_such(framework):
    plant = Plant(actions={"forward": lambda call: call == 3 and torch.empty(2**60, dtype=torch.uint8)})
    with pytest.raises(RuntimeError):
        train(framework, [CofTimer(), CofMem()], plant)
    lines = cof("read", ".").stdout.splitlines()
    assert lines[0].startswith("Out of memory on rank 0, at step 3, in forward: ")
    summary = load_run(".").summary
    assert summary["status"] == "oom"
    assert summary["memory"]["parameters_bytes"] > 0
    assert ("per_device_train_batch_size` (now 4)" if framework == "transformers" else "`batch_size` (now 4)") in (
        summary["failure"]["advice"]
    )


@pytest.mark.parametrize(
    ("phase", "split_gib", "reserved_gib", "advice"),
    [
        ("forward", (2, 2, 4, 70), 0, "Activations take the most (70.00 GiB)"),
        ("optimizer", (20, 20, 39, 1), 0, "optimizer's state does not fit"),
        ("backward", (40, 38, 0, 1), 0, "Parameters and gradients take the most (78.00 GiB)"),
        ("forward", (10, 0, 0, 1), 0, "the batch is too large"),
        ("forward", (2, 2, 4, 10), 79, "expandable_segments"),
    ],
)
def test_the_advice_follows_from_the_split_and_a_snapshot_is_saved(phase, split_gib, reserved_gib, advice):
    gpu = Gpu()
    gpu.reserved = reserved_gib * GIB
    loop = Loop(CofMem(snapshot_on_oom=True), device=gpu.device())
    gpu.allocate(sum(split_gib[:3]) * GIB)
    names = ("parameters_bytes", "gradients_bytes", "optimizer_bytes")
    loop.recording.probes.find(MemoryProbe)._note_most(
        {name: size * GIB for name, size in zip(names, split_gib, strict=False)}
    )
    loop.timeline.work("data")
    loop.timeline.enter("forward")
    gpu.allocate(split_gib[3] * GIB)
    loop.timeline.enter(phase)
    summary = loop.finish(torch.cuda.OutOfMemoryError("CUDA out of memory")).summary
    assert advice in summary["failure"]["advice"]
    assert Path("cof", summary["memory"]["snapshot"]).exists()
    assert gpu.history == [{"max_entries": 100_000, "stacks": "python"}, {"enabled": None}]


def test_a_dead_gpu_does_not_hang_the_failure():
    gpu = Gpu()
    loop = Loop(device=gpu.device()).steps(3, forward=0.01)
    gpu.hung = True
    run = loop.steps(2, forward=0.01).finish(RuntimeError("NCCL timeout"))
    assert (run.summary["status"], run.summary["steps"], gpu.waits) == ("failed", 5, 0)


@pytest.mark.trainer
def test_a_full_disk_costs_one_warning(framework, lenient, monkeypatch, caplog):
    def fill_the_disk(call):
        if call == 2:
            full.setattr(paths, "table_file", lambda part, table: Path("/dev/full"))
            time.sleep(0.6)

    with monkeypatch.context() as full:
        trainer, _ = train(framework, [CofTimer(), CofMem()], Plant(actions={"other": fill_the_disk}))
    (warning,) = our_warnings(caplog)
    assert os.strerror(errno.ENOSPC) in warning
    assert getattr(trainer, "global_step", None) == 6 or trainer.state.global_step == 6
    summary = load_run(".").summary
    assert (os.strerror(errno.ENOSPC) in summary["unmeasured"]["record"], summary["complete"]) == (True, False)


@pytest.mark.trainer
def test_a_read_only_folder_costs_one_warning(framework, lenient, monkeypatch, caplog):
    monkeypatch.setenv("COF_RUN_DIR", "/proc/cof")  # Not even root can write there.
    plant = Plant()
    train(framework, [CofTimer(), CofMem()], plant)
    assert (len(our_warnings(caplog)), plant.calls["optimizer"]) == (1, 6)


@pytest.mark.trainer
def test_a_probe_that_fails_is_switched_off_and_noted(framework, lenient, monkeypatch, caplog):
    monkeypatch.setattr(MemoryProbe, "boundary", lambda *args: 1 / 0)
    train(framework, [CofTimer(count_samples=lambda batch: batch["nope"]), CofMem()])
    summary = load_run(".").summary
    assert (summary["status"], summary["steps"], summary["samples"]) == ("completed", 6, None)
    assert "KeyError" in summary["unmeasured"]["samples"]
    assert "ZeroDivisionError" in summary["unmeasured"]["memory"]
    assert len(our_warnings(caplog)) == 2


@pytest.mark.trainer
def test_a_fault_in_the_time_line_ends_the_record_and_not_the_training(framework, lenient, monkeypatch, caplog):
    monkeypatch.setattr(Timeline, "complete_step", lambda *args: 1 / 0)
    plant = Plant()
    train(framework, [CofTimer()], plant, validate_every=2)
    assert (len(our_warnings(caplog)), plant.calls["optimizer"]) == (1, 6)
    assert "ZeroDivisionError" in load_run(".").summary["unmeasured"]["recording"]


def test_strict_mode_raises(monkeypatch):
    monkeypatch.setattr(MemoryProbe, "boundary", lambda *args: 1 / 0)
    loop = Loop(CofMem())
    with pytest.raises(ZeroDivisionError):
        loop.step()
    loop.finish()


@pytest.mark.parametrize(
    ("framework", "name", "status"),
    [
        ("lightning", "SIGTERM", "interrupted"),
        ("lightning", "SIGINT", "interrupted"),
        ("transformers", "SIGINT", "interrupted"),
        ("transformers", "SIGTERM", "unfinished"),
    ],
)
def test_signals(framework, name, status):
    fault = ("--fault", name, "forward", 12, 0, "--forward_s", 0.1, "--steps", 50)
    run(*SCRIPT, framework, "--callbacks", "CofTimer CofMem", *fault, status=None)
    summary = load_run(".").summary
    assert summary["status"] == status
    assert 1 <= summary["steps"] <= 12


def test_secrets_enter_no_record_and_no_report():
    fault = ("--fault", "raise", "forward", 3, 0, "--hub_token", "hf_commandline")
    env = {
        "MY_API_KEY": "sk-environment",
        "NCCL_AUTH_TOKEN": "nccl-secret",
        "NCCL_DEBUG": "WARN",
        "PRIVATE": "unlisted",
    }
    run("git", "init", "-q")
    run("git", "-c", "user.name=x", "-c", "user.email=x@example.com", "commit", "-q", "--allow-empty", "-m", "x")
    run("git", "remote", "add", "origin", "https://me:ghp_inurl@example.com/repo.git")
    Path("train.py").write_text(f"import runpy\nrunpy.run_path({SCRIPT[1]!r})['main']()")
    cof("run", "-o", "out", "--", sys.executable, "train.py", "transformers", *fault, env=env, status=1)
    cof("report", "out", "-o", "out/report.html")
    cof("export", "out", "--csv", "out/tables")
    for secret in ("hf_commandline", "sk-environment", "nccl-secret", "unlisted", "ghp_inurl"):
        assert files_holding("out", secret) == []
    summary = load_run("out").summary
    assert summary["failure"]["error"] == "RuntimeError: planted, with ***"
    assert summary["environment"]["variables"]["NCCL_DEBUG"] == "WARN"


def test_kill_9_at_random_moments_loses_at_most_a_second():
    moments = random.Random(0)
    for trial in range(4):
        # The promise is a second. The writer flushes twice as often, which leaves room for a busy machine.
        assert kill_trial(Path(f"trial-{trial}"), moments.uniform(0, 1.5)) < 1.0


def test_a_killed_run_keeps_the_time_of_the_validation_that_it_was_in():
    code = """
import time
from cofcallbacks.devices.base import Device
from support.records import Loop
Loop(device=Device()).steps(3, **dict.fromkeys(["data", "forward", "backward", "optimizer", "other"], int)).span(
    "validation", lambda: time.sleep(100))
"""
    status = Path("cof/segment-1/rank-0/status.json")
    with subprocess.Popen(
        [sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    ) as process:
        wait_until(lambda: status.exists() and json.loads(status.read_text())["elapsed_s"] > 2)
        process.kill()
    summary = load_run(".").summary
    assert (summary["status"], summary["steps"]) == ("unfinished", 3)
    assert summary["time_s"]["validation"] == approx(summary["wall_s"], rel=0.5)
    assert summary["wall_s"] > 2
