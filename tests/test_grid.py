"""Reading, checking and expanding grids and cofrun's files. Nothing here runs a program."""

import json
import math
import shlex
import sys
from pathlib import Path

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.commands import COF_SWEEP, ROOT, files_holding, refused, run, write_json

from cofcallbacks.errors import InputError
from cofcallbacks.sweep.axes import expand
from cofcallbacks.sweep.from_cofrun import plan_cofrun
from cofcallbacks.sweep.from_grid import plan_grid
from cofcallbacks.sweep.grid import Grid
from cofcallbacks.sweep.source import Problems, read_source

GRID = {
    "program": "train.py",
    "parameters": {"batch_size": [16, 64], "precision": {"values": ["32-true", "größe"]}, "max_steps": 60},
    "exclude": [{"batch_size": 64, "precision": "32-true"}],
    "include": [{"batch_size": 128, "precision": "bf16"}],
    "repeats": 2,
    "env": {"OMP_NUM_THREADS": 4},
}


@pytest.fixture(autouse=True)
def program():
    Path("train.py").write_text("print('hello')")


def plan(grid, name="grid.json"):
    Path(name).write_text(grid if isinstance(grid, str) else json.dumps(grid))
    return plan_grid(Path(name))


def arguments(planned):
    return [" ".join(run.command[2:]) for run in planned.runs]


def test_a_dry_run_prints_the_commands_in_order_and_writes_nothing():
    lines = run(COF_SWEEP, write_json("grid.json", GRID), "--dry-run").stdout.splitlines()
    once = [(16, "32-true"), (16, "größe"), (64, "größe"), (128, "bf16")]
    assert [shlex.split(line) for line in lines] == [
        [
            "OMP_NUM_THREADS=4",
            lines[0].split()[1],
            "train.py",
            f"--batch_size={b}",
            f"--precision={p}",
            "--max_steps=60",
        ]
        for b, p in once * 2
    ]
    assert not Path("cof_sweeps").exists()
    assert len(run(COF_SWEEP, "grid.json", "--dry-run", "-r", "0,2-3").stdout.splitlines()) == 6
    assert "from 0 to 3" in refused(COF_SWEEP, "grid.json", "-r", "4")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("name", ["saved.json", "saved.YAML"])
