"""The wheel, installed outside the checkout, with the examples copied beside it."""

import shutil
import sys
from pathlib import Path

from support.commands import ROOT, python, run, scalars
from support.sweeps import summary


def test_the_wheel_runs_an_example_grid_and_draws_its_report():
    pip = (sys.executable, "-m", "pip", "--quiet")
    run(*pip, "wheel", "--no-deps", "--no-build-isolation", "--no-index", ROOT)
    run(*pip, "install", "--no-deps", "--no-index", "--target", "site", *Path().glob("*.whl"))
    shutil.copytree(ROOT / "examples", "examples")
    env = {"PYTHONPATH": str(Path("site").absolute())}
    assert "/site/cofcallbacks/" in python("import cofcallbacks\nprint(cofcallbacks.__file__)", env=env).stdout
    assert Path("site/cofcallbacks/py.typed").exists()

    run("site/bin/cof-sweep", "examples/grid_lightning_cli.yaml", "-o", "out", env=env)
    assert [(row["model.lr"], row["rank"]) for row in summary("out")] == [("0.001", "1"), ("0.0001", "2")]
    assert {"cof_time/forward_ms", "cof_memory/MM_gib"} <= scalars("out").keys()
    run("site/bin/cof", "report", "out", env=env)
    assert "Pareto front" in Path("report.html").read_text()
    assert '"parameters"' in run("site/bin/cof-sweep", "--schema", env=env).stdout


def test_importing_us_loads_nothing_heavy():
    code = """
from cofcallbacks import CofComm, CofEnergy, CofMem, CofProfiler, CofTimer
import cofcallbacks.cli.main
CofTimer(), CofMem()
print(*{"torch", "lightning", "pytorch_lightning", "transformers", "pandas", "duckdb"} & sys.modules.keys())
"""
    assert python(code).stdout == "\n"
