"""Records written by hand, with round numbers, so that a test can say exactly what each rank left behind."""

import json
import shutil
import tempfile
from pathlib import Path

START_S = 1_700_000_000.0


def write_rows(file, rows):
    Path(file).write_text("".join(json.dumps(row) + "\n" for row in rows))


def change(file, **facts):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | facts))


def failure(error, step=1, phase="forward", time_s=START_S):
    return {"step": step, "phase": phase, "time_s": time_s, "error": error, "traceback": f"Traceback\n{error}"}


def beat(**more):
    """From a machine whose processes cannot be seen."""
    process = {"host": "node7", "pid": 4242, "machine": "far"}
    return {"process": process, "since_s": 1.0, "idle_s": 1.0, "limit_s": 30.0} | more


def write_segment(
    record="cof", steps=20, ranks=1, spans=(), format=2, row=None, manifest=None, tables=None, declared=None, **status
):
    """A step has 4 samples and takes 0.1 s. `row(step)` changes its columns; `spans` are columns of spans.

    `tables` has the rows of further tables, and `declared` the columns of those that no reader knows.
    """
    number = len(list(Path(record).glob("segment-*"))) + 1
    folder = Path(record, f"segment-{number}")
    folder.mkdir(parents=True)
    job = {"format": format, "start_s": START_S, "framework": "lightning", "stage": "fit", "clock": "host"}
    job |= {"ranks": ranks, "data_ranks": ranks, "environment": {}}
    (folder / "manifest.json").write_text(json.dumps(job | (manifest or {})))
    now_s, rows = START_S, {"steps": [], "spans": []} | (tables or {})
    for step in range(1, steps + 1):
        columns = {"samples": 4, "forward_s": 0.04, "backward_s": 0.06} | (row(step) if row else {})
        phases = ("data", "forward", "backward", "optimizer", "other", *status.get("phases", ()))
        step_s = sum(columns.get(f"{phase}_s", 0.0) for phase in phases)
        rows["steps"].append({"step": step, "start_s": now_s, "micro_batches": 1, "step_s": step_s} | columns)
        now_s += step_s
    for span in spans:
        rows["spans"].append({"step": steps, "kind": "phase", "start_s": now_s} | span)
        now_s += span["duration_s"]
    rows = {table: each for table, each in rows.items() if each}
    facts = {"status": "completed", "step": steps, "phase": "other", "elapsed_s": now_s - START_S, "unmeasured": {}}
    if format == 2:
        facts |= {"rows": {table: len(each) for table, each in rows.items()}, "ranks": ranks, "time_s": now_s}
        facts |= {"flush_interval_s": 0.5, "own_cost_s": 0.0, "tables": declared or {}}
    for rank in range(ranks):
        part = folder / f"rank-{rank}"
        part.mkdir()
        (part / "status.json").write_text(json.dumps(facts | {"record_failure": None} | status))
        for table, each in rows.items():
            write_rows(part / f"{table}.jsonl", each)
    return folder


def as_rank(folder, rank, **segment):
    """Gives one rank of a segment other rows, and the status that goes with them."""
    with tempfile.TemporaryDirectory() as other:
        ranks = len(list(folder.glob("rank-*")))
        shutil.rmtree(folder / f"rank-{rank}")
        shutil.copytree(write_segment(other, ranks=ranks, **segment) / "rank-0", folder / f"rank-{rank}")


def energy(seconds, **columns):
    """300 W, as `tables`."""
    window = {"step": 1, "device": "GPU-a", "kind": "gpu", "method": "counter", "shared": False, "energy_j": 300.0}
    return {"energy": [window | {"start_s": START_S + at, "duration_s": 1.0} | columns for at in range(seconds)]}