def test_a_grid_saved_otherwise_runs_the_same(name, encoding):
    text = json.dumps(GRID, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    Path(name).write_bytes((("\ufeff" if encoding == "utf-16-be" else "") + text).encode(encoding))
    assert plan_grid(Path(name)).runs == plan(GRID).runs


def test_an_id_follows_the_parameters_the_env_and_the_program_but_not_the_folder():
    def ids(grid=GRID, name="grid.json"):
        return {run.id for run in plan(grid, name).runs}

    before = ids()
    Path("moved").mkdir()
    Path("moved/train.py").write_bytes(Path("train.py").read_bytes())
    assert ids(name="moved/grid.json") == before == ids(GRID | {"timeout_s": 5})
    assert ids(GRID | {"repeats": 3}) > before
    assert not ids(GRID | {"env": {}}) & before
    Path("train.py").write_text("print('changed')")
    assert not ids() & before


def test_a_wandb_file_runs_as_it_is(monkeypatch):
    monkeypatch.setenv("DATA", "/data")
    planned = plan(
        """
name: tuning
project: demo
program: train.py
method: grid
metric: {name: loss, goal: minimize, target: 0.1}
early_terminate: {type: hyperband, min_iter: 3}
run_cap: 3
command: ["${env}", "${interpreter}", "${program}", "--data=${envvar:DATA}/${params.tag}", "${args_no_boolean_flags}"]
parameters:
  tag: {value: 2024-01-02}
  seed: {value: 007}
  fast: {distribution: categorical, values: [true, false]}
  optimizer:
    parameters:
      lr: {value: 1e-3}
      layers: {min: 1, max: 2}
""",
        "sweep.yaml",
    )
    assert planned.runs[0].command[:3] == ["/usr/bin/env", sys.executable, "train.py"]
    start = "train.py --data=/data/2024-01-02 --tag=2024-01-02 --seed=007"
    assert arguments(planned) == [
        f"{start} --fast --optimizer.lr=1e-3 --optimizer.layers=1",
        f"{start} --fast --optimizer.lr=1e-3 --optimizer.layers=2",
        f"{start} --optimizer.lr=1e-3 --optimizer.layers=1",
    ]


def test_macros_are_replaced_once():
    parameters = {"a": "${program}", "b": {"value": [1, "x"]}, "c": {"min": 0.1, "max": 0.3, "q": 0.1}}
    grid = {"command": ["echo", "$${HOME}", "${params.a}", "${args_no_hyphens}"], "parameters": parameters}
    assert plan(grid).runs[2].command == ["echo", "${HOME}", "${program}", "a=${program}", 'b=[1, "x"]', "c=0.3"]


def test_every_problem_is_reported_at_once():
    Path("grid.json").write_text("""{"program": "trian.py", "repeat": 2, "timeout_s": -1, "method": "bayes",
        "parameters": {"lr": [], "lr": [], "n": {"valeus": [1]}, "d": {"min": 0.1, "max": 1.0}, "b": [1, 1],
                       "k": [1, 2]},
        "exclude": [{"kk": 1}], "include": [{"b": 3}], "metric": {"name": "x", "goal": "max"},
        "slurm": {"partiton": "a"}, "providers": ["tiem"], "command": ["${interpreter}", "${progam}", "${args}"]}""")
    message = refused(COF_SWEEP, "grid.json")
    for expected in (
        "trian.py does not exist. Did you mean 'train.py'?",
        "repeat: unknown key. Did you mean 'repeats'?",
        "timeout_s: must be greater than 0",
        "method: 'bayes' is not supported",
        "parameters.lr: this key is repeated",
        "parameters.lr: the axis is empty",
        "parameters.n.valeus: unknown key. Did you mean 'values'?",
        "parameters.d: a grid cannot draw from a distribution",
        "parameters.b: a value is listed twice",
        "exclude[0].kk: no such parameter. Did you mean 'k'?",
        "include[0]: must set the axis 'k'",
        "metric.goal: must be 'maximize' or 'minimize'",
        "slurm.partiton: unknown key. Did you mean 'partition'?",
        "providers: There is no provider 'tiem'. Did you mean 'time'?",
        "command[1]: unknown macro ${progam}. Did you mean 'program'?",
    ):
        assert expected in message
    assert not Path("cof_sweeps").exists()


BOMB = "a0: &a0 [1, 1, 1, 1]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("text", "name", "cause"),
    [
        ('{"program": "train.py",\n "parameters": {"a": [1,]}}', "g.json", "line 2, column"),
        ("program: a\nparameters: [\n", "g.yaml", "line 3"),
        ("program: train.py\nprogram: train.py\nparameters: {}", "g.yaml", "program: this key is repeated"),
        ("a: !!python/object/apply:os.system [ls]", "g.yaml", "could not determine a constructor"),
        ("a: !!set {b}", "g.yaml", "could not determine a constructor"),
        ("a: !!bool b", "g.yaml", "does not fit its tag"),
        ("\na: &a [*a]", "g.yaml", "line 2: this value contains itself"),
        ("%YAML 1.3\n---\na: 1", "g.yaml", "version"),
        (BOMB, "g.yaml", "over 1,000,000 values"),
        ("[]", "g.json", "needs its template"),
        ({"parameters": {}}, "g.json", "this key, or `command`, is needed"),
        ({"command": "python train.py", "parameters": {}}, "g.json", "never a shell line"),
        ({"command": ["no-such-tool", "${args}"], "parameters": {}}, "g.json", "not a program"),
        ({"command": ["echo"], "parameters": {"a": [1, 2]}}, "g.json", "never passes 'a'"),
        ({"program": "train.py", "parameters": {"a": "\0"}}, "g.json", "NUL"),
        ({"program": "train.py", "parameters": {"a": 1}, "exclude": [{"a": 1}]}, "g.json", "drops every"),
        ({"program": "train.py", "parameters": {f"p{n}": [1, 2, 3] for n in range(99)}}, "g.json", "limit is 100,000"),
        ({"program": "train.py", "parameters": {"a": {"min": 0, "max": 10**12}}}, "g.json", "limit is 100,000"),
        ({"program": "train.py", "parameters": {"a": [1, 2]}, "repeats": 50_001}, "g.json", "100,002 runs"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_bad_grids_name_the_cause(text, name, cause):
    with pytest.raises(InputError) as error:
        plan(text, name)
    assert cause in str(error.value)


VALUES = st.lists(st.integers(0, 5) | st.text("ab", max_size=2), min_size=1, max_size=4, unique=True)


@given(st.dictionaries(st.sampled_from("wxyz"), VALUES, min_size=1), st.data())
def test_expansion_is_the_ordered_product_less_the_excluded(axes, data):
    whole = expand(axes)
    positions = [tuple(axes[name].index(value) for name, value in each.items()) for each in whole]
    assert (len(set(positions)), positions) == (math.prod(map(len, axes.values())), sorted(positions))

    names = data.draw(st.sets(st.sampled_from(list(axes)), min_size=1))
    entry = {name: data.draw(st.sampled_from(axes[name])) for name in sorted(names)}
    assert (
        expand(axes, [entry], [whole[0]]) == [each for each in whole if not entry.items() <= each.items()] + whole[:1]
    )


def test_true_is_not_one():
    assert expand({"a": [1, True]}, [{"a": 1.0}]) == [{"a": True}] != []
    assert expand({"a": [1, True]}, [{"a": 1.0}])[0]["a"] is True


def test_the_shipped_schema_is_the_models_and_takes_the_examples():
    schema = json.loads(run(COF_SWEEP, "--schema").stdout)
    assert schema == {"$schema": schema["$schema"], **Grid.model_json_schema()}
    examples = sorted((ROOT / "examples").glob("grid*"))
    for path in examples:
        jsonschema.validate(read_source(path, Problems(path)), schema)
    assert [len(plan_grid(path).runs) for path in examples] == [6, 2, 2]
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(GRID | {"repeat": 2}, schema)


COFRUN = [{"CLUSTER_IPS": "127.0.0.1", "NNODES": 1}, {"BS": [8, 16], "AMP": [True, False], "OPT": {"LR": 0.1}}]


def test_cofruns_template_is_filled_for_each_run():
    Path("t.sh").write_bytes(b"\xef\xbb\xbf%BS\r\n  %AMP\r\n%OPT%LR\r\n&NODE_RANK\r\necho 100%BS\r\n")
    folders = run(COF_SWEEP, "-f", write_json("c.json", COFRUN), "-T", "t.sh", "-t", "-o", "out").stdout.split()
    assert [Path(folder, "node-0.sh").read_bytes().decode() for folder in folders] == [
        f"_BS={size}\n  _AMP={amp}\n_OPT_LR=0.1\n_NODE_RANK=0\necho 100%BS\n"
        for size in (8, 16)
        for amp in ("true", "false")
    ]
    assert not list(Path("out").rglob("log.txt"))


def test_cofruns_input_folder_lists_and_ranges_over_its_files():
    Path("t.sh").write_text("%BS\n")
    Path("configs").mkdir()
    for name, sizes in (("b.json", [3, 4]), ("a.json", 1), ("c.json", 5)):
        write_json(f"configs/{name}", [{"BS": sizes}])
    assert run(COF_SWEEP, "-i", "configs", "-l").stdout == "0  a.json\n1  b.json\n2  c.json\n"
    folders = run(COF_SWEEP, "--input_dir", "configs", "-T", "t.sh", "--range", "1-2", "--test").stdout.split()
    assert [Path(folder, "node-0.sh").read_text() for folder in folders] == ["_BS=3\n", "_BS=4\n", "_BS=5\n"]


@pytest.mark.parametrize(
    ("config", "template", "cause"),
    [
        (COFRUN, "\n%OPT%lr", "line 2: c.json does not set %OPT%lr. Did you mean 'OPT%LR'?"),
        ([{"NNODES": 2, "CLUSTER_IPS": "a"}], "", "must list 2 hosts"),
        ([{"NNODES": 1, "CLUSTER_IPS": "$(id)"}], "", "is no host's name"),
        (GRID, "", "a list of objects"),
    ],
)
def test_bad_cofrun_files(config, template, cause):
    Path("t.sh").write_text(template)
    with pytest.raises(InputError) as error:
        plan_cofrun([Path(write_json("c.json", config))], Path("t.sh"), Path("out"))
    assert cause in str(error.value)


def test_a_terminal_without_unicode_gets_escapes():
    write_json("grid.json", {"command": ["true", "${args}"], "parameters": {"name": "größe"}, "method": "Grid"})
    assert run(COF_SWEEP, "grid.json", "--dry-run", env={"PYTHONIOENCODING": "ascii"}).stdout == (
        "true '--name=gr\\xf6\\xdfe'\n"
    )


@pytest.mark.parametrize("start", [["${interpreter}", "-m", "train"], ["${interpreter}", "train"]])
def test_without_a_program_an_id_follows_what_the_command_names(start, monkeypatch):
    grid = Path(write_json("grid.json", {"command": [*start, "${envvar:LR}", "${args}"], "parameters": {"a": 1}}))
    ids = set()
    for code, lr in (("old", "1"), ("new", "1"), ("new", "2")):
        for name in ("train", "train.py"):
            Path(name).write_text(code)
        monkeypatch.setenv("LR", lr)
        ids.add(plan_grid(grid).runs[0].id)
    assert len(ids) == 3


def test_a_credential_from_the_environment_is_not_stored():
    write_json("grid.json", {"command": ["true", "${envvar:HF_TOKEN}", "${args}"], "parameters": {"a": 1}})
    run(COF_SWEEP, "grid.json", "-o", "out", env={"HF_TOKEN": "hf_sesame"})
    assert "true '***' --a=1" in Path("out/history.cof").read_text()
    assert files_holding("out", "sesame") == []


def test_somebody_elses_summary_is_not_overwritten():
    Path("summary.csv").write_text("mine")
    write_json("grid.json", {"command": ["true", "${args}"], "parameters": {"a": 1}})
    assert "no sweep wrote" in refused(COF_SWEEP, "grid.json", "-o", ".")
    assert Path("summary.csv").read_text() == "mine"
