"""Nothing of ours grows with the steps. The long form is benchmarks/endurance.py."""

import json
import statistics
import sys
from itertools import pairwise

import pytest
from support.commands import ROOT, run

from cofcallbacks import load_run
from cofcallbacks.devices.base import Device

# So that the heap in use has Python's objects too, and no chunk that is free. The resident size would not do: it
# keeps a trace of how many rows once waited for the writer, which depends on the machine's speed.
EXACT_HEAP = {"PYTHONMALLOC": "malloc", "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
TRAINERS = [pytest.param(kind, marks=pytest.mark.slow) for kind in ("lightning", "transformers")]


@pytest.mark.parametrize("kind", ["bare", "torch", *TRAINERS])
def test_memory_and_open_files_stay_flat(kind):
    if Device().memory().source != "mallinfo2":
        pytest.skip("needs glibc's count of its heap")
    steps, env = 40_000 if kind == "bare" else 2000, EXACT_HEAP | {"PYTHONPATH": str(ROOT / "tests")}
    printed = run(sys.executable, "-m", "support.held", kind, steps, env=env).stdout
    before, *quarters, after = json.loads(printed.splitlines()[-1])
    # A leak shows in each quarter, and a table that doubles in one. A float kept in each of 500 steps is 20 kB.
    growth_bytes = [late["heap_bytes"] - early["heap_bytes"] for early, late in pairwise(quarters)]
    assert statistics.median(growth_bytes) < 8000, growth_bytes
    assert quarters[-1]["files"] == quarters[0]["files"]
    assert after["files"] == before["files"]
    assert after["entries"] <= 2
    assert load_run("cof").summary["steps"] == steps
