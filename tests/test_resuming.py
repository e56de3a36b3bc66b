"""Real trainings that are resumed, restarted or run side by side: their job, and their curves."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from pytest import approx
from support import planted
from support.commands import cof, run, torchrun
from support.restarting import LOOP, own_goodput
from support.simulated import Clock
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer

from cofcallbacks import CofTimer, cofrecord, load_run


def curves(folder, tag="cof_time/step_ms"):
    """By run, the steps of the points that TensorBoard draws."""
    board = EventMultiplexer(size_guidance={"tensors": 0}).AddRunsFromDirectory(str(folder)).Reload()
    return {name: [event.step for event in board.Tensors(name, tag)] for name in board.Runs()}


def counts(path):
    job = load_run(path).summary["job"]
    return job["steps"], job["restarts"], job["redone_steps"]


def fail(at):
    def action(call):
        if call == at:
            raise KeyError("planted")

    return planted.Plant(actions={"forward": action})


@pytest.mark.trainer
def test_a_trainer_that_failed_and_was_resumed_has_one_job_and_one_curve(framework, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    options = {"steps": 20, "batches": 10, "save_every": 10}
    options |= {"log_every_n_steps" if framework == "lightning" else "logging_steps": 2}
    with pytest.raises(KeyError):
        planted.train(framework, [CofTimer()], fail(17), **options)
    saved = "checkpoint-10" if framework == "transformers" else next(Path("saved").glob("*=10.ckpt"))
    planted.train(framework, [CofTimer()], resume=saved, **options)
    assert counts(".") == (20, 1, 6)
    points = list(range(2 - (framework == "lightning"), 21, 2))
    resumed = curves(load_run(".").path)["tensorboard"]
    # Lightning 2.2 resumes its loggers one step early.
    assert resumed in (points, [1, 3, 5, 7, 10, 12, 14, 16, 18])
    planted.train(framework, [CofTimer()], **options)
    assert counts(".") == (20, 0, 0)
    assert curves(load_run(".").path) == {"tensorboard": resumed, "tensorboard/segment-3": points}


@pytest.mark.trainer
def test_a_resume_into_a_new_folder_finds_the_run_that_wrote_its_checkpoint(framework, monkeypatch):
    from lightning.pytorch.loggers import CSVLogger

    def train(version, plant=None, resume=None):
        folder = f"logs/lightning_logs/version_{version}"
        place = {"logger": CSVLogger("logs")} if framework == "lightning" else {"output_dir": folder}
        planted.train(framework, [CofTimer()], plant, 20, save_every=10, batches=10, resume=resume, **place)

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    for version, at in enumerate((14, 18)):
        with pytest.raises(KeyError):
            train(version, fail(at))
    first = "saved/epoch=0-step=10.ckpt" if framework == "lightning" else "logs/lightning_logs/version_0/checkpoint-10"
    train(2, resume=first)
    shutil.move("logs", "moved")
    assert counts("moved/lightning_logs/version_2") == (20, 1, 3)
    shutil.rmtree("moved/lightning_logs/version_0")
    assert counts("moved/lightning_logs/version_2") == (20, None, None)


def loop(make_optimizer, last, resumes=False, fails=True, folder="cof", says=False, is_real=False):
    """It loads before the recording begins, and saves every 50 steps."""
    model = torch.nn.Linear(2, 1)
    optimizer, done, clock = make_optimizer(model.parameters()), 0, Clock()
    if resumes:
        state, done = torch.load("last.pt")
        optimizer.load_state_dict(state)
    try:
        timer = CofTimer(device=None if is_real else clock.device())
        with cofrecord([timer], folder=folder, steps_done=done if says else None):
            for step in range(done + 1, last + 1):
                model(torch.ones(2)).backward()
                clock.sleep(1e-6)
                optimizer.step()
                if step % 50 == 0:
                    torch.save((optimizer.state_dict(), step), "last.pt")
            if fails:
                raise KeyError("planted")
    except KeyError:
        pass


def sgd(momentum):
    return lambda weights: torch.optim.SGD(weights, 0.01, momentum)


@pytest.mark.parametrize(("optimizer", "says"), [(torch.optim.AdamW, False), (sgd(0), True)])
def test_a_loops_optimizer_or_its_script_tells_the_step(optimizer, says):
    loop(optimizer, 70, says=says)
    loop(optimizer, 160, resumes=True, fails=False, says=says)
    assert counts("cof") == (160, 1, 20)
    assert curves("cof") == {"tensorboard": [50, 100, 150, 160]}


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_a_loop_that_shows_no_step_says_so(momentum):
    loop(sgd(momentum), 70)
    loop(sgd(momentum), 80, resumes=True, fails=False)
    summary = load_run("cof").summary
    assert (*counts("cof"), summary["job"]["goodput"]) == (None, 1, None, None)
    assert "steps_done" in summary["unmeasured"]["job.goodput"]
    assert curves("cof") == {"tensorboard": [50, 70], "tensorboard/segment-2": [30]}


def test_a_loop_in_a_new_record_and_the_steps_that_a_scaler_skipped():
    loop(torch.optim.Adam, 70, folder="runs/a")
    state, done = torch.load("last.pt")
    for each in state["state"].values():
        each["step"] -= 4
    torch.save((state, done), "last.pt")
    loop(torch.optim.Adam, 80, resumes=True, fails=False, folder="runs/b")
    assert counts("runs/b") == (80, 1, 20)


@pytest.mark.parametrize("make_optimizer", [torch.optim.Adam, sgd(0)])
@pytest.mark.parametrize(("fails", "expected"), [(False, (5, 0, 0)), (True, (55, 1, 20))])
def test_saved_weights_alone_are_a_restart_only_of_a_run_that_was_cut_short(
    make_optimizer, fails, expected, no_collections
):
    loop(torch.optim.Adam, 70, fails=fails, is_real=True)  # The file's time tells which save wrote it.
    with cofrecord([CofTimer()], folder="cof", total_steps=expected[0]):
        torch.load("last.pt")
        model = torch.nn.Linear(2, 1)
        optimizer = make_optimizer(model.parameters())
        for _ in range(5):
            model(torch.ones(2)).backward()
            optimizer.step()
    progress = load_run("cof", 2).summary["progress"]
    assert counts("cof") == expected
    assert progress["step"] == progress["total_steps"] == expected[0]


def test_a_count_on_the_device_is_read_without_a_wait():
    loop(torch.optim.Adam, 70)
    model, device = torch.nn.Linear(2, 1), Clock().device()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    optimizer.state[model.weight]["step"] = torch.empty((), device="meta")  # Reading it would raise.
    device.read_later = lambda count: torch.tensor(50.0)
    with cofrecord([CofTimer(device=device)], folder="cof"):
        for _ in range(30):
            model(torch.ones(2)).backward()
            optimizer.step()
    assert counts("cof") == (80, 1, 20)


@pytest.mark.parametrize("steps_done", [-1, 1.5, True, "3"])
def test_steps_done_is_checked(steps_done):
    with pytest.raises((TypeError, ValueError), match="steps_done"):
        cofrecord(steps_done=steps_done)


def test_folds_have_a_curve_each_and_compare(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    loop(torch.optim.Adam, 60, fails=False)
    loop(torch.optim.Adam, 55, fails=False)
    assert (counts("cof:1"), counts("cof:2")) == ((60, 0, 0), (55, 0, 0))
    assert curves("cof") == {"tensorboard": [50, 60], "tensorboard/segment-2": [50, 55]}
    assert curves("cof", "cof_findings") == {"tensorboard": [60], "tensorboard/segment-2": [55]}
    first, second = cof("compare", "cof:1", "cof:2").stdout.splitlines()[:2]
    assert first.endswith("cof:1") and second.endswith("cof:2")


@pytest.mark.slow
def test_a_loop_that_is_killed_twice_has_the_goodput_that_it_logs_itself():
    for status in (-9, -9, 0):
        done = run(*LOOP, "--record=cof", "--step_s=0.05", "--die", "kill-27", "kill-45", status=status)
    assert counts("cof") == (60, 2, 12) and "60 steps in" in done.stderr
    assert load_run("cof").summary["job"]["goodput"] == approx(own_goodput(), rel=0.02)


@pytest.mark.slow
def test_an_unedited_loop_is_linked_by_the_file_that_it_loads():
    for status in (137, 0):
        done = cof("run", "-p", "time", "--", *LOOP, "--optimizer=SGD", "--die", "kill-47", status=status)
    assert counts("cof_runs/latest") == (60, 1, 7) and "7 steps redone" in done.stderr
    assert [(each["steps"], each["status"]) for each in json.loads(cof("runs", "--json").stdout)] == [
        (60, "completed"),
        (47, "failed"),
    ]


@pytest.mark.slow
def test_torchrun_restarts_a_job_that_has_no_checkpoint_yet():
    run(*torchrun(2), "--max-restarts=1", LOOP[1], "--record=cof", "--steps=30", "--die", "kill-9")
    assert counts("cof") == (30, 1, 9)
    assert curves("cof") == {"tensorboard": [30]}


MULTIRUN = """
import hydra, torch

@hydra.main(version_base=None)
def main(config):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(config.steps):
        model(torch.ones(2)).sum().backward()
        optimizer.step()

main()
"""


@pytest.mark.slow
def test_each_job_of_hydras_multirun_is_a_segment_of_its_own():
    Path("train.py").write_text(MULTIRUN)
    cof("run", "-o", "cof", "-p", "time", "--", sys.executable, "train.py", "-m", "+steps=3,5")
    jobs = [load_run("cof", segment).summary["job"] for segment in (1, 2)]
    assert [(job["steps"], job["restarts"]) for job in jobs] == [(3, 0), (5, 0)]
