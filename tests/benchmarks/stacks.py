"""CofStacks: do lines get their true shares, and what does a step pay? Part of `accuracy`."""

import json
import os
import statistics
import sys
import tempfile
import time
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path

import torch
from support import lines
from support.commands import COF, run

from cofcallbacks import CofStacks, CofTimer, cofrecord, load_run

ROUNDS, STEPS, STEP_S = 12, 150, 0.02


def shares_off(*wrapper):
    """By process and kind of line, in points. An unedited script of about eight seconds, against its own stopwatch."""
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        run(*wrapper, COF, "run", "-o", "out", "--", sys.executable, lines.__file__, 1000, env={"OMP_NUM_THREADS": "1"})
        table, truth = load_run("out").table("lines"), json.loads(Path("truth.json").read_text())
        os.chdir(tempfile.gettempdir())
    off = {}
    for process, phase in (("main", "forward"), ("worker", "data")):
        seen = table[(table["process"] == process) & (table["phase"] == phase) & table["function"].isin(lines.KINDS)]
        seen_s = seen.groupby("function")["seconds"].sum()
        for kind, true_s in truth[process].items():
            off[process, kind] = 100 * abs(seen_s[kind] / seen_s.sum() - true_s / sum(truth[process].values()))
    return off


def trained(callbacks, layers):
    """The mean step, and the weights."""
    torch.manual_seed(0)
    net = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(layers)))
    optimizer, batch, ends_s = torch.optim.SGD(net.parameters()), torch.randn(256, 256), []
    with tempfile.TemporaryDirectory() as folder, redirect_stderr(StringIO()), cofrecord(callbacks, folder=folder):
        for _ in range(STEPS):
            net(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            ends_s.append(time.perf_counter())
    return (ends_s[-1] - ends_s[4]) / (STEPS - 5), torch.nn.utils.parameters_to_vector(net.parameters())


def cost(threads):
    """While py-spy samples, which it does throughout so short a run. The two take turns."""
    torch.set_num_threads(threads)
    layers = max(1, round(10 * STEP_S / trained([CofTimer()], 10)[0]))
    growths = []
    for turn in range(ROUNDS):
        order = [False, True] if turn % 2 else [True, False]
        runs = {has: trained([CofTimer(), *[CofStacks()] * has], layers) for has in order}
        assert torch.equal(runs[True][1], runs[False][1])
        growths.append(100 * (runs[True][0] / runs[False][0] - 1))
    return statistics.median(growths), 1.25 * statistics.stdev(growths) / ROUNDS**0.5


def stacks(verdict):
    for (process, kind), points in shares_off().items():
        verdict.check(f"stacks: the share of {kind} in the {process} process is off by, points", points, 5)
    if os.geteuid() == 0:
        points = max(shares_off("setpriv", "--bounding-set=-sys_nice").values())
        print(f"       stacks: at worst, without the right to a real-time priority: {points:.2g}")
    growth, error = cost(1)
    verdict.check(f"stacks: while sampling, a 20 ms step grows by, % (error {error:.2g})", growth, 1)
    growth, error = cost(len(os.sched_getaffinity(0)))
    print(f"       stacks: the same where the training keeps every CPU busy: {growth:.2g} (error {error:.2g})")
