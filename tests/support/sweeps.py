"""A program for sweeps that starts no trainer, and so takes no time."""

import csv
import json
from pathlib import Path

import psutil

from support.commands import ROOT, write_json

PROGRAM = """
import json, os, signal, subprocess, sys, time
from pathlib import Path

args = dict(argument[2:].split("=", 1) for argument in sys.argv[1:])
with open("calls.jsonl", "a") as calls:
    calls.write(json.dumps({"args": args, "env": dict(os.environ), "pid": os.getpid()}) + "\\n")
mode = args.get("mode", "")
if mode == "crash" and not Path("mended").exists():
    raise RuntimeError("the last words")
if mode == "oom":
    raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
if mode == "edit":
    Path(__file__).write_text(Path(__file__).read_text() + "# edited")
if mode in ("hang", "leave") and not Path("mended").exists():
    if os.fork() == 0:
        os.setsid()
        if os.fork() == 0:  # An orphan in a session of its own, which ignores SIGTERM.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            Path("pid").write_text(str(os.getpid()))
            os.rename("pid", "stubborn")
            time.sleep(200)
        os._exit(0)
    while not Path("stubborn").exists():
        time.sleep(0.01)
    time.sleep(200 if mode == "hang" else 0)
while mode == "wait" and not Path("mended").exists():
    time.sleep(0.05)
"""


def grid(parameters, **more):
    if not Path("job.py").exists():
        Path("job.py").write_text(PROGRAM)
    return write_json("grid.json", {"program": "job.py", "parameters": parameters, **more})


def recording(body, parameters, **more):
    """A grid whose program has `args`, and `train`, which writes a segment with known figures and imports no torch."""
    start = f"import functools\nsys.path.append({str(ROOT / 'tests')!r})\nfrom support.written import write_segment\n"
    train = "train = functools.partial(write_segment, os.environ['COF_RUN_DIR'])\n"
    Path("job.py").write_text(PROGRAM + start + train + body)
    return grid(parameters, **more)


def calls():
    """Without the last line, where that is still being written."""
    text = Path("calls.jsonl").read_text() if Path("calls.jsonl").exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def modes():
    return [call["args"]["mode"] for call in calls()]


def summary(folder="cof_sweeps/grid"):
    with Path(folder, "summary.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def statuses():
    return {row["mode"]: row["status"] for row in summary()}


def run_dir(mode):
    return Path("cof_sweeps/grid/runs", next(row["id"] for row in summary() if row["mode"] == mode) + "-1")


def is_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
