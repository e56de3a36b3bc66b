"""cof-sweep on a real Slurm. `.ci/with-slurm pytest tests/test_slurm.py` starts a private one."""

import json
import os
import shlex
import shutil
import signal
import stat
import subprocess
from pathlib import Path

import psutil
import pytest
from support.commands import COF_SWEEP, SCRIPT, files_holding, run, wait_until, write_json
from support.restarting import LOOP, own_goodput
from support.sweeps import calls, grid, is_gone, modes, recording, run_dir, statuses, summary

from cofcallbacks import load_run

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
        ("hf_sesame", "500", "2")
    }
    assert {call["args"]["api_key"] for call in calls()} == {"sk-sesame"}
    assert files_holding("cof_sweeps", "sesame") == []


@pytest.mark.parametrize("stop", [signal.SIGHUP, signal.SIGTERM, signal.SIGKILL, "an error"])
def test_jobs_outlive_the_launcher_and_are_picked_up(stop):
    grid({"mode": ["wait", "b"]})
    Path("bin").mkdir()
    Path("bin/squeue").symlink_to(shutil.which("squeue"))
    with subprocess.Popen(
        SWEEP, env=os.environ | {"PATH": f"{Path('bin').absolute()}:{os.environ['PATH']}"}
    ) as launcher:
        wait_until(lambda: calls() and len(list(Path().rglob("job.json"))) == 2)
        if stop == "an error":  # squeue's answer is no text.
            Path("broken").write_text("#!/bin/sh\nprintf '\\377'")
            Path("broken").chmod(0o755)
            Path("broken").replace("bin/squeue")
        else:
            launcher.send_signal(stop)
    assert len(queue()) == 2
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


def test_fail_fast_cancels_the_rest():
    grid({"mode": ["crash", "wait"]})
    run(*SWEEP, "--fail-fast", status=1)
    wait_until(lambda: not queue())


def test_setup_runs_and_its_credentials_are_stored_nowhere():
    setup = ["#SBATCH --comment=mine", "export HF_TOKEN='open-sesame'", "umask 027"]
    grid({"mode": "a"}, slurm={"setup": setup, "cpus_per_task": 2})
    run(*SWEEP)
    (env,) = (call["env"] for call in calls())
    assert (env["HF_TOKEN"], env.get("SRUN_CPUS_PER_TASK"), env["SLURM_CPUS_PER_TASK"]) == ("open-sesame", "2", "2")
    assert "Comment=mine" in run("scontrol", "show", "job", env["SLURM_JOB_ID"]).stdout
    assert files_holding("cof_sweeps", "sesame") == []
    private = [run_dir("a") / "log.txt", *(path for path in Path("cof_sweeps/grid/slurm").iterdir())]
    assert {stat.S_IMODE(path.stat().st_mode) for path in private} == {0o600}
    assert stat.S_IMODE(Path("calls.jsonl").stat().st_mode) == 0o640


def two_tasks(framework, options):
    command = ["${interpreter}", "${program}", framework, "--options", json.dumps(options), "--steps=${params.mode}"]
    more = {"parameters": {"mode": 6}, "slurm": {"ntasks_per_node": 2}}
    write_json("grid.json", {"program": SCRIPT[1], "command": command, **more})


def test_two_tasks_are_one_training(framework):
    two_tasks(framework, {"batches": 12} | ({"devices": 2, "strategy": "ddp"} if framework == "lightning" else {}))
    run(*SWEEP)
    found = load_run(run_dir("6")).summary
    assert [found[key] for key in ("segments", "ranks", "steps", "samples")] == [1, 2, 6, 48]
    assert float(summary()[0]["samples_per_s"]) == pytest.approx(found["samples_per_s"])


def test_tasks_that_train_apart_have_failed():
    recording("time.sleep(int(os.environ['SLURM_PROCID'])); train()", {"mode": "a"}, slurm={"ntasks_per_node": 2})
    assert "2 Slurm tasks did not train together" in run(*SWEEP, status=1).stderr


def test_stale_and_disturbed_runs_are_submitted_again():
    Path("model.py").write_text("WIDTH = 1")
    recording("import model", {"mode": "a"})
    run(*SWEEP)
    Path("model.py").write_text("WIDTH = 22")
    run(*SWEEP)
    result = run_dir("a") / "result.json"
    write_json(result, json.loads(result.read_text()) | {"lost_share": 0.99})
    run(*SWEEP, "--retry-failed", "--busy-limit", "0.98")
    assert (modes(), statuses(), summary()[0]["disturbed"]) == (["a"] * 3, {"a": "completed"}, "False")


def test_a_cofrun_templates_credentials_stay_out_of_submitits_files():
    Path("t.sh").write_text('export HF_TOKEN=open-sesame\n%BS\necho "$HF_TOKEN $_BS" > seen')
    run(COF_SWEEP, "-f", write_json("c.json", [{"BS": 8}]), "-T", "t.sh", "--executor", "slurm")
    assert (Path("seen").read_text(), files_holding("cof_sweeps", "sesame")) == ("open-sesame 8\n", [])


def test_what_slurm_refuses_is_one_message():
    grid({"mode": "a"}, slurm={"partition": "nowhere"})
    done = run(*SWEEP, status=1)
    assert "Slurm refused the jobs" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_job_that_is_killed_and_then_requeued_is_summed():
    """Each start makes a record of its own, as under Lightning's default logger."""
    loop = f"{shlex.join(LOOP)} --record=runs/$RANDOM$RANDOM --step_s=0.05 --die kill-27 requeue-45"
    Path("job.sh").write_text(f"#!/bin/bash\n{loop}\n[[ $? == 137 ]] && {loop}\ntouch ended\n")
    job_id = run("sbatch", "--parsable", "--requeue", "job.sh").stdout.strip()

    def has_ended():
        state = run("squeue", "--noheader", f"--jobs={job_id}", "--format=%T %r", status=None).stdout
        if "PENDING BeginTime" in state:  # Slurm holds a requeued job back for two minutes.
            run("scontrol", "update", f"JobId={job_id}", "StartTime=now", status=None)
        return not state and Path("ended").exists()

    wait_until(has_ended, timeout_s=280)
    summary = load_run(max(Path("runs").iterdir(), key=lambda record: record.stat().st_mtime)).summary
    job = summary["job"]
    assert summary["environment"]["variables"]["SLURM_RESTART_COUNT"] == "1"
    assert (job["steps"], job["restarts"], job["redone_steps"]) == (60, 2, 12)
    assert job["goodput"] == pytest.approx(own_goodput(), rel=0.02)


def test_a_run_of_two_tasks_is_ended_as_stuck_where_one_is_stopped():
    command = [*SCRIPT, "lightning", "--steps=60", "--forward_s=0.05", "--fault", "SIGSTOP", "forward", "40", "1"]
    command += ["--options", json.dumps({"devices": 2, "strategy": "ddp"})]
    limits = {"end_stuck": True, "stuck_after_s": 3, "slurm": {"ntasks_per_node": 2}}
    write_json("grid.json", {"command": [*command, "${args}"], "parameters": {"slow_rank": [0]}, **limits})
    run(*SWEEP, status=1)
    (row,) = summary()
    assert row["status"] == "stuck"
    assert "Rank 1 was stopped by a signal" in row["reason"]
    assert not queue()
