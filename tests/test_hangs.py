"""Real processes that hang, each named while it still does."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.commands import ROOT, cof, torchrun, wait_until

from cofcallbacks import load_run
from cofcallbacks.analysis.live import liveness
from cofcallbacks.store.reader import read_segment

HANGING = Path(__file__).parent / "support/hanging.py"
slow = pytest.mark.slow
RANK_ZERO = """
import lightning, torch
from cofcallbacks import CofTimer
from support import planted

class Module(planted.module_class()):
    def on_train_batch_end(self, outputs, batch, index):
        if index == 9 and self.trainer.is_global_zero:
            print(self.trainer.log_dir)

trainer = planted.lightning_trainer([CofTimer(stuck_after_s=2)], 20, devices=2, strategy="ddp", limit_val_batches=0)
trainer.fit(Module(None), planted.loader(None, 40))
"""


def line_of(mark):
    lines = HANGING.read_text().splitlines()
    (number,) = (n for n, line in enumerate(lines, 1) if re.search(rf"  # {mark}\b", line))
    return number


@pytest.fixture
def start():
    """Ranks are started one by one, since torchrun would end the others when one dies."""
    started = []

    def start(*command, ranks=1, **env):
        env |= {"COF_RUN_DIR": "cof", "COF_STUCK_AFTER_S": "2"}
        env |= {"PYTHONPATH": f"{ROOT}/cofcallbacks/capture/startup:{ROOT}/tests:{ROOT}"}
        for rank in range(ranks):
            place = {"RANK": str(rank), "WORLD_SIZE": str(ranks)} if ranks > 1 else {}
            with Path("log").open("a") as log:
                options = {"env": os.environ | env | place, "stderr": log, "start_new_session": True}
                started.append(subprocess.Popen([sys.executable, *command], **options))
        return started

    yield start
    for process in started:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def loop(start, fault, ranks):
    return start(HANGING, fault, ranks=ranks, COF_PROVIDERS="time")


def now():
    return liveness(read_segment(Path("cof").absolute(), 1))


def hang_once(*states):
    wait_until(lambda: now().live == "stuck" and sorted(rank["state"] for rank in now().now) == sorted(states))
    summary = load_run("cof").summary
    assert (summary["status"], summary["live"], summary["findings"][0]["kind"]) == ("unfinished", "stuck", "hang")
    return summary["findings"][0]


def said():
    return [line for line in Path("log").read_text().splitlines() if "stuck" in line]


def first_line(finding):
    return Path(finding["where"][0]["file"]).name, finding["where"][0]["line"]


def test_a_stuck_worker_is_named_and_becomes_a_stall_when_it_goes_on(start):
    (process,) = loop(start, "worker", 1)
    hang = hang_once("stuck")
    assert first_line(hang) == ("hanging.py", line_of("worker"))
    assert "The training waits for its loader in step 5" in hang["evidence"]
    run = load_run("cof")
    assert run.summary["time_s"]["data"] > 2 > run.summary["time_s"]["other"]
    assert [(rank["step"], rank["phase"], rank["pid"]) for rank in run.summary["now"]] == [(5, "data", process.pid)]
    workers = run.table("hangs").query("process == 'worker' and is_main")
    assert sorted(workers["doing"]) == ["idle", "own_work"]
    shown = cof("read", "cof").stdout
    assert "cofcallbacks: stuck" in shown and "stuck, in step 5 (data)" in shown and "No findings" not in shown
    Path("go").touch()
    assert process.wait(60) == 0
    (line,) = said()
    assert f"in step 5 (data), at hanging.py:{line_of('worker')}. It waits for its loader." in line
    summary = load_run("cof").summary
    assert (summary["live"], summary["now"], summary["steps"]) == (None, [], 8)
    (stall,) = (each for each in summary["findings"] if each["kind"] in ("stall", "hang"))
    assert (stall["kind"], first_line(stall)) == ("stall", ("hanging.py", line_of("worker")))


@slow
@pytest.mark.recent_torch
def test_a_broadcast_that_only_rank_0_enters(start):
    Path("train.py").write_text(RANK_ZERO)
    start("train.py")
    hang = hang_once("stuck", "stuck")
    assert (hang["rank"], [(place["line"], place["function"]) for place in hang["where"]]) == (
        0,
        [(9, "on_train_batch_end")],
    )
    assert "Rank 0 entered broadcast in step 10 (other)" in hang["evidence"]
    assert "Rank 1 waits in all_reduce, in step 11 (backward)" in hang["evidence"]
    assert load_run("cof").summary["progress"]["total_steps"] == 20


@slow
@pytest.mark.parametrize(
    ("fault", "state", "words"),
    [
        ("worker", "stuck", "Rank 1 waits for its loader in step 5"),
        ("sleeps", "stuck", "Rank 1 stands in step 5 (other)"),
        ("stopped", "stopped", "Rank 1 was stopped by a signal"),
        ("another", "stuck", "Rank 1 entered barrier in step 5 (other)"),
        ("skips", "stuck", "Rank 1 skipped a collective, and went on to all_reduce in step 7 (backward)"),
        ("fewer_batches", "stuck", "rank 1 came a step early"),
    ],
)
def test_the_rank_that_the_other_waits_for(start, fault, state, words):
    loop(start, fault, 2)
    hang = hang_once("stuck", state)
    assert words in hang["evidence"] + hang["advice"] and "Rank 0 waits in " in hang["evidence"]
    assert (hang["rank"], first_line(hang)) == (1, ("hanging.py", line_of(fault)))


@slow
def test_a_rank_that_holds_the_gil_is_seen_by_its_neighbour(start):
    loop(start, "holds_the_gil", 2)
    hang = wait_until(lambda: (found := hang_once("stuck", "silent"))["where"] and found)
    assert (hang["rank"], first_line(hang)) == (1, ("hanging.py", line_of("holds_the_gil")))


@slow
def test_a_killed_rank_is_named_while_the_other_hangs_and_after_the_job_is_gone(start):
    ranks = loop(start, "killed", 2)
    hang = hang_once("stuck", "dead")
    wait_until(lambda: now().now[0]["silent_s"] > 3)
    assert (hang["rank"], hang["where"]) == (1, None)
    assert "Rank 1 has died. It was last seen in step 5 (other). Rank 0 waits in all_reduce" in hang["evidence"]
    wait_until(said)
    ranks[0].kill()
    ranks[0].wait()
    shutil.copytree("cof", "copy", copy_function=shutil.copy)
    for record in ("cof", "copy"):
        summary = load_run(record).summary
        assert (summary["live"], summary["findings"][0]["kind"], summary["findings"][0]["rank"]) == ("dead", "hang", 1)
        assert "had been stuck" in summary["findings"][0]["evidence"]


@slow
@pytest.mark.recent_torch
def test_a_checkpoint_that_only_rank_0_saves_is_found_though_the_job_hangs_later(start):
    hook = "def on_train_epoch_end(self):\n        if self.trainer.is_global_zero and self.current_epoch == 1:"
    script = re.sub(r"def on_train_batch_end.*\n.*", lambda _: hook, RANK_ZERO)
    script = script.replace("print(self.trainer.log_dir)", "self.trainer.save_checkpoint('x.ckpt')")
    script = script.replace("20, devices", "max_epochs=5, devices")
    script = script.replace(
        "trainer.fit(", "trainer.callbacks.append(lightning.pytorch.callbacks.ModelCheckpoint())\ntrainer.fit("
    )
    Path("train.py").write_text(script)
    start("train.py")
    hang = hang_once("stuck", "stuck")
    assert hang["rank"] == 0 and "Only rank 0 saved a checkpoint after step 40." in hang["evidence"]
    assert "Call `trainer.save_checkpoint` on every rank" in hang["advice"]


@slow
@pytest.mark.recent_torch
def test_a_checkpoint_that_only_rank_0_saves_is_the_call_too_many_where_the_job_hangs_in_it(start):
    # The first save is on all ranks, so that the second gets no ten minutes.
    script = RANK_ZERO.replace("index == 9 and", "index == 3 or index == 9 and")
    script = script.replace("print(self.trainer.log_dir)", "self.trainer.save_checkpoint('x.ckpt')")
    Path("train.py").write_text(script)
    start("train.py")
    hang = hang_once("stuck", "stuck")
    assert (hang["rank"], first_line(hang)) == (0, ("train.py", 9))
    assert "Rank 0 entered barrier in step 10 (checkpoint)" in hang["evidence"]
    assert "Call `trainer.save_checkpoint` on every rank" in hang["advice"]


@slow
def test_torchrun_tells_which_rank_was_killed():
    command = [*torchrun(2), HANGING, "dies"]
    cof("run", "-o", "cof", "-p", "time", "--", *command, status=1)
    failure = load_run("cof").summary["failure"]
    assert (failure["rank"], failure["error"]) == (1, "Rank 1 was ended by signal 9 (Killed)")


@slow
def test_waiting_for_another_ranks_first_checkpoint_is_no_hang(start):
    ranks = loop(start, "slow_checkpoint", 2)
    wait_until(lambda: [(rank["state"], rank["phase"]) for rank in now().now][1:] == [("waiting", "backward")])
    assert now().live == "running"
    Path("go").touch()
    assert [process.wait(60) for process in ranks] == [0, 0]
    assert said() == []
    assert not [each for each in load_run("cof").summary["findings"] if "stuck" in each["evidence"]]


@slow
def test_what_a_script_does_after_its_loop_is_no_hang(start):
    (process,) = loop(start, "afterwards", 1)
    assert process.wait(60) == 0
    assert said() == [] and load_run("cof").table("hangs").empty


@slow
def test_a_hang_that_ctrl_c_ends_is_still_the_first_finding(start):
    (process,) = loop(start, "sleeps", 1)
    hang_once("stuck")
    process.send_signal(signal.SIGINT)
    process.wait(60)
    summary = load_run("cof").summary
    hang = summary["findings"][0]
    assert (summary["status"], summary["live"], hang["kind"]) == ("interrupted", None, "hang")
    assert first_line(hang) == ("hanging.py", line_of("sleeps")) and hang["figures"]["stuck_s"] >= 2
    assert "stall" not in [each["kind"] for each in summary["findings"]]
