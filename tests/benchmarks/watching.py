"""Refreshes `cof watch` on a running job of 10 million step rows over 64 ranks, on 512 ranks, and on 2,000 runs."""

import io
import os
import shutil
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median

from rich.console import Console, Group
from support.beating import beat
from support.records import Loop
from support.simulated import Gpu
from support.written import energy, write_rows

from benchmarks.reading import cost
from benchmarks.verdict import Verdict, hardware
from cofcallbacks import CofMem, CofTimer
from cofcallbacks.store import paths
from cofcallbacks.sweep import folder as sweep_folder
from cofcallbacks.watch.pen import Pen
from cofcallbacks.watch.run_view import WatchedRun
from cofcallbacks.watch.sweep_view import WatchedSweep

ROWS, RUNS = 10_000_000, 2000


def write_running_record(record, ranks):
    """One rank is recorded on the simulated GPU. The others' tables are links to its files, which saves 4 GB."""
    gpu = Gpu(queue_size=64)
    loop = Loop(CofTimer(), CofMem(), device=gpu.device(), record=record)
    work = {phase: lambda: gpu.launch(0.025, 0.002) for phase in ("forward", "backward")}
    loop.steps(ROWS // ranks, counts=(8, 4000, 4096), data=0.001, **work).recording.close()
    segment = paths.segment_dir(record, 1)
    first = paths.rank_dir(segment, 0)
    facts = paths.read_json(first / paths.STATUS)["facts"]
    for rank in range(ranks):
        part, device = paths.rank_dir(segment, rank), f"GPU-{rank}"
        if rank:
            shutil.copytree(first, part, copy_function=os.link, ignore=shutil.ignore_patterns("energy.jsonl"))
        write_rows(part / "energy.jsonl", energy(100, device=device, start_s=time.time() + 3600)["energy"])
        beat(segment, [rank], facts=facts | {"energy": {"devices": [device]}})
    manifest = paths.read_json(segment / paths.MANIFEST)
    paths.write_json(segment / paths.MANIFEST, manifest | {"ranks": ranks, "data_ranks": ranks})
    return segment


def write_sweep(output):
    configurations = {str(at): {"parameters": {"width": at}, "runs": [str(at)]} for at in range(RUNS)}
    for name in configurations:
        sweep_folder.run_dir(output, name).mkdir(parents=True)
        sweep_folder.write_result(sweep_folder.run_dir(output, name), {"status": "failed", "duration_s": 1.0})
    manifest = {"metric": {"name": "step_s", "goal": None}, "configurations": configurations}
    paths.write_json(output / paths.SWEEP_MANIFEST, manifest)


def refresh_s(watched, live):
    """From the files to the terminal's bytes, while the background reads the whole record."""
    out, times_s = Console(file=io.StringIO(), force_terminal=True, width=80), []
    with closing(watched):
        for _ in range(11):
            start_s = time.perf_counter()
            view = watched.look(is_last=False)
            out.print(Group(*view.draw(Pen(80, 23, False))))
            times_s.append(time.perf_counter() - start_s)
    assert view.facts["live"] == live
    return median(times_s)


def main():
    verdict = Verdict()
    print(hardware())
    with tempfile.TemporaryDirectory() as folder:
        record, wide, sweep = (Path(folder, name) for name in ("record", "wide", "sweep"))
        segment = write_running_record(record, 64)
        verdict.check("a refresh at 64 ranks, s", refresh_s(WatchedRun(record, None), "running"), 0.3)
        print(f"--once takes {cost('watch', record, '--once')[0]:.1f} s, its start-up included")
        beat(segment, idle_s=100.0)
        verdict.check("the same when stuck, s", refresh_s(WatchedRun(record, None), "stuck"), 0.3)
        write_running_record(wide, 512)
        print(f"a refresh at 512 ranks takes {refresh_s(WatchedRun(wide, None), 'running'):.2f} s")
        write_sweep(sweep)
        verdict.check(f"a refresh of {RUNS:,} runs, s", refresh_s(WatchedSweep(sweep), None), 0.3)
    verdict.exit()


if __name__ == "__main__":
    main()
