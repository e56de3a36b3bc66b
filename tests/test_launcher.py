"""What `cof run` measures and prints itself, where no rank does."""

import platform
import subprocess
import sys
import time
from pathlib import Path

import pytest
from pytest import approx
from support.commands import COF, cof, wait_until, write_json
from support.records import Loop
from support.sensors import Zone

from cofcallbacks import CofEnergy, load_run
from cofcallbacks.devices.base import Device
from cofcallbacks.devices.energy_history import READINGS_MOST, VARIABLE, History, history_file, packed
from cofcallbacks.devices.sensor import EnergyReading
from cofcallbacks.recording.job import Job
from cofcallbacks.recording.recording import Recording
from cofcallbacks.report.content import facts, no_step_notice
from cofcallbacks.schema import MIB

PYTHON = (sys.executable, "-c")
CPU = f"{platform.node()}:package-0"


@pytest.fixture
def two_gpus(nvml):
    return {"LD_LIBRARY_PATH": str(nvml.folder), "NVML_STAND_IN_gpus": "2"}


def test_a_command_that_trains_nothing_gets_its_peak_and_the_energy_of_what_it_used(two_gpus):
    worker = "import os, time; open('on-gpu-1', 'w').write(str(os.getpid())); held = b'x' * 2**28; time.sleep(1.5)"
    with Zone("intel-rapl:0", "package-0").drawing(50):
        done = cof("run", "-o", "out", "--", "sh", "-c", '"$@"; true', "sh", *PYTHON, worker, env=two_gpus)
    assert done.stderr == "cof: no training step was seen.\ncof: recorded. Open it with: cof read out\n"
    record = load_run("out")
    summary = record.summary
    assert 256 * MIB < summary["peak_memory_bytes"] < 280 * MIB
    assert {device["device"] for device in summary["energy_devices"]} == {CPU, "GPU-bbbb"}
    assert summary["power_w"] == approx(150, rel=0.1)
    assert summary["energy_j"] == approx(150 * summary["wall_s"], rel=0.15) == record.table("energy")["energy_j"].sum()
    assert (summary["j_per_sample"], summary["complete"]) == (None, True)
    assert no_step_notice(summary)[0] == "No training step was seen"
    assert dict(facts(summary))["memory"].startswith("peak resident 2")
    assert "No training step was seen" in cof("read", "out").stdout


def test_a_small_command_gets_neither_the_launchers_peak_nor_a_strangers_gpu(two_gpus):
    with Zone("intel-rapl:0", "package-0").drawing(50):
        done = cof("run", "-o", "out", "--", "sleep", "1.1", env=two_gpus)
    summary = load_run("out").summary
    assert (summary["peak_memory_bytes"], summary["power_w"]) == (None, approx(50, rel=0.1))
    assert "too small" in summary["unmeasured"]["peak_memory_bytes"]
    assert "no GPU is counted" in summary["unmeasured"]["energy.gpu"]
    assert "no GPU is counted" in done.stderr


@pytest.mark.parametrize(("providers", "reason"), [("time", "not among the providers"), ("energy", "no RAPL zone")])
def test_without_the_provider_or_a_sensor_there_is_a_reason(providers, reason):
    cof("run", "-p", providers, "-o", "out", "--", "true")
    unmeasured = load_run("out").summary["unmeasured"]
    assert (reason in unmeasured["energy_j"], unmeasured["peak_memory_bytes"]) == (
        True,
        "mem was not among the providers",
    )


def test_a_driver_that_hangs_holds_up_neither_the_start_nor_the_end(two_gpus):
    started_s = time.time()
    done = cof("run", "-o", "out", "--", "date", "+%s.%N", env=two_gpus | {"NVML_STAND_IN_delay_ms": "60000"})
    record = load_run("out")
    assert float(done.stdout) - record.rows.segment.start_s < 0.5
    assert (time.time() - started_s < 30, record.summary["status"]) == (True, "completed")
    assert "NVML did not answer" in record.summary["unmeasured"]["energy_j"]


REACHES_BACK = """
import time
started_s = time.perf_counter()

from cofcallbacks import CofEnergy
from cofcallbacks.devices.base import Device
from cofcallbacks.recording.job import Job
from cofcallbacks.recording.recording import Recording

for steps in (12, 0):
    probes = CofEnergy(gpu_indices=[1]).probes()
    recording = Recording(Job("torch", "fit", Device(), "unused"), probes, earlier_s=time.perf_counter() - started_s)
    for step in range(steps):
        recording.timeline.work("forward")
        time.sleep(0.1)
        recording.timeline.complete_step(step)
    time.sleep(0.3)
    recording.close()
"""


def test_a_ranks_energy_reaches_back_to_its_start_even_where_it_records_only_at_exit(two_gpus):
    # With a provider that hooks nothing, and a start well after the launcher's.
    command = ("sh", "-c", 'sleep 0.5; "$@"', "sh", *PYTHON, REACHES_BACK)
    with Zone("intel-rapl:0", "package-0").drawing(50):
        cof("run", "-p", "links", "-o", "out", "--", *command, env=two_gpus)
    for segment in (1, 2):
        record = load_run("out", segment)
        summary, windows = record.summary, record.table("energy")
        assert summary["energy_j"] == approx(150 * summary["wall_s"], rel=0.1) == windows["energy_j"].sum()
        assert summary["energy_j_estimate"]["startup"] == approx(150 * summary["time_s"]["startup"], rel=0.1)
        assert [device["covered_s"] for device in summary["energy_devices"]] == approx(
            [summary["wall_s"]] * 2, abs=0.25
        )
        assert set(windows["device"]) == {CPU, "GPU-bbbb"}
        for _, own in windows.groupby("device"):
            edges_s = [record.rows.segment.start_s, *(own["start_s"] + own["duration_s"])]
            assert own["start_s"].tolist() == approx(edges_s[:-1], abs=0.02, rel=0)


