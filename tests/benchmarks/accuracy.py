"""Planted delays on the real clock: do they show where they are, and do findings keep their word?"""

import itertools
import json
import logging
import os
import statistics
import sys
import tempfile
import time
import warnings
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path

from support import loops
from support.commands import cof, torchrun
from support.planted import Plant, train

from benchmarks.stacks import stacks
from benchmarks.verdict import Verdict, hardware
from cofcallbacks import CofMem, CofTimer, load_run
from cofcallbacks.schema import warmup_steps

DELAYS_S = {"data": 0.02, "h2d": 0.01, "forward": 0.03, "backward": 0.04, "optimizer": 0.025}
OUTSIDE_S = {"validation": 0.15, "checkpoint": 0.3}


def trained(framework, plant, **options):
    """The summary, and the seconds from the first span's start to the last one's end."""
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        os.chdir(folder)
        train(framework, [CofTimer(), CofMem()], plant, steps=20, validate_every=5, save_every=10, **options)
        run = load_run(".")
        spans = run.table("spans")
        return run.summary, (spans["start_s"] + spans["duration_s"]).max() - spans["start_s"].min()


def phases(verdict, framework):
    """Against the same training without delays, since the phases have work of their own."""
    bare, _ = trained(framework, Plant(time.sleep), accumulate=3)
    plant = Plant(time.sleep, **DELAYS_S, **OUTSIDE_S)
    planted, wall_s = trained(framework, plant, accumulate=3)
    for phase, delay_s in (DELAYS_S | OUTSIDE_S).items():
        if calls := plant.calls[phase]:
            found_s = (planted["time_s"][phase] - bare["time_s"][phase]) / calls
            verdict.check(f"{framework}: {phase} is off by, ms", 1e3 * abs(found_s - delay_s), 50 * delay_s + 1)
    verdict.check(f"{framework}: the phases' sum is off by, %", 100 * abs(planted["wall_s"] / wall_s - 1), 1)


def speedups(verdict, framework):
    healthy = {"forward": 0.03, "backward": 0.04}
    mended, _ = trained(framework, Plant(time.sleep, **healthy))
    for kind, delay in {
        "input": {"data": 0.08},
        "validation": {"validation": 0.3},
        "checkpoint": {"checkpoint": 1},
    }.items():
        slow, _ = trained(framework, Plant(time.sleep, **healthy, **delay))
        finding = slow["findings"][0]
        assert finding["kind"] == kind
        error = finding["speedup"] / (slow["wall_s"] / mended["wall_s"]) - 1
        verdict.check(f"{framework}: the speed-up for {kind} is off by, %", 100 * abs(error), 10)


def loop_phases(verdict, kind, ranks):
    """An unedited script under `cof run`. On two ranks both have the delays, but only rank 0 need save."""
    start, sharding = (torchrun(ranks), ["ddp"]) if ranks > 1 else ([sys.executable], [])
    in_steps_s = {phase: delay_s for phase, delay_s in DELAYS_S.items() if phase != "h2d"} | {"other": 0.01}

    def recorded(delays_s):
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            cof("run", "-o", "out", "--", *start, loops.__file__, kind, 30, "weights", json.dumps(delays_s), *sharding)
            run = load_run("out")
            spans = run.table("spans").query("rank == 0")
            turns_s = spans.groupby(["name", "step"])["duration_s"].sum().groupby("name").median()
            found_s = {phase: spread["p50"] for phase, spread in run.summary["phase_s"].items()}
            # A validation has two batches, each with a delay in its loader and in its model.
            found_s |= {"validation": turns_s["validation"] / 4, "checkpoint": turns_s["checkpoint"]}
            timed_s = [json.loads(file.read_text())[warmup_steps(30) :] for file in Path().glob("backward-*.json")]
            return found_s, statistics.median(itertools.chain(*timed_s))

    (bare_s, _), (planted_s, backward_s) = recorded({}), recorded(in_steps_s | OUTSIDE_S)
    for phase, delay_s in (in_steps_s | OUTSIDE_S).items():
        # The gradients' all-reduce differs by milliseconds from run to run, so the script times backward itself.
        off_s = abs(planted_s[phase] - (backward_s if phase == "backward" else bare_s[phase] + delay_s))
        verdict.check(f"{kind} on {ranks}: {phase} is off by, ms", 1e3 * off_s, 50 * delay_s + 1)


def main():
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    verdict = Verdict()
    for framework in ("lightning", "transformers"):
        trained(framework, Plant(time.sleep))  # The first training also pays for imports.
        phases(verdict, framework)
        speedups(verdict, framework)
    for kind, ranks in itertools.product(loops.KINDS, (1, 2)):
        loop_phases(verdict, kind, ranks)
    stacks(verdict)
    print(hardware())
    verdict.exit()


if __name__ == "__main__":
    main()
