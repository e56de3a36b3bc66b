"""cof-sweep on this machine, with real subprocesses."""

import json
import shutil
import signal
import subprocess
import sys
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
from pytest import approx
from support.commands import (
    COF_SWEEP,
    SCRIPT,
    cof,
    files_holding,
    refused,
    run,
    scalars,
    torchrun,
    wait_until,
    write_json,
)
from support.sweeps import calls, grid, is_gone, modes, statuses, summary

from cofcallbacks import load_run
from cofcallbacks.analysis.noise import Estimate
from cofcallbacks.analysis.ranking import Candidate, rank
from cofcallbacks.errors import InputError
from cofcallbacks.sweep.gpus import slot_environments


def launch(*arguments):
    return subprocess.Popen([COF_SWEEP, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


@pytest.mark.parametrize("framework", ["lightning", "transformers"])
@pytest.mark.slow
def test_an_unedited_script_ranks_by_its_planted_speed(framework, nvml):
    command = ["${interpreter}", "${program}", framework, "${args}"]
    parameters = {"forward_s": [0.3, 0.1], "steps": 15, "callbacks": ""}
    if framework == "transformers":  # It brings one of ours itself, and runs under torchrun.
        command = [*torchrun(1), *command[1:]]
        parameters["callbacks"] = 'CofEnergy:{"gpu_indices":[0]}'
    env = {"LD_LIBRARY_PATH": str(nvml.folder), "NVML_STAND_IN_gpus": 1}
    write_json("grid.json", {"program": SCRIPT[1], "command": command, "parameters": parameters, "env": env})
    done = run(COF_SWEEP, "grid.json")

    best, worst = summary()
    assert [(row["forward_s"], row["rank"], row["status"]) for row in (best, worst)] == [
        ("0.1", "1", "completed"),
        ("0.3", "2", "completed"),
    ]
    assert float(worst["samples_per_s"]) == approx(4 / float(worst["step_s"]))
    assert (best["pareto"], int(best["peak_memory_bytes"]) > 10**8) == ("True", True)
    assert float(best["loss" if framework == "lightning" else "train_loss"]) == approx(2.7, abs=0.7)
    if framework == "transformers":
        assert float(worst["j_per_sample"]) == approx(300 * float(worst["step_s"]) / 4, rel=0.1)
    assert "Ranked by samples_per_s, highest first" in done.stdout
    assert "[1/2] forward_s=0.3: completed" in done.stderr

    folder = Path(f"cof_sweeps/grid/runs/{best['id']}-1")
    (attached,) = [line for line in (folder / "log.txt").read_text().splitlines() if line.startswith("callbacks")]
    assert sorted(json.loads(attached[10:].replace("'", '"'))) == ["CofEnergy", "CofMem", "CofTimer"]
    assert {"cof_time/forward_ms", "cof_sweep/samples_per_s"} <= scalars(folder).keys()
    query = "SELECT runs.forward_s, count(*) AS steps FROM steps JOIN runs USING (run) GROUP BY ALL ORDER BY 1"
    assert json.loads(cof("sql", "cof_sweeps/grid", query, "--json").stdout) == [
        {"forward_s": 0.1, "steps": 15},
        {"forward_s": 0.3, "steps": 15},
    ]


def test_outside_our_launchers_a_trainer_is_unchanged():
    assert "callbacks []" in run(*SCRIPT, "transformers").stdout
    assert not Path("cof").exists()


def test_tensorboards_hparams_tab_shows_each_configuration():
    run(COF_SWEEP, grid({"mode": ["a", "b"], "lr": 0.5}, repeats=2))
    command = [sys.executable, "-m", "tensorboard.main", "--logdir=cof_sweeps", "--host=127.0.0.1", "--port=0"]
    with subprocess.Popen([*command, "--load_fast=false"], stderr=subprocess.PIPE, text=True) as board:
        try:
            url = next(word for line in board.stderr for word in line.split() if word.startswith("http://127.0.0.1"))
            query = {"allowedStatuses": ["STATUS_UNKNOWN"], "startIndex": 0, "sliceSize": 10}

            def groups():
                opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                asked = urllib.parse.urlencode({"request": json.dumps(query)})
                with opener.open(f"{url}data/plugin/hparams/session_groups?{asked}") as answer:
                    found = json.load(answer).get("sessionGroups", [])
                return [len(group["sessions"]) for group in found] == [2, 2] and found

            found = wait_until(groups)
        finally:
            board.kill()
    assert sorted((group["hparams"]["mode"], group["hparams"]["lr"]) for group in found) == [("a", 0.5), ("b", 0.5)]
    assert [value["name"]["tag"] for value in found[0]["metricValues"]] == ["cof_sweep/duration_s"]


def test_failures_are_results_and_only_they_are_retried():
    grid({"mode": ["crash", "oom", "hang", "fine"]}, timeout_s=2, metric={"name": "duration_s"})
    done = run(COF_SWEEP, "grid.json", status=1)
    assert statuses() == {"fine": "completed", "crash": "failed", "oom": "oom", "hang": "timeout"}
    assert (summary()[0]["mode"], summary()[0]["rank"], summary()[0]["samples_per_s"]) == ("fine", "1", "")
    assert "    RuntimeError: the last words" in done.stderr
    assert is_gone(Path("stubborn").read_text())
    assert load_run(f"cof_sweeps/grid/runs/{summary()[0]['id']}-1").summary["wall_s"] == float(
        summary()[0]["duration_s"]
    )

    Path("mended").touch()
    run(COF_SWEEP, "grid.json", status=1)
    assert len(calls()) == 4
    run(COF_SWEEP, "grid.json", "--retry-failed", status=1)
    assert modes()[4:] == ["crash", "oom", "hang"]
    assert statuses() == {"fine": "completed", "crash": "completed", "oom": "oom", "hang": "completed"}
    assert Path("cof_sweeps/grid/history.cof").read_text().count(" started: ") == 7


def test_fail_fast_and_a_grown_grid():
    run(COF_SWEEP, grid({"mode": ["a", "crash", "b"]}), "--fail-fast", status=1)
    assert statuses() == {"a": "completed", "crash": "failed", "b": "pending"}
    run(COF_SWEEP, grid({"mode": ["c", "a", "b"]}))
    assert modes() == ["a", "crash", "c", "b"]
    before = summary()
    Path("cof_sweeps/grid/summary.csv").unlink()
    shutil.move("cof_sweeps/grid", "copied")
    assert "No run has samples_per_s" in run(COF_SWEEP, "--summary", "copied").stdout
    assert summary("copied") == before


@pytest.mark.parametrize(("stop", "exit_status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)])
@pytest.mark.slow
def test_a_stopped_launcher_leaves_nothing_running_and_resumes(stop, exit_status):
    with launch(grid({"mode": ["a", "hang", "b"]})) as launcher:
        wait_until(Path("stubborn").exists)
        assert "Another cof-sweep is running" in refused(COF_SWEEP, "grid.json")
        launcher.send_signal(stop)
    assert launcher.returncode == exit_status
    if stop != signal.SIGKILL:
        assert is_gone(Path("stubborn").read_text())
        assert statuses() == {"a": "completed", "hang": "interrupted", "b": "pending"}
    Path("mended").touch()
    run(COF_SWEEP, "grid.json")
    assert modes() == ["a", "hang", "hang", "b"]
    assert all(map(is_gone, [Path("stubborn").read_text(), *(call["pid"] for call in calls())]))


@pytest.mark.parametrize(("supervisor_too", "status"), [(True, "interrupted"), (False, "failed")])
def test_a_signal_that_reaches_the_command_first(supervisor_too, status):
    """As under scancel. A run that only somebody else stopped has failed."""
    late = "(trap '' TERM; sleep 0.3; kill -TERM $PPID) &" if supervisor_too else ""
    command = ["sh", "-c", f"{late} sleep 0.1; kill -TERM $$", "${args}"]
    run(COF_SWEEP, write_json("grid.json", {"command": command, "parameters": {"mode": "a"}}), status=1)
    assert statuses() == {"a": status}


def test_what_a_finished_run_leaves_behind_is_ended():
    run(COF_SWEEP, grid({"mode": "leave"}))
    assert is_gone(Path("stubborn").read_text())
    assert float(summary()[0]["duration_s"]) < 5


def test_results_of_a_changed_program_are_never_ranked_together():
    done = run(COF_SWEEP, grid({"mode": ["a", "edit", "b"]}), status=1)
    assert "the program's file has changed" in done.stderr
    assert statuses()["b"] == "pending"
    old_ids = {row["id"] for row in summary()}
    run(COF_SWEEP, grid({"mode": ["a", "b"]}))
    assert modes() == ["a", "edit", "a", "b"]
    assert not old_ids & {row["id"] for row in summary()}
    assert len(list(Path("cof_sweeps/grid/runs").iterdir())) == 5


def test_values_arrive_as_typed_and_secrets_are_kept_nowhere():
    values = ["a b", "$(touch x)", "../up", "größe", "=1+1", "[red]"]
    grid({"mode": values, "status": "mine", "hub_token": "hf_sesame", "max_tokens": 5}, env={"API_KEY": "sk-sesame"})
    done = run(
        COF_SWEEP, "grid.json", env={"RANK": "3", "MASTER_ADDR": "other", "SLURM_NTASKS": "8", "SLURM_JOB_ID": "7"}
    )
    assert modes() == values
    assert not Path("x").exists()
    first = calls()[0]
    assert (first["args"]["hub_token"], first["env"]["API_KEY"], first["env"]["SLURM_JOB_ID"]) == (
        "hf_sesame",
        "sk-sesame",
        "7",
    )
    assert not {"RANK", "MASTER_ADDR", "SLURM_NTASKS"} & first["env"].keys()
    assert {row["mode"] for row in summary()} == {*values, "'=1+1"} - {"=1+1"}
    assert [summary()[0][name] for name in ("param.status", "hub_token", "max_tokens")] == ["mine", "***", "5"]
    cof("export", "cof_sweeps/grid", "--csv", "cof_sweeps/tables")
    assert "'=1+1" in Path("cof_sweeps/tables/runs.csv").read_text()
    assert files_holding("cof_sweeps", "sesame") == []
    assert "sesame" not in done.stdout + done.stderr + run(COF_SWEEP, "grid.json", "--dry-run").stdout
    assert "[red]" in done.stdout


def test_parallel_runs_get_their_own_gpus():
    with subprocess.Popen(
        [
            COF_SWEEP,
            grid({"mode": "wait", "n": [1, 2]}, env={"CUDA_VISIBLE_DEVICES": "2,0,GPU-ab,MIG-cd"}),
            "--jobs",
            "2",
        ]
    ) as launcher:
        wait_until(lambda: len(calls()) == 2)
        Path("mended").touch()
    assert launcher.returncode == 0
    assert {call["env"]["CUDA_VISIBLE_DEVICES"] for call in calls()} == {"2,0", "GPU-ab,MIG-cd"}
    assert len({call["env"]["PET_MASTER_PORT"] for call in calls()}) == 2
    assert {call["env"]["COF_SHARED_HOST"] for call in calls()} == {"1"}


def test_gpus_are_shared_out_by_index_in_pci_order_and_never_twice(nvml, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    slots = slot_environments(2, {})
    assert [(int(slot["CUDA_VISIBLE_DEVICES"]), slot["CUDA_DEVICE_ORDER"]) for slot in slots] == [
        (0, "PCI_BUS_ID"),
        (1, "PCI_BUS_ID"),
    ]
    # The user's own indices keep the meaning that the user's order gives them.
    assert "CUDA_DEVICE_ORDER" not in slot_environments(2, {"CUDA_VISIBLE_DEVICES": "1,0"})[0]
    with pytest.raises(InputError, match="2 are visible"):
        slot_environments(3, {})
    for hidden in ("", "-1"):
        assert slot_environments(2, {"CUDA_VISIBLE_DEVICES": hidden}) == [{"COF_SHARED_HOST": "1"}] * 2


@pytest.mark.parametrize(
    ("env", "shares"),
    [
        ({}, ["0,1", "2,3"]),
        ({"ROCR_VISIBLE_DEVICES": "3,GPU-ab"}, ["0", "1"]),
        ({"HIP_VISIBLE_DEVICES": "3,1", "CUDA_VISIBLE_DEVICES": "0"}, ["3", "1"]),
        ({"CUDA_VISIBLE_DEVICES": "2,0"}, ["2", "0"]),
    ],
)
def test_amd_gpus_are_shared_out(env, shares, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("cofcallbacks.devices.nvml.gpu_count", lambda: 0)
    for node, units in enumerate([0, 0, 1216, 1216, 1216, 1216]):
        folder = Path(f"sys/class/kfd/kfd/topology/nodes/{node}")
        folder.mkdir(parents=True)
        (folder / "properties").write_text(f"cpu_cores_count {0 if units else 48}\nsimd_count {units}\n")
    slots = slot_environments(2, env)
    assert [(slot.get("HIP_VISIBLE_DEVICES"), slot.get("CUDA_VISIBLE_DEVICES")) for slot in slots] == [
        (share, share) for share in shares
    ]


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
def test_cofrun_on_two_nodes_through_mpirun():
    config = [
        {"CLUSTER_IPS": "127.0.0.1 localhost", "NNODES": 2},
        {"NAME": "a b; $(touch x)", "HF": {"TOKEN": "hf_sesame"}},
    ]
    Path("t.sh").write_text(
        '%NAME\n%HF%TOKEN\n&NODE_RANK\necho "$_NAME $_HF_TOKEN $COF_PROVIDERS" > "node$_NODE_RANK"\n'
    )
    loopback = {"OMPI_MCA_oob_tcp_if_include": "lo", "OMPI_MCA_btl_tcp_if_include": "lo"}
    run(COF_SWEEP, "-f", write_json("c.json", config), "-T", "t.sh", env=loopback)
    assert [Path(f"node{node}").read_text() for node in (0, 1)] == ["a b; $(touch x) hf_sesame time,mem,energy\n"] * 2
    assert "--host localhost" in Path("cof_sweeps/c/history.cof").read_text()
    assert (files_holding("cof_sweeps", "sesame"), Path("x").exists()) == ([], False)


def candidate(name, speeds, memory=1, energy=None, failed=False, loss=None):
    figures = [{"samples_per_s": speed, "peak_memory_bytes": memory, "j_per_sample": energy} for speed in speeds]
    return Candidate(name, {}, "oom" if failed else "completed", failed, figures, [{"loss": loss}] * len(speeds))


def test_intervals_follow_students_t():
    assert Estimate.of([98, 100, 102]).ci95 == approx(4.303 * 2 / 3**0.5)
    assert Estimate.of([0, 2] * 15).ci95 == approx(2.045 / 29**0.5, rel=1e-3)
    assert Estimate.of([5]).ci95 is None


def test_ties_the_pareto_front_and_a_configuration_that_sometimes_fails():
    candidates = [
        candidate("slow and small", [50, 51, 49], memory=1, energy=9),
        candidate("flaky", [500, 510], failed=True),
        candidate("twin", [99, 101, 97], memory=5, energy=5),
        candidate("fast", [100, 103, 97], memory=4, energy=5),
        candidate("thrifty", [70, 71, 69], memory=9, energy=1),
        candidate("not run", []),
    ]
    assert [(c.id, c.rank, c.tie, c.pareto) for c in rank(candidates, {"name": "samples_per_s", "goal": None})] == [
        ("fast", 1, True, True),
        ("twin", 1, True, False),
        ("thrifty", 3, False, True),
        ("slow and small", 4, False, True),
        ("not run", None, False, False),
        ("flaky", None, False, False),
    ]


def test_two_repeats_can_tell_a_large_difference():
    ranked = rank(
        [candidate("a", [9470, 10848]), candidate("b", [1978, 3009])], {"name": "samples_per_s", "goal": None}
    )
    assert [each.rank for each in ranked] == [1, 2]


def test_ranking_by_what_the_script_logged():
    candidates = [candidate("a", [9], loss=0.5), candidate("diverged", [9]), candidate("b", [1], loss=0.1)]
    assert [each.id for each in rank(candidates, {"name": "loss", "goal": None})] == ["b", "a", "diverged"]
