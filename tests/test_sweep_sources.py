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


@pytest.mark.slow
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


def grown_after(edits, command):
    """The modes that run when the grid grows: first with no edit, then after each."""
    ran = []
    for count, (file, text) in enumerate([("notes.md", ""), ("notes.md", "no source"), *edits], 1):
        write(file, text)
        Path("calls.jsonl").unlink(missing_ok=True)
        run(COF_SWEEP, write_json("grid.json", {"command": command, "parameters": {"mode": list("abcde"[:count])}}))
        ran.append("".join(modes()))
    return ran[1:]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "body"),
    [
        ("PYTHONPATH=lib {python} job.py", "import model"),
        ("export PYTHONPATH=$PWD/lib:other; {python} -m job", "import model"),
        ("{python} -E job.py", "sys.path.append('lib'); import model"),
        # No reading of the source would find these.
        ("PYTHONPATH=lib:{root} {python} job.py", "__import__('mo' + 'del'); import cofcallbacks"),
        ("{python} -I job.py", "sys.path[:0] = ['lib', {root!r}]; import cofcallbacks; __import__('mo' + 'del')"),
    ],
)
def test_a_wrapper_that_keeps_the_hook_out_hides_no_edit(line, body):
    write("lib/model.py", "open('conf/' + 'size.yaml')\n# As in @hydra.main(config_path='../conf')")
    write("conf/size.yaml", "size: 1")
    write("job.py", PROGRAM + body.format(root=str(ROOT)))
    write("run.sh", line.format(python=sys.executable, root=ROOT) + ' "$@"')
    edits = [("conf/size.yaml", "size: 22"), ("lib/model.py", "SIZE = 22")]
    assert grown_after(edits, ["sh", "run.sh", "${args}"]) == ["b", "abc", "abcd"]


@pytest.mark.slow
def test_a_training_that_tells_nothing_ranks_only_within_its_launch():
    command = ["env", "-u", "COF_OPENED", "${interpreter}", "${program}", "${args}"]
    for _ in range(2):
        run(COF_SWEEP, recording("train()", {"mode": ["a", "b"]}, command=command))
    assert (speeds(), modes()) == ({"a": 40, "b": 40}, ["a", "b"])
    done = run(COF_SWEEP, grid({"mode": ["a", "b", "c"]}, command=command), "--range", "1-2")
    assert "1 stale run again: the code that was used is not recorded" in done.stderr
    assert statuses() == {"a": "stale", "b": "completed", "c": "completed"}


@pytest.mark.slow
def test_edits_that_no_plain_read_gives_away():
    write("job.py", PROGRAM + "import importlib; importlib.import_module('way_' + mode)")
    ways = {
        "optional": "import os\nos.path.exists('local.yaml') and open('local.yaml')",
        "group": "open('conf/config.yaml')",
        "crowded": "import glob\n[open(name).close() for name in sorted(glob.glob('many/*'))]",
        "hub": "import sys\nsys.path.append('.cache/hub')\nimport hubconf",
        "updatable": "open('updatable.json', 'r+').read()",
        "saved": "import json\nconfig = json.load(open('saved.json'))\njson.dump(config, open('saved.json', 'w'))",
        "untouched": "open('.cache/index.json')",
    }
    for way, code in ways.items():
        write(f"way_{way}.py", code)
    edited = ["many/49.json", ".cache/hub/hubconf.py", "updatable.json", "saved.json", ".cache/index.json"]
    for file in (*edited, *(f"many/{number}.json" for number in range(10, 49))):
        write(file, "1\n")
    write("conf/config.yaml", "defaults:\n  - optional local: default\n")
    for _ in range(2):
        run(COF_SWEEP, grid({"mode": list(ways)}))
    for file in (*edited, "local.yaml", "conf/local/default.yaml"):
        write(file, "22\n")
    for chosen in ("0-3", "0-6", "0-6"):
        run(COF_SWEEP, "grid.json", "--range", chosen)
    assert modes() == [*ways, *list(ways)[:-1]]


@pytest.mark.slow
def test_what_a_shell_script_sources_is_known():
    write("job.py", PROGRAM)
    write("bin/common.sh", '. "${BASH_SOURCE%/*}/sizes.sh"')
    write("bin/sizes.sh", "W=1")
    lines = ['source "$(dirname "$0")/common.sh"', "[ -f $PWD/local.sh ] && . $PWD/local.sh"]
    write("bin/run.sh", "\n".join([*lines, f'{sys.executable} job.py "$@"']))
    edits = [("bin/sizes.sh", "W=22"), ("local.sh", "W=3")]
    assert grown_after(edits, ["bash", "bin/run.sh", "${args}"]) == ["b", "abc", "abcd"]


@pytest.mark.slow
def test_runs_that_leave_the_ranking_are_accounted_for():
    shutil.copytree(ROOT / "tests/records/format-1/sweep", "cof_sweeps/grid")
    said = run(COF_SWEEP, grid({"mode": "a"})).stderr
    assert "Leaving 2 finished runs on disk and out of the ranking: an older cofcallbacks made the ids" in said
    assert "Leaving" not in run(COF_SWEEP, "grid.json").stderr
    assert "ranking: the grid has other parameters." in run(COF_SWEEP, grid({"mode": "b"})).stderr
    assert "ranking: the command, `env`," in run(COF_SWEEP, grid({"mode": "b"}, env={"A": "1"})).stderr
    write("job.py", "")
    assert "ranking: the program has changed." in run(COF_SWEEP, "grid.json").stderr


def test_a_data_set_of_small_files_is_not_listed_whole():
    for number in range(400):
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
