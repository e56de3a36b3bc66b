"""A grid's values, as the four real parsers hand them to a script."""

import json
import runpy
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.commands import COF_SWEEP, refused, run
from support.sweeps import summary

from cofcallbacks.errors import InputError
from cofcallbacks.sweep.from_grid import plan_grid


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def yaml_grid(values, command="", program="train.py"):
    lines = [f"program: {program}", command and f"command: {command}", "parameters:"]
    write({"grid.yaml": "\n".join([*lines, *(f"  {name}:\n    value: {typed}" for name, typed in values.items())])})
    return Path("grid.yaml")


def arguments(grid):
    return [planned.command[2:] for planned in plan_grid(Path(grid)).runs]


@pytest.fixture
def parsed(monkeypatch):
    """Runs train.py in this process, which has paid for the imports, and gives its variable `got`."""

    def run_script(grid):
        (words,) = arguments(grid)
        monkeypatch.setattr(sys, "argv", ["train.py", *words])
        return runpy.run_path("train.py", run_name="__main__")["got"]

    return run_script


def same(got, expected):
    """To Python, True is 1 and 1 is 1.0."""
    assert {name: repr(got[name]) for name in expected} == {name: repr(value) for name, value in expected.items()}


TEXTS = ["no", "off", "1.10", "010", "1e-3", "0x10", "1_000", "12:30", "2024-01-02", "=", "_", "-x", "a,b", "a=3.ckpt"]

# The declaration, the value as typed in YAML, and what the script must get.
ARGPARSE = [
    *(("", text, text) for text in TEXTS),
    ("type=int", "010", 10),
    ("type=int", "-3", -3),
    ("type=float", "-1e-3", -0.001),
    ("type=float", "0.10", 0.1),
    ("type=float", ".inf", float("inf")),
    ("type=int", "null", None),
    ("", "~", None),
    ("type=int_or_none, default=5", "null", None),
    ("type=bool, default=True", "false", False),
    ("type=bool", "true", True),
    ("type=eval", "false", False),
    ("choices=['true', 'false']", "false", "false"),
    ("action='store_true'", "true", True),
    ("action='store_true'", "false", False),
    ("action='store_true'", "yes", True),
    ("action='store_false'", "true", True),
    ("action='store_false'", "false", False),
    ("action='store_true', default=True", "true", True),
    ("action='store_const', const=True, default=False", "true", True),
    ("action='store_const', const=True, default=False", "false", False),
    ("action='store_const', const=16, default=32", "true", 16),
    ("action='store_const', const=16, default=32", "false", 32),
    ("action=argparse.BooleanOptionalAction, default=True", "false", False),
    ("nargs='+', type=int", "[64, -1]", [64, -1]),
    ("nargs='+', type=float", "[-1e-3, 0.50]", [-0.001, 0.5]),
    ("nargs='+'", "[no, 1.10, a b]", ["no", "1.10", "a b"]),
    ("nargs='+'", "[-x]", ["-x"]),
    ("nargs='*', default=[1]", "[]", []),
    ("nargs=2, type=int", "[3, 4]", [3, 4]),
    ("action='append'", "[a, b]", ["a", "b"]),
    ("action='append', nargs=2, type=int", "[[1, 2], [3, 4]]", [[1, 2], [3, 4]]),
    ("type=json.loads", "[1e-3, 0.10, 010, no, null, true]", [0.001, 0.1, "010", "no", None, True]),
    ("type=json.loads", "{a: [1]}", {"a": [1]}),
]


def test_argparse(parsed):
    lines = [f"parser.add_argument('--p{n}x', {declared})" for n, (declared, _, _) in enumerate(ARGPARSE)]
    start = "import argparse, json\ndef int_or_none(text):\n    return None if text == 'None' else int(text)"
    write({"train.py": "\n".join([start, "parser = argparse.ArgumentParser()", *lines, "got = parser.parse_args()"])})
    got = parsed(yaml_grid({f"p{n}x": typed for n, (_, typed, _) in enumerate(ARGPARSE)}))
    same(vars(got), {f"p{n}x": value for n, (_, _, value) in enumerate(ARGPARSE)})


