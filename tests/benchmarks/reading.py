"""Reads records of a million and of ten million step rows. The temporary folder needs 5 GB."""

import json
import os
import random
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from urllib.request import urlopen

import duckdb
from support.commands import COF
from support.records import Loop
from support.simulated import Gpu
from support.written import START_S, change, write_segment

from benchmarks.verdict import Verdict, hardware
from cofcallbacks import CofMem, CofTimer
from cofcallbacks.schema import GIB, KIB
from cofcallbacks.store import paths

RANKS = 64
LONG_ROWS = 10_000_000


def write_record(record, rows):
    """One rank is recorded on the simulated GPU, whose rows have both clocks. The others are links to its files."""
    gpu, noise = Gpu(queue_size=64), random.Random(0)
    loop = Loop(CofTimer(), CofMem(), device=gpu.device(), record=record)
    work = {phase: lambda: gpu.launch(noise.uniform(0.02, 0.03), 0.002) for phase in ("forward", "backward")}
    loop.steps(rows // RANKS, counts=(8, 4000, 4096), data=0.001, **work).recording.close()
    segment = paths.segment_dir(record, 1)
    for rank in range(1, RANKS):
        shutil.copytree(paths.rank_dir(segment, 0), paths.rank_dir(segment, rank), copy_function=os.link)
    manifest = paths.read_json(segment / paths.MANIFEST)
    paths.write_json(segment / paths.MANIFEST, manifest | {"ranks": RANKS, "data_ranks": RANKS})


def write_one_ranks_record(record, steps):
    """Six days of steps with a stall in every thousand, and every other table that grows with a run."""
    step_s = 0.05
    noise, start = "(hash(n) % 1000) / 1e6", f"{START_S}::DOUBLE"
    stall = "(n % 1000 = 0)::INT * 0.5"
    tables = {
        "steps": (
            steps,
            f"""n AS step, {start} + n * {step_s} AS start_s, 8 AS samples, 0.02 + {noise} AS forward_s,
            0.03 - {noise} AS backward_s, {stall} AS other_s, {step_s} + {stall} AS step_s,
            n % 100 = 1 AS epoch_start""",
        ),
        "spans": (
            steps // 50,
            f"""n // 2 * 100 AS step, 'phase' AS kind, ['validation', 'other'][n % 2 + 1] AS name,
            {start} + n * 50 * {step_s} AS start_s, 0.01 AS duration_s""",
        ),
        "memory": (
            steps // 7,
            f"""n * 7 AS step, {start} + n AS start_s, 'other' AS phase, 'cuda' AS source,
            1000000 + n * 100 AS ma_bytes, 2000000000 AS mm_bytes, 2000000000 AS mr_bytes,
            300000000 AS rss_bytes, true AS resting""",
        ),
        "energy": (
            steps * 3 // 20,
            f"""n AS step, 'GPU-' || n % 3 AS device, 'gpu' AS kind, 'counter' AS method, false AS shared,
            {start} + n // 3 AS start_s, 1.0 AS duration_s, 300.0 AS energy_j""",
        ),
        "host": (steps // 100, f"n * 100 AS step, {start} + 5 * n AS start_s, 5.0 AS duration_s, 0 AS workers"),
        "collectives": (
            steps,
            f"n AS step, {start} + n * {step_s} AS start_s, 'backward' AS phase, 'all_reduce' AS op, 4096 AS bytes",
        ),
    }
    facts = {"memory": {"source": "cuda", "limit_bytes": 8 * GIB, "host_limit_bytes": 8 * GIB, "peak_bytes": 2 * GIB}}
    facts |= {"energy": {"devices": ["GPU-0", "GPU-1", "GPU-2"]}, "host": {"cpus": [0, 1]}}
    part = write_segment(record, facts=facts) / "rank-0"
    duckdb.sql("SET enable_progress_bar = false")
    for table, (count, columns) in tables.items():
        duckdb.sql(
            f"COPY (SELECT {columns} FROM range(1, {count + 1}) AS rows(n)) TO '{part / table}.jsonl' (FORMAT json)"
        )
    rows = {table: count for table, (count, _) in tables.items()}
    change(part / paths.STATUS, step=steps, elapsed_s=steps * step_s, rows=rows)


def cost(*arguments):
    """Seconds and peak resident bytes of a command, its start-up included."""
    start_s = time.perf_counter()
    with subprocess.Popen([COF, *arguments], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - start_s, usage.ru_maxrss * KIB


def refreshes(record):
    """While rows are added: the slowest answer of `cof ui`, how long new rows take to show, and its peak bytes."""
    file = paths.table_file(paths.rank_dir(paths.segment_dir(record, 1), 0), "steps")
    with file.open("rb") as steps:
        steps.seek(-4 * KIB, os.SEEK_END)
        row = json.loads(steps.readlines()[-1])
    answers_s, delays_s = [], []
    with subprocess.Popen([COF, "ui", record, "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().strip().replace("/?", "/panels?")
            for _ in range(5):
                row["step"] += 1
                with file.open("a") as steps:
                    print(json.dumps(row), file=steps)
                added_s, page = time.perf_counter(), ""
                while f"{row['step']:,} steps" not in page:
                    time.sleep(0.1)
                    asked_s = time.perf_counter()
                    assert asked_s - added_s < 60
                    with urlopen(address) as answer:
                        page = answer.read().decode()
                    answers_s.append(time.perf_counter() - asked_s)
                delays_s.append(time.perf_counter() - added_s)
        finally:
            server.terminate()
            usage = os.wait4(server.pid, 0)[2]
    return max(answers_s), max(delays_s), usage.ru_maxrss * KIB


def check_a_long_record(verdict, record, read_most_s):
    commands = {
        "read": (["read", record, "--json"], read_most_s),
        "report": (["report", record, "-o", record / "report.html"], read_most_s + 3),
        "compare": (["compare", record, record], 2 * read_most_s),
        "sql, a mean": (["sql", record, "select avg(step_s) from steps"], 10),
        "sql, every row": (["sql", record, "select * from steps"], 20),
        "export": (["export", record, "--parquet", record / "exported"], 90),
    }
    for name, (arguments, most_s) in commands.items():
        duration_s, peak_bytes = cost(*arguments)
        verdict.check(f"cof {name}, s", duration_s, most_s)
        verdict.check(f"cof {name}, GiB", peak_bytes / GIB, 1)
    answer_s, delay_s, peak_bytes = refreshes(record)
    verdict.check("cof ui, slowest refresh, s", answer_s, 0.3)
    verdict.check("cof ui, GiB", peak_bytes / GIB, 1)
    print(f"new rows are on the page after {delay_s:.1f} s")


def main():
    verdict = Verdict()
    print(hardware())
    with tempfile.TemporaryDirectory() as folder:
        record, report = Path(folder, "record"), Path(folder, "report.html")
        write_record(record, 1_000_000)
        print(f"record: {sum(file.stat().st_size for file in record.rglob('*.jsonl')) / 1e6:.0f} bytes a step row")
        duration_s, peak_bytes = min(cost("read", record, "--json") for _ in range(3))
        verdict.check("cof read, s", duration_s, 3)
        verdict.check("cof read, GiB", peak_bytes / GIB, 1)
        print(f"cof report takes {cost('report', record, '-o', report)[0]:.1f} s")
        verdict.check("its file, MB", report.stat().st_size / 1e6, 10)
    # The limits are what it takes to read the same rows with all of them in memory.
    for name, write, read_most_s in ((f"{RANKS} ranks", write_record, 21), ("one rank", write_one_ranks_record, 50)):
        with tempfile.TemporaryDirectory() as folder:
            print(f"{LONG_ROWS:,} rows of {name}")
            write(Path(folder, "record"), LONG_ROWS)
            check_a_long_record(verdict, Path(folder, "record"), read_most_s)
    verdict.exit()


if __name__ == "__main__":
    main()
