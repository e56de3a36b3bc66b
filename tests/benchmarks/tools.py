"""The cost of the tools placed by hand, of a loop of predictions, of `cof --help`, and of the sweep's launcher."""

import os
import statistics
import tempfile
import time
import timeit
from contextlib import redirect_stderr
from pathlib import Path

from support.commands import COF_SWEEP, cof, run, write_json
from support.planted import Plant, lightning_trainer, loader, module_class

from benchmarks.verdict import Verdict, hardware
from cofcallbacks import CofMem, CofTimer, cofmem, coftimer

# From cofutils' manual.
PUBLISHED_MS = {"info": 0.8, "tb": 2.8, "csv": 0.5}


def each_s(call, number, repeat=5):
    return min(timeit.repeat(call, number=number, repeat=repeat)) / number


def interval():
    with coftimer("region"):
        pass


def added_to_predict_s(calls):
    """Two trainers take turns, one of them with our callbacks."""
    arguments = (module_class()(Plant()), loader(None, 1))
    bare, ours = lightning_trainer([]), lightning_trainer([CofTimer(), CofMem()])
    return [
        each_s(lambda: ours.predict(*arguments), 1, 1) - each_s(lambda: bare.predict(*arguments), 1, 1)
        for _ in range(calls)
    ]


def launcher_s(runs):
    grid = write_json(f"{runs}.json", {"command": ["true", "${args}"], "parameters": {"n": list(range(runs))}})
    start_s = time.perf_counter()
    run(COF_SWEEP, grid)
    return (time.perf_counter() - start_s) / runs


def main():
    verdict = Verdict()
    print(hardware())
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for writer, published_ms in PUBLISHED_MS.items():
            cofmem.set_writer(writer)
            with Path("log.txt").open("w", buffering=1) as log, redirect_stderr(log):
                cost_s = each_s(lambda: cofmem("here"), 2000)
            verdict.check(f"cofmem with the writer {writer}, ms", 1e3 * cost_s, published_ms / 5)
        verdict.check("a host timer's interval, µs", 1e6 * each_s(interval, 100_000), 2)
        added_s = added_to_predict_s(20_000)
        for name, part_s in (("first", added_s[1:1001]), ("last", added_s[-1000:])):
            verdict.check(f"added to the {name} 1,000 calls of predict(), ms", 1e3 * statistics.mean(part_s), 2)
        verdict.check("cof --help, s", each_s(lambda: cof("--help"), 1), 0.3)
        verdict.check("the launcher, s a run", launcher_s(100), 0.2)
        axes = {name: list(range(10)) for name in "abcd"}
        grid = write_json("large.json", {"command": ["true", "${args}"], "parameters": axes})
        verdict.check("a dry run of 10,000, s", each_s(lambda: run(COF_SWEEP, grid, "--dry-run"), 1, repeat=3), 2)
    verdict.exit()


if __name__ == "__main__":
    main()