def argparse_script(*calls):
    lines = ["import argparse, sys", "p = argparse.ArgumentParser()", "loaded = {'x': True}"]
    write({"train.py": "\n".join([*lines, *(f"p.{call}" for call in calls), "got = vars(p.parse_args())"])})


ON, OFF = "add_argument('--x', action='store_true')", "add_argument('--no_x', action='store_false', dest='x')"


@pytest.mark.parametrize("value", [True, False])
@pytest.mark.parametrize(
    "calls",
    [
        [ON, OFF],
        [OFF, ON],
        [OFF],
        [ON, OFF, "set_defaults(x=True)"],
        ["set_defaults(x=True)", ON, OFF],
        [ON, OFF, "set_defaults(x=None)"],
        [ON, OFF, "set_defaults(**loaded)"],
        ["set_defaults(x=True)", "add_argument('--x', action='store_true', default=False)"],
        ["add_argument('--x', action='store_false', dest='x')"],
        ["add_argument('--x', action='store_const', const=False, default=True)"],
        ["add_argument('-o', dest='x', action='store_true')"],
    ],
)
def test_a_switch_ends_up_as_the_grid_says(parsed, calls, value):
    argparse_script(*calls)
    assert parsed(yaml_grid({"x": json.dumps(value)}))["x"] is value


@pytest.mark.parametrize("value", [True, False])
def test_a_flag_for_another_variable_is_true_where_it_is_given(parsed, value):
    argparse_script(ON, OFF)
    assert parsed(yaml_grid({"no_x": json.dumps(value)}))["x"] is not value


def test_bare_flags_leave_nothing_out_that_would_be_true(parsed):
    argparse_script(ON, OFF, "set_defaults(x=True)")
    command = '["${interpreter}", "${program}", "${args_no_boolean_flags}"]'
    assert parsed(yaml_grid({"x": "false"}, command))["x"] is False


@pytest.mark.parametrize(
    ("calls", "typed", "remedy"),
    [
        ([ON, "set_defaults(x=True)"], "false", "BooleanOptionalAction"),
        ([ON, "set_defaults(**loaded)"], "false", "args_no_boolean_flags"),
        (["add_argument('--x', action='store_true', default=sys.flags.debug)"], "false", "default is sys.flags.debug"),
        ([ON], "null", "Write true or false"),
        (["add_argument('--x', type=float, default=1.0)"], "null", "default is 1.0. Write the value"),
        (["add_argument('--x')", "set_defaults(x=5)"], "null", "default is 5"),
    ],
)
def test_a_value_that_would_not_arrive_is_refused(calls, typed, remedy):
    argparse_script(*calls)
    with pytest.raises(InputError, match=remedy):
        plan_grid(yaml_grid({"x": typed}))


def test_a_null_for_a_field_with_a_default_starts_nothing():
    script = "from transformers import HfArgumentParser\n@dataclass\nclass A:\n    clip: float = field(default=1.0)"
    write({"train.py": script, "grid.yaml": "program: train.py\nparameters: {clip: [2.0, null]}"})
    assert "parameters.clip: argparse has no word for null" in refused(COF_SWEEP, "grid.yaml")
    assert not Path("cof_sweeps").exists()


@pytest.mark.parametrize("after", [["data/x"], ["data/x", "--x"], ["--x", "data/x"], ["--", "data/x"]])
@pytest.mark.parametrize("layers", [[], [1], [1, -2]])
def test_a_list_swallows_no_positional_argument(parsed, after, layers):
    argparse_script(ON, "add_argument('--layers', nargs='*', type=int)", "add_argument('data')")
    got = parsed(yaml_grid({"layers": layers}, json.dumps(["${interpreter}", "${program}", "${args}", *after])))
    assert got == {"layers": layers, "data": "data/x", "x": "--x" in after}


