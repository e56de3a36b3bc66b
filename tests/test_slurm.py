"""cof-sweep on a real Slurm. `.ci/with-slurm pytest tests/test_slurm.py` starts a private one."""

import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from support.commands import COF_SWEEP, files_holding, run, wait_until
from support.sweeps import calls, grid, is_gone, modes, statuses

# Never on somebody's real cluster.
pytestmark = pytest.mark.skipif(not os.environ.get("COF_TEST_SLURM"), reason="run it through .ci/with-slurm")

SWEEP = (COF_SWEEP, "grid.json", "--executor", "slurm")


def queue():
    return run("squeue", "--noheader", "--array", "--format=%i").stdout.split()


def test_a_grid_runs_as_one_array_with_its_resources():
    slurm = {"partition": "debug", "nodes": 1, "ntasks_per_node": 2, "mem": "500M"}
    grid({"mode": ["a b", "crash", "oom"], "api_key": "sk-sesame"}, slurm=slurm, env={"HF_TOKEN": "hf_sesame"})
    done = run(*SWEEP, status=1, env={"WORLD_SIZE": "9"})
    assert statuses() == {"a b": "completed", "crash": "failed", "oom": "oom"}
    assert "the last words" in done.stderr
    envs = [call["env"] for call in calls()]
    assert len({env["SLURM_ARRAY_JOB_ID"] for env in envs}) == 1
    assert sorted(env["SLURM_PROCID"] for env in envs) == ["0"] * 3 + ["1"] * 3
    assert {(env["HF_TOKEN"], env["SLURM_MEM_PER_NODE"], env.get("WORLD_SIZE")) for env in envs} == {
        ("hf_sesame", "500", None)
    }
    assert {call["args"]["api_key"] for call in calls()} == {"sk-sesame"}
    assert files_holding("cof_sweeps", "sesame") == []


def test_jobs_are_picked_up_after_the_launcher_is_killed():
    grid({"mode": ["wait", "b"]})
    with subprocess.Popen(SWEEP) as launcher:
        wait_until(lambda: calls() and len(list(Path().rglob("job.json"))) == 2)
        launcher.kill()
    with subprocess.Popen(SWEEP) as launcher:
        Path("mended").touch()
    assert (launcher.returncode, modes(), queue()) == (0, ["wait", "b"], [])
    assert Path("cof_sweeps/grid/history.cof").read_text().count("submitted") == 2


def test_a_job_killed_outright_is_noticed_and_can_be_retried():
    grid({"mode": ["hang", "b"]})
    with subprocess.Popen(SWEEP) as launcher:
        wait_until(Path("stubborn").exists)
        program = psutil.Process(calls()[0]["pid"])
        for process in (
            program.parent().parent(),
            program.parent(),
            program,
            psutil.Process(int(Path("stubborn").read_text())),
        ):
            process.kill()
    assert (launcher.returncode, statuses(), queue()) == (1, {"hang": "failed", "b": "completed"}, [])
    Path("mended").touch()
    run(*SWEEP, "--retry-failed")
    assert modes() == ["hang", "b", "hang"]


def test_scancel_with_sigkill_leaves_nothing_running():
    grid({"mode": "hang"})
    with subprocess.Popen(SWEEP) as launcher:
        wait_until(Path("stubborn").exists)
        run("scancel", "--signal=KILL", *queue())
    assert (launcher.returncode, statuses()) == (1, {"hang": "failed"})
    wait_until(lambda: is_gone(Path("stubborn").read_text()) and is_gone(calls()[0]["pid"]), timeout_s=30)


def test_ctrl_c_cancels_the_jobs_and_a_rerun_submits_them_again():
    grid({"mode": ["wait", "b"]})
    with subprocess.Popen(SWEEP) as launcher:
        wait_until(calls)
        launcher.send_signal(signal.SIGINT)
    assert launcher.returncode == 130
    wait_until(lambda: not queue())
    Path("mended").touch()
    run(*SWEEP)
    assert modes() == ["wait", "wait", "b"]


def test_what_slurm_refuses_is_one_message():
    grid({"mode": "a"}, slurm={"partition": "nowhere"})
    done = run(*SWEEP, status=1)
    assert "Slurm refused the jobs" in done.stderr
    assert "Traceback" not in done.stderr
