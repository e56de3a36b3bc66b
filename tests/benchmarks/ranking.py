"""Ranks a sweep of 2,000 finished runs again: 2,000 configurations, and 500 with four repeats each."""

import contextlib
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from support.commands import COF, COF_SWEEP, SCRIPT, write_json

from benchmarks.verdict import Verdict, hardware
from cofcallbacks.store import paths
from cofcallbacks.sweep import folder
from cofcallbacks.sweep.from_grid import plan_grid
from cofcallbacks.sweep.results import Results

RUNS, LIMIT_S = 2000, 5
RANKED = "import sys, pathlib, cofcallbacks.sweep.results as r; assert r.Results(pathlib.Path(sys.argv[1])).ranked()"


def write_sweep(work, repeats):
    """One run really trains with Lightning, so its record and its list of sources have their true size.

    The others are its copies, each with a duration of its own.
    """
    command = [*SCRIPT, "lightning", "--steps=50"]
    grid = {"command": [*command, "--slow_rank=${params.n}"], "repeats": repeats, "metric": {"name": "duration_s"}}
    path, output = write_json(work / "grid.json", grid | {"parameters": {"n": [0]}, "repeats": 1}), work / "sweep"
    subprocess.run([COF_SWEEP, path, "-o", output, "--busy-limit=1"], check=True, capture_output=True)
    first, noise = next((output / "runs").iterdir()), random.Random(0)
    result = paths.read_json(first / "result.json")
    write_json(path, grid | {"parameters": {"n": list(range(RUNS // repeats))}})
    for spec in plan_grid(path).runs:
        with contextlib.suppress(FileExistsError):
            run = shutil.copytree(first, folder.run_dir(output, spec.id))
            paths.write_json(run / "result.json", result | {"duration_s": noise.uniform(9, 11)})
    return path, output


def cost_s(*command):
    """The least of three, start-up included."""

    def once_s():
        start_s = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        return time.perf_counter() - start_s

    return min(once_s() for _ in range(3))


def main():
    verdict = Verdict()
    print(hardware())
    os.environ["COF_SWEEP_BUSY_LIMIT"] = "1"
    for repeats in (1, 4):
        with tempfile.TemporaryDirectory() as work:
            grid, output = write_sweep(Path(work), repeats)
            print(f"{RUNS // repeats:,} configurations, {repeats} of each:")
            verdict.check("cof-sweep again, s", cost_s(COF_SWEEP, grid, "-o", output), LIMIT_S)
            assert sum(len(candidate.figures) for candidate in Results(output).ranked()) == RUNS
            verdict.check("cof report, s", cost_s(COF, "report", output, "-o", Path(work, "report.html")), LIMIT_S)
            verdict.check("Results.ranked, s", cost_s(sys.executable, "-c", RANKED, output), LIMIT_S)
    verdict.exit()


if __name__ == "__main__":
    main()