@pytest.mark.trainer
def test_hf_argument_parser(parsed):
    script = """
from dataclasses import dataclass, field
from typing import Optional
from transformers import HfArgumentParser, TrainingArguments

@dataclass
class Mine:
    revision: str = "main"
    limit: Optional[int] = None
    tie: bool = True
    layers: list[int] = field(default_factory=list)
    as_json: Optional[str] = None

mine, theirs = HfArgumentParser((Mine, TrainingArguments)).parse_args_into_dataclasses()
got = vars(mine) | vars(theirs) | {"save_strategy": theirs.save_strategy.value}
"""
    write({"train.py": script})
    cases = {
        "revision": ("1.10", "1.10"),
        "limit": ("null", None),
        "tie": ("no", False),
        "layers": ("[2, -1]", [2, -1]),
        "as_json": ("[a, 1]", '["a", 1]'),
        "output_dir": ("010", "010"),
        "save_strategy": ("no", "no"),
        "report_to": ("none", []),
        "use_cpu": ("true", True),
        "remove_unused_columns": ("false", False),
        "learning_rate": ("1e-3", 0.001),
        "max_steps": ("-1", -1),
        "resume_from_checkpoint": ("null", None),
        "label_names": ("[start, end]", ["start", "end"]),
    }
    got = parsed(yaml_grid({name: typed for name, (typed, _) in cases.items()}))
    same(got, {name: value for name, (_, value) in cases.items()})


@pytest.mark.trainer
def test_lightning_cli(parsed):
    script = """
from typing import Optional
from lightning.pytorch import LightningModule
from lightning.pytorch.cli import LightningCLI

class Model(LightningModule):
    def __init__(
        self, mode: str, version: str, code: str, lr: float, bias: bool, tie: bool, layers: list[int],
        rates: list[float], names: list[str], options: dict[str, int], limit: Optional[int] = 5,
        tag: Optional[str] = "x",
    ):
        super().__init__()
        self.got = locals()

cli = LightningCLI(Model, run=False)
got = cli.model.got | {"max_steps": cli.trainer.max_steps}
"""
    write({"train.py": script})
    cases = {
        "mode": ("off", "off"),
        "version": ("1.10", "1.10"),
        "code": ("010", "010"),
        "lr": ("-1e-3", -0.001),
        "bias": ("false", False),
        "tie": ("yes", True),
        "layers": ("[64, -1]", [64, -1]),
        "rates": ("[1e-3, 0.10, .5]", [0.001, 0.1, 0.5]),
        "names": ("[no, 'a,b']", ["no", "a,b"]),
        "options": ("{a: 1}", {"a": 1}),
        "limit": ("null", None),
        "tag": ("null", None),
    }
    values = {f"model.{name}": typed for name, (typed, _) in cases.items()} | {"trainer.max_steps": 3}
    same(parsed(yaml_grid(values)), {name: value for name, (_, value) in cases.items()} | {"max_steps": 3})


HYDRA = [
    *((text, text) for text in ["no", "off", "010", "a,b", "epoch=3.ckpt", "größe", "f(x)", "it's", "x[a-z]+"]),
    ("' a '", " a "),
    ("''", ""),
    ("'1.10'", "1.10"),
    ("'C:\\a,b\\'", "C:\\a,b\\"),
    ("0.10", 0.1),
    ("-1e-3", -0.001),
    ("null", None),
    ("false", False),
    ("[1e-3, 'a,b', '7', null, [true]]", [0.001, "a,b", "7", None, [True]]),
    ("{lr: 1e-3, path: a=b, a b: 1}", {"lr": 0.001, "path": "a=b", "a b": 1}),
    # Written for Hydra by hand.
    ("'[1,2]'", [1, 2]),
    ("'null'", None),
    ("\"'a,b'\"", "a,b"),
    ("epoch\\=3.ckpt", "epoch=3.ckpt"),
    ("${p0}/x", "no/x"),
]
HYDRA_SCRIPT = """
import json, hydra
from omegaconf import OmegaConf

@hydra.main(version_base=None, config_path=".", config_name="config")
def main(config):
    with open("got.json", "w") as file:
        json.dump(OmegaConf.to_container(config, resolve=True), file)

main()
"""


