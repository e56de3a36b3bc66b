"""A sweep knows what each run used, and ranks no results of other code together."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.commands import COF_SWEEP, ROOT, files_holding, run, wait_until, write_json
from support.sweeps import PROGRAM, calls, grid, modes, recording, run_dir, statuses, summary


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def speeds():
    return {row["mode"]: row["samples_per_s"] and round(float(row["samples_per_s"])) for row in summary()}


def test_a_grid_that_grows_after_an_edit_is_ranked_on_the_new_code_alone():
    body = "import model\ntrain(row=lambda step: {'samples': model.SAMPLES})"
    write("model.py", "SAMPLES = 1")
    run(COF_SWEEP, recording(body, {"mode": ["a", "b"]}))
    write("model.py", "SAMPLES = 30")
    done = run(COF_SWEEP, recording(body, {"mode": ["a", "b", "c"]}), "--range", "1-2")
    assert speeds() == {"a": "", "b": 300, "c": 300}
    assert statuses()["a"] == "stale"
    assert "Running 1 stale run again: model.py has changed." in done.stderr

    # A copy, far from the code, ranks the same.
    before = summary()
    Path("model.py").rename("elsewhere.py")
    assert "model.py has changed" in run(COF_SWEEP, "--summary", "cof_sweeps/grid").stdout
    assert summary() == before
    Path("elsewhere.py").rename("model.py")
    run(COF_SWEEP, "grid.json")
    assert (speeds(), modes()) == ({"a": 300, "b": 300, "c": 300}, ["a", "b", "b", "c", "a"])


def test_each_run_depends_on_what_it_used_and_on_nothing_else():
    write("project/job.py", PROGRAM + "exec(os.environ[mode])")
    ways = {
        "beside": "sys.path.append('../library'); import layers",
        "child": "subprocess.run([sys.executable, '-c', 'import helper'], check=True)",
        "found": "Path('conf/model/small.yaml').read_text()",
        "optional": "Path('local.toml').exists() and open('local.toml')",
        "package": "sys.path.append('../site-packages'); import PIL_like",
        "named": "pass",
        "untouched": "sys.path.append('../site-packages'); import steady",
    }
    changed = ["library/layers.py", "project/helper.py", "project/conf/model/small.yaml", "project/options"]
    for file in (*changed, "project/local.toml", "project/plot.py", "project/other"):
        write(file, "size = 1")
    for module, name in (("PIL_like", "pillow_like"), ("steady", "steady"), ("unused", "unused")):
        write(f"site-packages/{module}/__init__.py", "")
        write(f"site-packages/{name}-1.0.dist-info/RECORD", f"{module}/__init__.py,,\n")
    parameters = {"mode": [way for way in ways if way != "named"], "config": "other"}
    include = [{"mode": "named", "config": "options"}]
    write_json("project/grid.json", {"program": "job.py", "parameters": parameters, "include": include})
    run(COF_SWEEP, "project/grid.json", env=ways)

    Path("project/calls.jsonl").unlink()
    for file in (*changed, "project/plot.py"):
        write(file, "size = 22")
    Path("project/local.toml").unlink()
    for name in ("pillow_like", "unused"):
        Path(f"site-packages/{name}-1.0.dist-info").rename(f"site-packages/{name}-2.0.dist-info")
    run(COF_SWEEP, "project/grid.json", env=ways)
    os.chdir("project")
    assert set(modes()) == ways.keys() - {"untouched"}


@pytest.mark.slow
def test_an_edit_during_a_sweep_is_noticed():
    write("model.py", "SAMPLES = 1")
    write("job.py", "import model" + PROGRAM)
    with subprocess.Popen([COF_SWEEP, grid({"mode": ["wait", "b"]})]) as launcher:
        wait_until(calls)
        write("model.py", "SAMPLES = 22")
        Path("mended").touch()
    assert (launcher.returncode, statuses()) == (1, {"wait": "stale", "b": "completed"})
    run(COF_SWEEP, "grid.json")
    assert modes() == ["wait", "b", "wait"]


def test_outputs_and_rotated_tokens_make_nothing_stale():
    body = """
board = json.loads(Path("board.json").read_text())
Path("board.tmp").write_text(json.dumps([*board, mode]))
os.replace("board.tmp", "board.json")
Path("_version.py").write_text(f"MODE = {mode!r}")
import _version
Path("made.yaml").read_text(), Path("config.yaml").read_text(), Path("token.txt").read_text()
"""
    write("job.py", PROGRAM + body)
    write("board.json", "[]")
    write("results.csv", "mode\n")
    write("run.sh", f'echo "$2" > made.yaml\necho "$2" >> "$1"\nshift\n{sys.executable} job.py "$@"')
    for secret in ("first-sesame", "second-sesame"):
        write("config.yaml", f"lr: 0.1\nwandb_api_key: {secret}\n")
        write("token.txt", secret)
        command = ["sh", "run.sh", "results.csv", "${args}", f"--password={secret}"]
        parameters = {"mode": ["a", "b"], "hub_token": secret}
        write_json("grid.json", {"command": command, "parameters": parameters, "env": {"HF_TOKEN": secret}})
        run(COF_SWEEP, "grid.json")
    assert modes() == ["a", "b"]
    assert files_holding("cof_sweeps", "sesame") == []
    write("config.yaml", "lr: 0.2\nwandb_api_key: second-sesame\n")
    run(COF_SWEEP, "grid.json")
    assert modes() == ["a", "b"] * 2


def test_a_data_set_of_small_files_is_not_listed_whole():
    for number in range(200):
        write(f"labels/{number}.json", "{}")
    write("job.py", PROGRAM + "[path.read_text() for path in Path('labels').iterdir()]\nopen('job.yaml')")
    write("job.yaml", "")
    run(COF_SWEEP, grid({"mode": "a"}))
    (sources,) = json.loads((run_dir("a") / "result.json").read_text())["sources"]
    assert (len(sources["files"]), {"job.py", "job.yaml"} <= sources["files"].keys()) == (34, True)


@pytest.mark.slow
def test_results_of_format_1_are_kept_until_new_ones_would_join_them():
    write("job.py", PROGRAM)
    run(COF_SWEEP, grid({"mode": ["a", "b"]}))
    released = next((ROOT / "tests/records/format-1/sweep/runs").glob("3612*"))
    for mode in ("a", "b"):
        shutil.rmtree(run_dir(mode))
        shutil.copytree(released, run_dir(mode))
    run(COF_SWEEP, "grid.json")
    assert speeds() == {"a": 251, "b": 251}
    done = run(COF_SWEEP, grid({"mode": ["a", "b", "c"]}))
    assert "2 stale runs again: the code that was used is not recorded" in done.stderr
    assert (modes()[2:], set(speeds().values())) == (["a", "b", "c"], {""})


@pytest.mark.slow
def test_hydras_config_groups_are_known():
    pytest.importorskip("hydra")
    write("conf/config.yaml", "defaults:\n  - model: small\n")
    write("conf/model/small.yaml", "width: 1")
    write("conf/model/large.yaml", "width: 2")
    write("job.py", 'import hydra\nhydra.main("conf", "config", None)(lambda c: print(c, file=open("seen", "a")))()')
    grid({"model": ["small", "large"]}, command=["${interpreter}", "${program}", "${args_no_hyphens}"])
    run(COF_SWEEP, "grid.json")
    write("conf/model/large.yaml", "width: 3")
    run(COF_SWEEP, "grid.json")
    assert Path("seen").read_text().splitlines() == [str({"model": {"width": width}}) for width in (1, 2, 3)]
