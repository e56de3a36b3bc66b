"""Real Valgrind, on a C program with known costs."""

import shutil
import sys
from pathlib import Path

import pytest
from support.commands import ROOT, cof, files_holding, run

from cofcallbacks import load_run

pytestmark = pytest.mark.skipif(not shutil.which("valgrind"), reason="needs Valgrind")

SOURCE = ROOT / "tests/support/known_costs.c"


def under(tool):
    """The tool's table, and what `cof read` says."""
    run("cc", "-g", "-O0", "-w", "-o", "program", SOURCE)
    secrets = ("--api_key", "se <sam>e", "--password=sesame", "--api_keys", "Zq1", "Zq2", "--opts", "db.pwd", "Zq3")
    cof("run", "-p", tool, "-o", "out", "--", "./program", *secrets, status=4)
    assert files_holding("out", "sam&") == files_holding("out", "<sam") == files_holding("out", "sesame") == []
    assert files_holding("out", "Zq") == []
    return load_run("out").table(tool), " ".join(cof("read", "out").stdout.split())


def line_of(text):
    return next(number for number, line in enumerate(SOURCE.read_text().splitlines(), 1) if text in line)


def test_massif_finds_the_peak_and_its_file_still_prints():
    snapshots, said = under("massif")
    assert snapshots.query("is_peak")["heap_bytes"].tolist() == [8_000_000]
    assert "7.6 MiB" in said
    assert "8,000,000" in run("ms_print", *Path("out").rglob("massif.out.*")).stdout


def test_callgrind_finds_a_call_count_with_its_caller():
    functions, said = under("callgrind")
    assert functions.query("function == 'leaf'")[["calls", "top_caller"]].to_numpy().tolist() == [
        [50001, "busy_caller"]
    ]
    assert functions["function"][0] == "by_columns"
    (raw,) = Path("out").rglob("callgrind.out.*")
    assert f"totals: {functions['self_instructions'].sum()}\n" in raw.read_text()
    assert "leaf 50,001" in said


def test_cachegrind_finds_the_column_wise_walk():
    functions, said = under("cachegrind")
    misses = functions.set_index("function")["d1_misses"]
    # Every element of a column is on another cache line. Sixteen of a row share one.
    assert (misses["by_columns"], misses["by_rows"]) == pytest.approx((512 * 512, 512 * 512 / 16), rel=0.05)
    assert said.index("by_columns") < said.index("by_rows")


def test_memcheck_finds_the_invalid_write_and_the_leak():
    errors, said = under("memcheck")
    assert errors[["kind", "function", "file", "line"]].to_numpy().tolist() == [
        ["InvalidWrite", "overrun", SOURCE.name, line_of("the invalid write")],
        ["Leak_DefinitelyLost", "forget", SOURCE.name, line_of("the leak")],
    ]
    assert "100 bytes in 1 blocks are definitely lost" in said


def test_a_clean_program_has_no_error_and_says_so():
    cof("run", "-p", "memcheck", "-o", "out", "--", "true")
    assert load_run("out").summary["captured"] == {"memcheck": []}


def test_callgrind_counts_only_between_the_probes_switches():
    """Importing torch under Valgrind takes a minute, so the probe is driven by hand."""
    code = """
import math, sys, types
sys.modules["torch"] = types.ModuleType("torch")
from cofcallbacks.probes.tools import CallgrindProbe
probe = CallgrindProbe()
[math.tan(number) for number in range(1, 100)]
probe.wake(1)
[math.erf(number) for number in range(123)]
probe.finish("completed")
[math.erf(number) for number in range(100)]
"""
    cof("run", "-p", "callgrind-steps", "-o", "out", "--", sys.executable, "-c", code)
    calls = load_run("out").table("callgrind").set_index("function")["calls"]
    assert calls["erf"] == 123
    assert "tan" not in calls