@pytest.mark.parametrize("macro", ["args_no_hyphens", "args_append_hydra", "args_override_hydra"])
def test_hydra(macro):
    known = {f"p{n}": None for n in range(len(HYDRA))} if macro == "args_no_hyphens" else {}
    write({"train.py": HYDRA_SCRIPT, "config.yaml": json.dumps(known | {"again": 0})})
    command = json.dumps(["${interpreter}", "${program}", "again=${params.p4}", f"${{{macro}}}"])
    (planned,) = plan_grid(yaml_grid({f"p{n}": typed for n, (typed, _) in enumerate(HYDRA)}, command)).runs
    run(*planned.command)
    expected = {f"p{n}": value for n, (_, value) in enumerate(HYDRA)} | {"again": "epoch=3.ckpt"}
    same(json.loads(Path("got.json").read_text()), expected)


TEXT = st.text("a1 ,=\\'\"[]{}():#é\n$", max_size=6)
NESTED = st.recursive(
    TEXT | st.integers() | st.floats(allow_nan=False) | st.booleans() | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["a", "b_c", "d,e"]), inner),
    max_leaves=5,
)


@given(st.lists(NESTED, max_size=3) | TEXT.map(lambda text: f"a{text};"))
def test_hydras_grammar_reads_any_value_back(value):
    from hydra.core.override_parser.overrides_parser import OverridesParser

    write({"g.json": json.dumps({"command": ["true", "x", "${args_no_hyphens}"], "parameters": {"a": [value]}})})
    assert OverridesParser.create().parse_override(*arguments("g.json")[0]).value() == value


LAYERS = "import argparse\nargparse.ArgumentParser().add_argument('--layers', nargs='+')"
CLI = "from lightning.pytorch.cli import LightningCLI"
WORDS, ONE_WORD = ["--layers", "1", "2"], ["--layers=[1, 2]", "--limit=null"]


@pytest.mark.parametrize(
    ("files", "start", "expected"),
    [
        ({"a/train.py": "from options import parse", "a/options.py": LAYERS}, ["a/train.py"], WORDS),
        ({"p/__main__.py": "from . import b", "p/b.py": "from .c import d", "p/c.py": LAYERS}, ["-m", "p"], WORDS),
        ({"src/p/train.py": "import p.cli", "src/p/cli.py": CLI}, ["-m", "p.train"], ONE_WORD),
        ({"train.py": "from argparse import Namespace\nimport cli", "cli.py": CLI}, ["train.py"], ONE_WORD),
        ({"train.py": "import cli\nparser.add_argument('--x')", "cli.py": CLI}, ["train.py"], ONE_WORD),
        ({"train.py": f"import cli\n{LAYERS}", "cli.py": CLI}, ["train.py"], WORDS),
        ({"train.py": f"# {CLI}\nimport train, broken\n{LAYERS}", "broken.py": "def ("}, ["train.py"], WORDS),
        ({"train.py": "import fire\nfire.Fire()"}, ["train.py"], ["--layers=[1, 2]", "--limit=None"]),
    ],
)
def test_the_parser_is_found_in_the_modules_that_the_script_imports(files, start, expected):
    grid = {"command": ["${interpreter}", *start, "${args}"], "parameters": {"layers": [[1, 2]], "limit": None}}
    write(files | {"grid.json": json.dumps(grid)})
    assert plan_grid(Path("grid.json")).runs[0].command[1:] == [*start, *expected]


