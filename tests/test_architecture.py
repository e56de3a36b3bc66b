"""The three examples in docs/architecture.md, run as they stand there."""

import re
import sys
import types

import pytest
from pytest import approx
from support.commands import ROOT, cof
from support.simulated import Clock

from cofcallbacks import CofMem, CofTimer, load_run
from cofcallbacks.callbacks.provided import CofProbe


@pytest.fixture
def examples(monkeypatch):
    monkeypatch.setitem(sys.modules, "examples", module := types.ModuleType("examples"))
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL):
        exec(code, vars(module))
    return module


class Engine(dict):
    on = dict.__setitem__

    def __init__(self, clock):
        self.clock = clock

    def run(self):
        for event in ["fetch", "compute", "updated"] * 100:
            self[event]()
            self.clock.sleep({"fetch": 0.03, "compute": 0.01}.get(event, 0))
        self["end"]()


def test_a_new_probe_in_a_new_framework_on_a_new_device(examples):
    device = examples.UnifiedDevice()
    device.now_s = clock = Clock()
    examples.fit(Engine(clock), [CofTimer(), CofMem(), CofProbe("examples:ThreadProbe")], device)
    run = load_run("cof")
    summary = run.summary
    assert (summary["framework"], summary["steps"], summary["complete"]) == ("engine", 100, True)
    assert [summary["time_s"][phase] for phase in ("data", "forward", "h2d")] == [approx(3), approx(1), None]
    assert summary["memory"]["source"] == "mallinfo2"
    assert run.table("threads")["step"].tolist() == list(range(1, 100, 2))
    assert summary["probes"]["threads"]["at_the_end"] >= 2  # The writer's, beside this one.
    assert "50" in cof("sql", "cof", "SELECT count(*) FROM threads").stdout


def test_a_framework_without_a_table_of_its_own_still_gets_advice(examples):
    examples.fit(Engine(clock := Clock()), [CofTimer()], clock.device())
    assert [finding["kind"] for finding in load_run("cof").summary["findings"]] == ["input"]
