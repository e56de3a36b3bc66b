"""What each callback adds to a step, beside the peers. TraceML takes part where it is installed."""

import argparse
import ctypes
import importlib.util
import multiprocessing
import os
import random
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import numpy as np

from benchmarks.verdict import Verdict, hardware
from benchmarks.workloads import BARE, COMM, DDP, MONITORS, ON_GPU, OURS, TOOLS, TRACEML, WITH_ENERGY, timing


@contextmanager
def traceml_process():
    """A process for TraceML's trainings, with its aggregator on 127.0.0.1."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    with tempfile.TemporaryDirectory() as folder:
        serve = [sys.executable, "-c", "from traceml_ai.launcher.cli import main; main()", "serve", "--run-name=bench"]
        serve += ["--aggregator-bind-host=127.0.0.1", f"--aggregator-port={port}", f"--logs-dir={folder}"]
        env = {"TRACEML_AGGREGATOR_HOST": "127.0.0.1", "TRACEML_AGGREGATOR_PORT": port, "TRACEML_LOGS_DIR": folder}
        env |= {"TRACEML_SESSION_ID": "bench", "TRACEML_ON_MISSING_AGGREGATOR": "raise"}
        with subprocess.Popen(serve, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as aggregator:
            try:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _set_variables, (env,)) as process:
                    yield process
            finally:
                aggregator.send_signal(signal.SIGINT)
        (database,) = Path(folder).rglob("telemetry")
        with closing(sqlite3.connect(database)) as connection:
            (recorded,) = connection.execute("SELECT count(*) FROM step_time_samples").fetchone()
        assert recorded, "TraceML recorded no step, so its figure would mean nothing"


def _set_variables(env):
    os.environ.update(env)


def simulate_a_sensor(folder):
    """Without one, CofEnergy would switch itself off and cost nothing for the wrong reason."""
    library, source = Path(folder, "libnvidia-ml.so.1"), Path(__file__).parents[1] / "support/nvml_stand_in.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-soname,libnvidia-ml.so.1", "-o", library, source], check=True)
    ctypes.c_int.in_dll(ctypes.CDLL(str(library)), "gpus").value = 1


def interleaved(trials, rounds):
    """Each trial's timing in each round. The order is shuffled, so that drift favours none."""
    order, timings = random.Random(0), defaultdict(list)
    for number in range(1, rounds + 1):
        print(f"round {number} of {rounds}", file=sys.stderr)
        for name in order.sample(list(trials), len(trials)):
            timings[name].append(trials[name]())
    return timings


def wall_s(timings):
    """Each window's lower quartile over the rounds, since a busy neighbour only ever adds time. Then their mean."""
    return np.percentile([windows_s for windows_s, _ in timings], 25, axis=0).mean()


def with_threads_s(timings):
    """The quartile drops the windows that a background thread happened to hit, so its CPU time is added in full."""
    return wall_s(timings) + np.median([threads_s for _, threads_s in timings])


def added_s(timings, base, step_s=with_threads_s):
    """The difference, and its standard error by resampling."""
    draw = random.Random(0).choices
    resampled_s = [step_s(draw(timings, k=len(timings))) - step_s(draw(base, k=len(base))) for _ in range(200)]
    return step_s(timings) - step_s(base), np.std(resampled_s)


def near_empty_model(verdict, rounds, steps):
    has_traceml = importlib.util.find_spec("traceml_ai")
    with ExitStack() as stack:
        if not ON_GPU:
            simulate_a_sensor(stack.enter_context(tempfile.TemporaryDirectory()))
        trials = {}
        for framework, tools in TOOLS.items():
            for tool in tools.keys() - {TRACEML}:
                trials[framework, tool] = lambda job=(framework, tool, steps): timing(*job)
            if has_traceml and TRACEML in tools:
                process = stack.enter_context(traceml_process())
                job = (timing, framework, TRACEML, steps)
                trials[framework, TRACEML] = lambda process=process, job=job: process.submit(*job).result()
        timings = interleaved(dict(sorted(trials.items())), rounds)

    added = {key: added_s(timings[key], timings[key[0], DDP if key[1] == COMM else BARE]) for key in timings}
    monitors_s = added["lightning", MONITORS][0]
    for framework, tools in TOOLS.items():
        print(f"\n{framework}: a bare step takes {1e6 * wall_s(timings[framework, BARE]):.0f} µs")
        for tool in (tool for tool in tools if tool not in (BARE, DDP) and (framework, tool) in added):
            cost_s, error_s = added[framework, tool]
            print(
                f"  {tool:34}{1e6 * cost_s:+6.0f} ±{1e6 * error_s:3.0f} µs {cost_s / monitors_s:6.2f} of the monitors"
            )
        ours_s = added[framework, OURS][0]
        if (framework, TRACEML) in added:
            print(f"  ours over TraceML: {ours_s / added[framework, TRACEML][0]:.2f}")
        if framework != "torch":  # Those monitors are the yardstick for trainers.
            verdict.check(f"{framework}: ours over Lightning's three monitors", ours_s / monitors_s, 0.5)
        energy_s, error_s = added_s(timings[framework, WITH_ENERGY], timings[framework, OURS])
        verdict.check(f"{framework}: CofEnergy on top, µs", 1e6 * energy_s, max(5, 3e6 * error_s))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--steps", type=int, default=1000)
    args, verdict = parser.parse_args(), Verdict()
    print(hardware())
    near_empty_model(verdict, args.rounds, args.steps)
    verdict.exit()


if __name__ == "__main__":
    main()