def test_the_script_is_looked_for_beside_the_grid():
    grid = {"program": "train.py", "parameters": {"layers": [[1, 2]]}}
    write({"train.py": CLI, "there/train.py": LAYERS, "there/grid.json": json.dumps(grid)})
    assert arguments("there/grid.json") == [WORDS]


@pytest.mark.parametrize(
    ("macro", "expected"), [("args", ["--layers=[1, 2]"]), ("args_argparse", WORDS), ("args_jsonargparse", ONE_WORD)]
)
def test_a_macro_names_a_parser_that_cannot_be_found(macro, expected):
    grid = {"command": ["true", f"${{{macro}}}"], "parameters": {"layers": [[1, 2]], "limit": [None, 1]}}
    write({"grid.json": json.dumps(grid)})
    done = run(COF_SWEEP, "grid.json", "--dry-run")
    assert plan_grid(Path("grid.json")).runs[0].command[1:] == expected
    assert done.stderr.count("parser was not found") == (2 if macro == "args" else 0)


def test_one_parameter_in_the_command_is_written_for_the_parser_too():
    write({"train.py": LAYERS})
    items = ["--layers", "${params.a}", "--layers=${params.a}", "--limit=${params.b}", "out/${params.c}"]
    items += ["--limit", "${params.b}", "--version", "${params.c}"]
    grid = yaml_grid({"a": "[1, 2]", "b": "null", "c": "1.10"}, json.dumps(["${interpreter}", "${program}", *items]))
    assert arguments(grid) == [["out/1.10", *WORDS, *WORDS, "--version", "1.10"]]


@pytest.mark.parametrize("name", ["grid.json", "grid.yaml"])
def test_a_sweep_keeps_1_1_and_1_10_apart(name):
    script = "import os, sys\nprint(*sys.argv[1:], os.environ['V'], file=open('calls', 'a'))"
    grid = """{"command": ["${interpreter}", "train.py", 2.50, "${args}"], "env": {"V": 1e-3}, "timeout_s": 200.50,
        "parameters": {"version": [1.1, 1.10], "lr": [1e-5, 0.10], "drop": {"min": 0.10, "max": 1e-1, "q": 0.10}},
        "exclude": [{"version": 1.10, "lr": 0.1}, {"version": 1.1, "lr": 0.00001}]}"""
    write({"train.py": script, name: grid})
    run(COF_SWEEP, name, "-o", "out")
    assert Path("calls").read_text().splitlines() == [
        "2.50 --version=1.1 --lr=0.10 --drop=0.1 1e-3",
        "2.50 --version=1.10 --lr=1e-5 --drop=0.1 1e-3",
    ]
    assert {(row["version"], float(row["lr"])) for row in summary("out")} == {("1.1", 0.1), ("1.10", 1e-5)}


def test_json_arguments_and_slurm_keep_their_types():
    values = {"lr": "1e-3", "drop": "0.10", "steps": "1_000", "code": "010", "mode": "no", "limit": "null"}
    grid = yaml_grid(values, '["true", "${args_json}"]')
    write({"train.py": "", grid: grid.read_text() + "\nslurm: {exclusive: yes, time: 1_440, account: 012}"})
    plan = plan_grid(grid)
    expected = {"lr": 0.001, "drop": 0.1, "steps": 1000, "code": "010", "mode": "no", "limit": None}
    same(json.loads(plan.runs[0].command[1]), expected)
    same(plan.slurm, {"exclusive": True, "time": 1440, "account": "012"})


def test_early_terminate_is_said_to_be_ignored():
    write({"grid.yaml": "command: ['true', '${args}']\nparameters: {a: 1}\nearly_terminate: {type: hyperband}"})
    done = run(COF_SWEEP, "grid.yaml", "--dry-run")
    assert (done.stdout, done.stderr.count("early_terminate is ignored")) == ("true --a=1\n", 1)