@pytest.mark.parametrize("host", [platform.node(), "elsewhere"])
def test_exactly_the_stretch_before_the_first_reading_is_filled_and_only_on_the_same_host(host, monkeypatch):
    Zone("intel-rapl:0", "package-0")
    monkeypatch.setenv(VARIABLE, ".")
    now_s = time.perf_counter()
    # 1,000 W until 40 s ago, then 10 W until 5 s ago, and then nothing.
    readings = [EnergyReading(now_s + at_s, j) for at_s, j in ((-60, 0), (-40, 20_000), (-5, 20_350), (60, 20_350))]
    with monkeypatch.context() as launcher:
        launcher.setattr(platform, "node", lambda: host)
        history_file(Path(), CPU).write_bytes(b"".join(map(packed, readings)) + b"torn")
    Recording(Job("torch", "fit", Device(), "out"), CofEnergy().probes(), earlier_s=30).close()
    summary = load_run("out").summary
    if host == "elsewhere":
        assert summary["energy_j"] is None
    else:
        assert summary["energy_j"] == approx(250, abs=5) == summary["energy_j_estimate"]["startup"]
    assert ("no reading of it, on this host" in summary["unmeasured"].get("energy_j", "")) == (host == "elsewhere")


def test_hours_of_readings_stay_few_and_keep_their_energy():
    history = History()
    for tick in range(108_001):  # Three hours: 100 W in the first, and 300 W after it.
        history.add(EnergyReading(tick / 10, 10.0 * tick + 20 * max(0, tick - 36_000)))
        assert len(history.readings) <= READINGS_MOST
    for start_s, energy_j in ((0, 2_520_000), (3600, 2_160_000), (10_790, 3000)):
        windows = history.windows(start_s, 10_800)
        assert sum(last.energy_j - first.energy_j for first, last in windows) == approx(energy_j, rel=0.01)


def test_only_cof_run_has_recordings_reach_back_and_it_leaves_no_readings_behind():
    show = f'echo "[$COF_FROM_START] [${VARIABLE}]"'
    write_json(
        "grid.json",
        {"command": [sys.executable, "-c", "import os; os.system('env')", "${args}"], "parameters": {"a": 1}},
    )
    Path("tmp").mkdir()
    command = ("sh", "-c", f'{show}; "$@"', "sh", COF, "sweep", "grid.json", "-o", "sweep")
    done = cof("run", "-o", "out", "--", *command, env={"TMPDIR": str(Path("tmp").absolute())})
    assert done.stdout.startswith(f"[1] [{Path('tmp').absolute()}/")
    (log,) = Path("sweep").rglob("log.txt")
    assert [name in log.read_text() for name in ("COF_RUN_DIR=", "COF_FROM_START=", f"{VARIABLE}=")] == [
        True,
        False,
        False,
    ]
    assert list(Path("tmp").iterdir()) == []


def recorded(automatic):
    """A command that leaves a rank's segment, as a script would."""
    Loop(record="made", framework="torch", settings={"automatic": automatic}).steps(20, forward=0.05).finish()
    return "cp -r made/segment-1 out/"


def test_the_launcher_prints_an_unedited_loops_table_with_its_own_verdict_and_on_one_node():
    waits = "touch started; while [ ! -e go ]; do sleep 0.02; done"
    with subprocess.Popen([COF, "run", "-o", "out", "--", "sh", "-c", waits], stderr=subprocess.PIPE) as other_node:
        try:
            wait_until(Path("started").exists)
            done = cof("run", "-o", "out", "--", "sh", "-c", f"{recorded(True)}; exit 3", status=3)
        finally:
            Path("go").touch()
        assert other_node.stderr.read() == b"cof: recorded. Open it with: cof read out\n"
    lines = done.stderr.strip().splitlines()
    assert lines[0] == "Failed: the command exited with status 3"
    assert "cofcallbacks: failed, 1.00 s, 20 steps, 1 rank" in lines
    assert (lines[-1], done.stdout) == ("cof: recorded. Open it with: cof read out", "")
    assert "No findings" not in done.stderr


def test_a_table_that_the_script_has_printed_is_not_repeated():
    done = cof("run", "-o", "out", "--", "sh", "-c", recorded(False))
    assert done.stderr == "cof: recorded. Open it with: cof read out\n"


def test_latest_is_the_newest_run_in_the_default_folder():
    cof("run", "--", "true")
    assert load_run("cof_runs").summary["status"] == "completed"
    cof("run", "--", "false", status=1)
    cof("run", "-o", "cof_runs/mine", "--", "true")
    Path("cof_runs").rename("moved")
    assert (load_run("moved/latest").summary["status"], len(list(Path("moved").iterdir()))) == ("failed", 4)


def test_a_real_folder_named_latest_stays():
    Path("cof_runs/latest").mkdir(parents=True)
    cof("run", "--", "true")
    assert (Path("cof_runs/latest").is_symlink(), len(list(Path("cof_runs").iterdir()))) == (False, 2)
