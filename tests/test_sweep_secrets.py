"""A credential can be rotated and is never shown, and a setting that only looks like one still counts."""

import json
from pathlib import Path

import pytest
from support.commands import COF_SWEEP, files_holding, run, write_json
from support.sweeps import PROGRAM, calls, grid, recording

from cofcallbacks.masking import MASK, mask
from cofcallbacks.sweep.from_cofrun import plan_cofrun
from cofcallbacks.sweep.from_grid import plan_grid
from cofcallbacks.sweep.sources import digest_if_source

KEYS = ("0123456789abcdef0123456789abcdef01234567", "fedcba98765432100123456789abcdef01234567")
TOKENS = tuple(f"hf_{(first + 'aB') * 11}x" for first in "fs")
RANDOM = ("xQ7bZk2LmW9pRt4VnC8dYs3HfJ6gAe1Uo", "Bn5TqK8wXe2RzM7cLv4PdH9yGs3JaF6iN")
WEAK = ("beam10", "beam20")


def planned_id(place, name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    more = {
        "parameter": {"parameters": {name: value}},
        "nested": {"parameters": {"a": {"value": {"b": [{name: value}]}}}},
        "env": {"env": {name: value}},
        "envvar": {"command": ["true", "${args}", f"${{envvar:{name}}}"]},
        "argument": {"command": ["true", "${args}", f"--{name}={value}"]},
        "next argument": {"command": ["true", "${args}", f"--{name}", value]},
        "shell line": {"command": ["sh", "-c", f"train --{name}={value} --lr 1", "${args}"]},
    }[place]
    write_json("grid.json", {"command": ["true", "${args}"], "parameters": {"a": 1}} | more)
    return plan_grid(Path("grid.json")).runs[0].id


@pytest.mark.parametrize(
    "place", ["parameter", "nested", "env", "envvar", "argument", "next argument", "shell line", "config", "template"]
)
@pytest.mark.parametrize(
    ("name", "values", "counts"),
    [
        ("nas_pass", WEAK, True),
        ("token", ("cls", "mean"), True),
        ("my_key", KEYS, True),
        ("data", RANDOM, True),
        ("api_key", RANDOM, False),
        ("password", WEAK, False),
        ("token", KEYS, False),
        ("my_key", TOKENS, False),
        ("db", ("postgresql://bob:one1@h/db", "postgresql://bob:two2@h/db"), False),
        ("db", ("postgresql://bob:one1@h/db", "postgresql://bob:one1@h/other"), True),
    ],
)
def test_only_a_sure_credential_can_change_unnoticed(place, name, values, counts, monkeypatch):
    def identity(value):
        if place == "config":
            Path("c.yaml").write_text(f"lr: 1\n{name}: {value}\n")
            return digest_if_source(Path("c.yaml"))
        if place == "template":
            Path("t.sh").write_text(f"export {name}={value}\n%A\n")
            return plan_cofrun([Path(write_json("c.json", [{"A": 1}]))], Path("t.sh"), Path("out")).runs[0].id
        return planned_id(place, name, value, monkeypatch)

    assert (identity(values[0]) != identity(values[1])) is counts


@pytest.mark.parametrize(
    ("line", "values", "counts"),
    [
        ("os.environ['WANDB_API_KEY'] = '%s'", KEYS, False),
        ("os.environ.setdefault('WANDB_API_KEY', '%s')", KEYS, False),
        ("wandb.login(key='%s')", KEYS, False),
        ("connect({'password': '%s'})", WEAK, False),
        ("login('%s')", TOKENS, False),
        ("download('%s')", RANDOM, True),
        ("revision = '%s'", KEYS, True),
        ("pool(token='%s')", ("cls", "mean"), True),
        ("token = words[%s]", (0, 1), True),
    ],
)
def test_a_credential_in_code_can_be_rotated(line, values, counts):
    def first_id(value):
        Path("job.py").write_text(line % value)
        Path("dump.py").write_text(str(value))
        return plan_grid(Path(grid({"a": 1}, command=["true", "job.py", "--dump", "dump.py", "${args}"]))).runs[0].id

    assert (first_id(values[0]) != first_id(values[1])) is counts


@pytest.mark.parametrize("name", ["nas_pass", "api_key"])
def test_a_masked_value_keeps_its_own_result(name):
    assert mask("beam10", name) == MASK
    run(COF_SWEEP, grid({name: ["beam10", "beam20"]}))
    run(COF_SWEEP, grid({name: ["beam50", "beam10"]}))
    assert [call["args"][name] for call in calls()] == ["beam10", "beam20", "beam50"]
    assert files_holding("cof_sweeps", "beam") == []


def test_the_tail_of_a_log_hides_a_password_from_a_config():
    Path("c.json").write_text(json.dumps({"db": {"password": "open-sesame"}}))
    Path("job.py").write_text(PROGRAM + "sys.exit('refused ' + json.load(open('c.json'))['db']['password'])")
    done = run(COF_SWEEP, grid({"a": 1}), status=1)
    assert ("refused ***" in done.stderr, "sesame" in done.stdout + done.stderr) == (True, False)


def test_the_tail_of_a_log_hides_what_the_record_hides():
    body = """
from support.written import failure
train(status="failed", failure=failure("RuntimeError: no login for *** at *** today"))
secret = "open " + "sesame"
print("trying", secret)
raise RuntimeError(f"no login for {secret} at {secret[::-1]} today")
"""
    done = run(COF_SWEEP, recording(body, {"a": 1}), status=1)
    assert {"    trying ***", "    RuntimeError: no login for *** at *** today"} <= set(done.stderr.splitlines())
    assert [file.name for file in files_holding("cof_sweeps", "open sesame")] == ["log.txt"]


def test_a_word_that_ends_like_a_config_is_not_stored_as_an_absent_one():
    Path("run.sh").write_text("export HF_TOKEN=open-sesame\ntrue https://bob:sesame1@host/a.yaml b.yaml")
    run(COF_SWEEP, grid({"a": 1}, command=["sh", "run.sh", "${args}"]))
    assert files_holding("cof_sweeps", "sesame") == []
