"""EnergyMonitor, its log, and replay."""

import csv
import sys
import time
from pathlib import Path

import pytest
from pytest import approx
from support.commands import ROOT, run
from support.sensors import Zone

from cofcallbacks import EnergyMonitor, Measurement, ReplayEnergyMonitor
from cofcallbacks.errors import InputError

LOG = (
    "start_time,window_name,elapsed_time,gpu0_energy,gpu2_energy\n1.5,one,2.25,1067.5125,20.5\n4.5,two,1.5,300,30.25\n"
)


def window(monitor, key, seconds=0.0, **options):
    monitor.begin_window(key)
    time.sleep(seconds)
    return monitor.end_window(key, **options)


def replay(data, **options):
    Path("log.csv").write_bytes(data if isinstance(data, bytes) else data.encode())
    return ReplayEnergyMonitor(log_file="log.csv", **options)


def test_windows_overlap_and_their_log_replays(nvml):
    zone = Zone("intel-rapl:0", "package-0")
    monitor = EnergyMonitor(log_file="logs/energy.csv")
    monitor.begin_window("=outer")
    short = window(monitor, "short", 0.007)
    window(monitor, "dropped", cancel=True)
    zone.set(5_000_000)
    time.sleep(1.5)
    outer = monitor.end_window("=outer")
    monitor.close()

    assert outer.gpu_energy == approx({0: 300 * outer.time, 1: 100 * outer.time}, rel=0.1)
    assert (outer.total_energy, outer.cpu_energy, outer.estimated) == (sum(outer.gpu_energy.values()), {0: 5}, False)
    assert (short.total_energy, short.estimated) == (approx(400 * short.time), True)
    lines = Path("logs/energy.csv").read_text().splitlines()
    assert lines[0] == "start_time,window_name,elapsed_time,gpu0_energy,gpu1_energy"
    assert [line.split(",")[1] for line in lines[1:]] == ["short", "'=outer"]
    again = ReplayEnergyMonitor(log_file="logs/energy.csv")
    assert [window(again, key).gpu_energy for key in ("short", "=outer")] == [short.gpu_energy, outer.gpu_energy]

    EnergyMonitor([1], log_file="logs/energy.csv").close()
    assert Path("logs/energy.1.csv").read_text().splitlines() == lines
    with pytest.raises(InputError, match=r"has the GPUs \[0, 1\]"):
        EnergyMonitor([2])


@pytest.mark.parametrize(
    ("card", "watts"),
    [
        ({"mean_percent": 23}, 300),
        ({"mean_percent": 23, "has_instant_power": 0}, None),
        ({"has_instant_power": 0, "architecture": 5}, 300),
    ],
    ids=["the mean lags", "an old driver has only the mean", "Volta's plain power is instant"],
)
def test_a_short_window_takes_the_instant_power_or_none(nvml, card, watts):
    nvml.set(**card)
    monitor = EnergyMonitor([0])
    short = window(monitor, "burst", 0.05)
    monitor.close()
    assert short.total_energy == (watts and approx(watts * short.time))


def test_zeus_replays_our_log(nvml):
    from zeus.utils import testing as zeus

    monitor = EnergyMonitor([1], log_file="log.csv")
    ours = window(monitor, "step", 0.01)
    monitor.close()
    theirs = window(zeus.ReplayZeusMonitor(log_file="log.csv", ignore_sync_execution=True), "step")
    assert (theirs.time, theirs.gpu_energy) == (ours.time, ours.gpu_energy)


def test_without_a_sensor_a_window_has_its_time_and_no_energy(nvml, caplog):
    nvml.set(gpus=0)
    measured = window(EnergyMonitor([0], log_file="log.csv"), "step", 0.01)
    assert (measured.gpu_energy, measured.total_energy, measured.cpu_energy) == ({0: None}, None, None)
    assert measured.time >= 0.01
    assert len(caplog.messages) == 1
    assert window(ReplayEnergyMonitor(log_file="log.csv"), "step").total_energy is None


def test_real_logs_replay_exactly(shared_data):
    logs = sorted((shared_data / "zeus").glob("*.csv"))
    assert len(logs) == 3
    for log in logs:
        monitor = ReplayEnergyMonitor(log_file=log)
        for _, name, time_s, *energies_j in list(csv.reader(log.read_text().splitlines()))[1:]:
            assert window(monitor, name) == Measurement(float(time_s), dict(enumerate(map(float, energies_j))))
        with pytest.raises(RuntimeError, match="no row left"):
            window(monitor, "more")


def test_the_rules_of_replay():
    monitor = replay(LOG + "9,three,1\n", gpu_indices=[2])
    assert window(monitor, "any", cancel=True) == Measurement(0, {2: 0})
    monitor.begin_window("one")
    with pytest.raises(ValueError, match="already open"):
        monitor.begin_window("one")
    with pytest.raises(ValueError, match="not open"):
        monitor.end_window("two")
    assert monitor.end_window("one") == Measurement(2.25, {2: 20.5})
    with pytest.raises(RuntimeError, match="line 3 is the window 'two', not 'wrong'"):
        window(monitor, "wrong")
    with pytest.raises(RuntimeError, match="line 4 has 3 cells"):
        window(monitor, "three")
    assert window(replay(LOG, match_window_name=False), "wrong").total_energy == 1088.0125


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + LOG.replace("\n", "\r\n"),
        LOG.replace(",", ";").replace(".", ","),
        "sep=;\n" + LOG.replace(",", ";"),
        LOG.replace(",", "\t"),
        LOG.replace("\n", ",,\n,,,,,,\n\n"),
        LOG.replace("gpu0_energy", " GPU0_Energy").replace("one", '"one"').replace("300", "3.00E+02"),
    ],
)
def test_a_log_saved_by_a_spreadsheet_replays_the_same(saved):
    monitor = replay(saved)
    assert [window(monitor, key) for key in ("one", "two")] == [
        Measurement(2.25, {0: 1067.5125, 2: 20.5}),
        Measurement(1.5, {0: 300, 2: 30.25}),
    ]


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (LOG.encode("utf-16"), "not UTF-8"),
        (LOG.replace("1067.5125", '"1,067.51"'), "line 2: gpu0_energy is '1,067.51'"),
        (LOG.replace("1067.5125", '"1,067"'), "line 2: gpu0_energy is '1,067'"),
        (LOG.replace(",", ";").replace(".", ",").replace("1067,5125", "1.067"), "gpu0_energy is '1.067'"),
        ("Energy of run 4\n" + LOG, "line 1: the header is"),
        ("", "the header is ''"),
    ],
)
def test_an_ambiguous_log_gets_a_message_with_the_cause(saved, cause):
    with pytest.raises(InputError, match=cause):
        window(replay(saved), "one")


def test_the_example():
    assert run(sys.executable, ROOT / "examples/replay_energy.py").stdout.endswith("thriftiest: 64\n")
