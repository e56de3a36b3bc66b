"""What `cof run` and a sweep do about a job that is stuck."""

import io
import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from msgspec.structs import asdict
from support.commands import COF, COF_SWEEP, cof, refused, run, torchrun, wait_until, write_json
from support.sweeps import calls, grid, is_gone, summary
from support.written import change, write_segment

from cofcallbacks import load_run
from cofcallbacks.capture import lookout
from cofcallbacks.devices.process import this_process
from cofcallbacks.store.reader import read_segment

TRAIN = """
import ctypes, os, signal, subprocess, sys, time, torch
from pathlib import Path

mode, rank = sys.argv[1].removeprefix("--mode="), int(os.environ.get("RANK", 0))
net = torch.nn.Linear(8, 8)
if "WORLD_SIZE" in os.environ:
    torch.distributed.init_process_group("gloo")
    net = torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(net.parameters(), 0.01)
Path(f"pid-{rank}").write_text(str(os.getpid()))
for step, batch in enumerate(torch.utils.data.DataLoader(torch.ones(80, 8), 4), 1):
    net(batch).sum().backward()
    optimizer.step()
    if step == 10 and mode != "fine" and rank == int(os.environ.get("WORLD_SIZE", 1)) - 1:
        subprocess.run("setsid sleep 300 >/dev/null 2>&1 & echo $! > pid-orphan" * (mode == "sleep"), shell=True)
        # So that a heartbeat has this step.
        while '"step": 10' not in next(Path(os.environ["COF_RUN_DIR"]).glob(f"*/rank-{rank}/status.json")).read_text():
            pass
        if mode == "stop":
            os.kill(os.getpid(), signal.SIGSTOP)  # stop
        elif mode == "gil":
            ctypes.PyDLL(None).sleep(300)  # gil
        else:
            time.sleep(300)  # sleep
"""


def line_of(mode):
    return next(number for number, line in enumerate(TRAIN.splitlines(), 1) if line.endswith(f"# {mode}"))


def pids():
    return [int(file.read_text()) for file in Path().glob("pid-*")]


def hang_in(record):
    return next(finding for finding in load_run(record).summary["findings"] if finding["kind"] == "hang")


@pytest.fixture(autouse=True)
def script():
    Path("train.py").write_text(TRAIN)


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "ranks"), [("gil", 1), ("stop", 2)])
def test_a_silent_rank_is_named_with_its_line_and_the_job_is_ended(mode, ranks):
    start = torchrun(2) if ranks > 1 else [sys.executable]
    done = cof("run", "-p", "time", "-o", "out", "--end-stuck", "--stuck-after=3", *start, "train.py", mode, status=3)
    ending = next(line for line in done.stderr.splitlines() if line.startswith("cof: ending the job"))
    assert f"train.py:{line_of(mode)}" in ending and "had been stuck" not in done.stderr
    assert len(pids()) == ranks
    assert all(map(is_gone, pids()))
    finding, record = hang_in("out"), load_run("out")
    assert (finding["rank"], finding["where"][0]["line"]) == (ranks - 1, line_of(mode))
    assert (record.summary["status"], record.summary["live"], len(record.segments[0].launchers)) == ("failed", None, 1)


@pytest.mark.slow
def test_by_default_the_launcher_only_speaks_for_a_stopped_rank():
    command = [COF, "run", "-p", "time", "-o", "out", "--stuck-after=2", sys.executable, "train.py", "stop"]
    with Path("said").open("w") as said, subprocess.Popen(command, stderr=said) as job:
        try:
            wait_until(lambda: "stopped by a signal" in Path("said").read_text())
            assert load_run("out").summary["live"] == "stuck"
            assert hang_in("out")["where"][0]["line"] == line_of("stop")
        finally:
            os.kill(pids()[0], signal.SIGCONT)
    assert (job.returncode, load_run("out").summary["steps"]) == (0, 20)
    assert Path("said").read_text().count(f"at train.py:{line_of('stop')}. Pid {pids()[0]} was stopped") == 1


