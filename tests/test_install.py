"""The wheel, installed outside the checkout, with the examples copied beside it."""

from pathlib import Path

import pytest
from support.commands import python, run, scalars
from support.sweeps import summary
from support.wheel import install


@pytest.mark.slow
def test_the_wheel_runs_an_example_grid_and_draws_its_report(tmp_path_factory, monkeypatch):
    site = install(tmp_path_factory, monkeypatch)
    imported = python("import cofcallbacks\nprint(cofcallbacks.__file__)").stdout
    assert imported == f"{site}/cofcallbacks/__init__.py\n"
    assert (site / "cofcallbacks/py.typed").exists()

    run(site / "bin/cof-sweep", "examples/grid_lightning_cli.yaml", "-o", "out")
    assert [(row["model.lr"], row["rank"]) for row in summary("out")] == [("0.001", "1"), ("0.0001", "2")]
    assert {"cof_time/forward_ms", "cof_memory/MM_gib"} <= scalars("out").keys()
    run(site / "bin/cof", "report", "out")
    assert "Pareto front" in Path("report.html").read_text()
    assert '"parameters"' in run(site / "bin/cof-sweep", "--schema").stdout


def test_importing_us_loads_nothing_heavy():
    code = """
from cofcallbacks import CofComm, CofEnergy, CofMem, CofProfiler, CofTimer
import cofcallbacks.cli.main
CofTimer(), CofMem()
print(*{"torch", "lightning", "pytorch_lightning", "transformers", "pandas", "duckdb"} & sys.modules.keys())
"""
    assert python(code).stdout == "\n"
