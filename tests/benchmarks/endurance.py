"""The long trials: a million steps through a recording, and kill -9 at 100 random moments."""

import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from cofcallbacks import CofMem, CofTimer, load_run
from cofcallbacks.devices.base import Device
from cofcallbacks.schema import MIB

# Says on stdout when it has begun, so that the moment of the kill is a moment of recording.
_VICTIM = """
import sys, time
from cofcallbacks import CofMem, CofTimer
from cofcallbacks.devices.base import Device
from support.records import PHASES, Loop
work = dict.fromkeys(PHASES, lambda: time.sleep(0.0002))
loop = Loop(CofTimer(), CofMem(), device=Device(), record=sys.argv[1], sinks=[])
print(time.time(), flush=True)
while True:
    loop.step(**work)
"""


def kill_trial(record, after_s):
    """Kills a recording process, opens its record, and returns the seconds that are lost."""
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    with subprocess.Popen([sys.executable, "-c", _VICTIM, record], stdout=subprocess.PIPE, env=env) as victim:
        began_s = float(victim.stdout.readline())
        time.sleep(after_s)
        killed_s = time.time()
        victim.kill()
    run = load_run(record)
    steps = run.table("steps")
    assert run.summary["status"] == "unfinished"
    assert steps["step"].tolist() == list(range(1, len(steps) + 1))
    return killed_s - ((steps["start_s"] + steps["step_s"]).max() if len(steps) else began_s)


def long_recording(record, steps):
    """After each tenth of the run: resident bytes, open files, and CPU seconds a step."""
    from support.records import PHASES, Loop

    loop, process = Loop(CofTimer(), CofMem(), device=Device(), record=record, sinks=[]), psutil.Process()
    work, levels = dict.fromkeys(PHASES, int), []
    for _ in range(10):
        before_s = time.process_time()
        loop.steps(steps // 10, **work)
        cost_s = (time.process_time() - before_s) / (steps // 10)
        while loop.recording.record.writer._rows:  # Levels are taken at the same point of the writer's cycle.
            time.sleep(0.05)
        time.sleep(0.1)
        levels.append((process.memory_info().rss, process.num_fds(), cost_s))
    loop.recording.close()
    return levels


def main():
    with tempfile.TemporaryDirectory() as folder:
        record, steps = Path(folder, "long"), 1_000_000
        print("steps      resident  open files  CPU a step")
        for part, (rss_bytes, files, cost_s) in enumerate(long_recording(record, steps), 1):
            print(f"{part * steps // 10:>9,} {rss_bytes / MIB:6.0f} MiB {files:10} {cost_s * 1e6:8.1f} µs")
        size_bytes = sum(file.stat().st_size for file in record.rglob("*") if file.is_file())
        print(f"record: {size_bytes / steps:.0f} bytes a step, {load_run(record).summary['steps']:,} steps read back")

        moments = random.Random(0)
        lost_s = [kill_trial(Path(folder, f"killed-{trial}"), moments.uniform(0, 2)) for trial in range(100)]
        print(f"kill -9: all {len(lost_s)} records open; at most {max(lost_s):.2f} s lost")
        sys.exit(bool(max(lost_s) > 1))


if __name__ == "__main__":
    main()
