"""`cof runs`."""

import json
import subprocess
from pathlib import Path

import pytest
from support.commands import COF, COF_SWEEP, cof, refused, run, wait_until
from support.restarting import LOOP
from support.sweeps import grid
from support.written import START_S, change, failure, write_segment


def listed(*arguments):
    return {each["path"]: each for each in json.loads(cof("runs", *arguments, "--json").stdout)}


def write(record, at_s, command=("train.py",), **more):
    return write_segment(record, manifest={"start_s": START_S + at_s, "environment": {"command": command}}, **more)


def test_each_record_is_listed_once_and_a_damaged_one_costs_only_its_row():
    write("cof_runs/20231114-221320-1234567", 4, ["train.py", "--name", "[red]\x1b[2J" + "x" * 200])
    Path("cof_runs/latest").symlink_to("20231114-221320-1234567")
    Path("cof_runs/loop").symlink_to("..")
    write("lightning_logs/version_0/cof", 3, row=lambda step: {"data_s": 0.1})
    write("failed", 2, status="failed", failure=failure("KeyError: 1"))
    write("killed", 1, status="unfinished")
    change(write("newer", 0) / "manifest.json", format=99)
    for file in write("torn", 0).rglob("*.json"):
        file.write_text("{")
    found = listed()
    assert [(path, each["status"]) for path, each in found.items()] == [
        ("cof_runs/20231114-221320-1234567", "completed"),
        ("lightning_logs/version_0/cof", "completed"),
        ("failed", "failed"),
        ("killed", "dead"),
        ("newer", "damaged"),
        ("torn", "damaged"),
    ]
    slow = found["lightning_logs/version_0/cof"]
    assert (slow["finding"], slow["samples_per_s"], slow["command"]) == ("input", pytest.approx(20), "train.py")
    assert "Upgrade" in found["newer"]["error"]
    text = cof("runs", env={"COLUMNS": "80", "TZ": "UTC"}).stdout
    assert max(map(len, text.splitlines())) == 80 and "\x1b" not in text
    assert "version_0/cof 2023-11-14 22:13 completed 20 samples/s input train.py" in " ".join(text.split())


def test_a_folder_without_records_and_one_that_is_not_there():
    assert "no record" in cof("runs").stdout
    assert "does not exist" in refused(COF, "runs", "nowhere")


@pytest.mark.slow
def test_a_sweep_is_one_row_beside_a_run_that_is_going():
    grid({"mode": ["a", "b", "crash"]})
    run(COF_SWEEP, "grid.json", status=1)
    with subprocess.Popen([*LOOP, "--record=going", "--steps=100000"]) as training:
        try:
            wait_until(Path("going/segment-1/rank-0/steps.jsonl").exists)
            found = listed()
        finally:
            training.kill()
    assert [(path, each["status"]) for path, each in found.items()] == [
        ("going", "running"),
        ("cof_sweeps/grid", "failed"),
    ]
    assert found["cof_sweeps/grid"]["runs"] == {"completed": 2, "failed": 1}