@pytest.mark.slow
def test_a_sweep_records_a_stuck_run_and_goes_on():
    limits = {"end_stuck": True, "stuck_after_s": 3}
    write_json("grid.json", {"program": "train.py", "parameters": {"mode": ["sleep", "fine"]}, **limits})
    done = run(COF_SWEEP, "grid.json", status=1)
    fine, stuck = summary()
    assert (fine["status"], fine["rank"], fine["reason"]) == ("completed", "1", "")
    assert (stuck["status"], stuck["rank"]) == ("stuck", "")
    assert f"train.py:{line_of('sleep')}" in stuck["reason"]
    assert f"Ended as stuck: mode=sleep. {stuck['reason']}" in done.stdout
    assert is_gone(Path("pid-orphan").read_text())
    assert "2 of 2 runs are already finished" in run(COF_SWEEP, "grid.json", status=1).stderr


def test_the_limit_reaches_the_command_and_changes_no_id():
    run(COF_SWEEP, grid({"mode": ["a"]}, stuck_after_s=7.5))
    run(COF_SWEEP, grid({"mode": ["a", "b"]}, end_stuck=True), "--stuck-after", 9)
    assert [call["env"]["COF_STUCK_AFTER_S"] for call in calls()] == ["7.5", "9.0"]
    assert "positive number of seconds" in refused(COF, "run", "--stuck-after", 0, "true")
    assert "stuck_after_s" in refused(COF_SWEEP, grid({"mode": ["a"]}, stuck_after_s=-1))


@pytest.fixture
def stuck(monkeypatch):
    """A rank that has said that it is stuck, on another machine. The lookout looks whenever it is asked."""
    monkeypatch.setattr(lookout, "_LOOK_INTERVAL_S", 0)
    beat = {"process": {"host": "node", "pid": 1}, "since_s": 99, "idle_s": 99, "limit_s": 30, "wait": 1}
    segment = write_segment(status="unfinished", beat=beat)
    time_s = json.loads((segment / "rank-0/status.json").read_text())["time_s"]
    monkeypatch.setattr(lookout, "read_segment", lambda *place: replace(read_segment(*place), read_s=time_s))
    return segment, beat


def verdicts(looks, earlier_segment=0, between=lambda: None):
    watching, found = lookout.Lookout(Path("cof").absolute(), earlier_segment, ends_stuck=True), []
    for _ in range(looks):
        watching.poll()
        found.append(bool(watching.why_end))
        between()
    return found


def test_it_takes_two_looks_also_after_another_nodes_launcher_has_ended(stuck):
    segment, beat = stuck
    (segment / "launcher").mkdir()
    write_json(segment / "launcher/status.json", {"status": "failed"})
    assert verdicts(2) == [False, True]
    assert verdicts(3, earlier_segment=1) == [False] * 3
    going_on = beat | {"idle_s": 0, "wait": None}
    assert verdicts(3, between=lambda: change(segment / "rank-0/status.json", beat=going_on)) == [False] * 3


def test_another_commands_job_in_the_same_record_is_left_alone(stuck):
    segment, beat = stuck
    process = this_process()
    named = {name: getattr(process, name) for name in process.__struct_fields__}
    change(segment / "rank-0/status.json", beat=beat | {"process": named})
    assert verdicts(3) == [False] * 3


def test_silence_on_a_disk_that_takes_nothing_ends_no_job(stuck, monkeypatch):
    segment, beat = stuck
    status = segment / "rank-0/status.json"
    # Only a rank whose process can be seen is stuck for its silence alone. This process stands for one.
    beat = beat | {"wait": None, "process": asdict(this_process()), "inode": status.parent.stat().st_ino}
    monkeypatch.setattr(lookout, "_is_ours", lambda process: True)
    monkeypatch.setattr(lookout.silent_ranks, "speak_for", lambda segment, ranks: None)
    change(status, beat=beat, time_s=json.loads(status.read_text())["time_s"] - 10)
    monkeypatch.setattr(lookout.silence, "_LISTEN_S", 0)
    assert verdicts(2) == [False, True]
    monkeypatch.setattr(lookout.tempfile, "TemporaryFile", lambda **options: io.FileIO("/dev/full", "w"))
    assert verdicts(3) == [False] * 3
