"""Reads a record of a million step rows over 64 ranks."""

import os
import random
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from support.commands import COF
from support.records import Loop
from support.simulated import Gpu

from benchmarks.verdict import Verdict, hardware
from cofcallbacks import CofMem, CofTimer
from cofcallbacks.schema import GIB, KIB
from cofcallbacks.store import paths

RANKS = 64


def write_record(record):
    """One rank is recorded on the simulated GPU, whose rows have both clocks. The others are its copies."""
    gpu, noise = Gpu(queue_size=64), random.Random(0)
    loop = Loop(CofTimer(), CofMem(), device=gpu.device(), record=record)
    work = {phase: lambda: gpu.launch(noise.uniform(0.02, 0.03), 0.002) for phase in ("forward", "backward")}
    loop.steps(1_000_000 // RANKS, counts=(8, 4000, 4096), data=0.001, **work).recording.close()
    segment = paths.segment_dir(record, 1)
    for rank in range(1, RANKS):
        shutil.copytree(paths.rank_dir(segment, 0), paths.rank_dir(segment, rank))
    manifest = paths.read_json(segment / paths.MANIFEST)
    paths.write_json(segment / paths.MANIFEST, manifest | {"ranks": RANKS, "data_ranks": RANKS})


def cost(*arguments):
    """Seconds and peak resident bytes of a command, its start-up included."""
    start_s = time.perf_counter()
    with subprocess.Popen([COF, *arguments], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - start_s, usage.ru_maxrss * KIB


def main():
    verdict = Verdict()
    print(hardware())
    with tempfile.TemporaryDirectory() as folder:
        record, report = Path(folder, "record"), Path(folder, "report.html")
        write_record(record)
        print(f"record: {sum(file.stat().st_size for file in record.rglob('*.jsonl')) / 1e6:.0f} bytes a step row")
        duration_s, peak_bytes = min(cost("read", record, "--json") for _ in range(3))
        verdict.check("cof read, s", duration_s, 3)
        verdict.check("cof read, GiB", peak_bytes / GIB, 1)
        print(f"cof report takes {cost('report', record, '-o', report)[0]:.1f} s")
        verdict.check("its file, MB", report.stat().st_size / 1e6, 10)
    verdict.exit()


if __name__ == "__main__":
    main()
