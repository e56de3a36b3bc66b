"""CofEnergy through the real NVML binding, over a stand-in library, and RAPL over a temporary sysfs."""

import json
import os
import time
from pathlib import Path

import pytest
from pytest import approx
from support.commands import SCRIPT, run, scalars, torchrun
from support.planted import BATCH, REAL_TOKENS, Plant, train
from support.records import PHASES, Loop
from support.sensors import Zone
from support.simulated import Clock, Gpu

from cofcallbacks import CofEnergy, CofTimer, load_run
from cofcallbacks.devices import rapl
from cofcallbacks.devices.base import Device
from cofcallbacks.devices.cuda import CudaDevice
from cofcallbacks.devices.peaks import PEAKS, peak_of
from cofcallbacks.errors import Unavailable

NOT_SUPPORTED, NOT_READY, LOST, UNKNOWN = 3, 27, 15, 999


class RealTimeGpu(CudaDevice):
    """A GPU's identity on the host's real clock."""

    clock = "host"

    def __init__(self, uuid):
        super().__init__(0, Gpu(uuid=uuid))

    def events(self):
        return None


def record_for(seconds, callback, device=None, midway=lambda: None):
    loop = Loop(callback, device=device or Device())
    work = dict.fromkeys(PHASES, int) | {"forward": lambda: time.sleep(0.007)}
    for half in (midway, int):
        until_s = time.monotonic() + seconds / 2
        while time.monotonic() < until_s:
            loop.step(**work)
        half()
    return loop.finish()


@pytest.mark.parametrize(("framework", "counter_error"), [("lightning", 0), ("transformers", NOT_SUPPORTED)])
def test_five_seconds_at_300_watts(framework, nvml, counter_error):
    nvml.set(counter_error=counter_error)
    callbacks = [CofTimer(), CofEnergy(gpu_indices=[0], carbon_g_per_kwh=360)]
    train(framework, callbacks, Plant(forward=0.007), steps=550)
    record = load_run(".")
    summary, windows = record.summary, record.table("energy")
    assert summary["energy_j"] == approx(300 * summary["wall_s"], rel=0.04)
    assert (
        summary["energy_j"] == approx(windows["energy_j"].sum()) == approx(sum(summary["energy_j_estimate"].values()))
    )
    assert summary["j_per_sample"] == approx(300 / summary["samples_per_s"], rel=0.04)
    assert summary["j_per_token"] == approx(summary["j_per_sample"] / REAL_TOKENS)
    assert summary["j_per_step_estimate"] == approx(summary["j_per_sample"] * BATCH)
    assert summary["co2_g"] == approx(summary["energy_j"] / 10_000)
    assert set(windows["method"]) == {"power" if counter_error else "counter"}
    assert windows["duration_s"].min() >= 0.5
    assert windows.iloc[0][["utilization", "temperature_c", "sm_clock_mhz", "throttle"]].tolist() == [
        0.87,
        64,
        1980,
        "",
    ]
    logged = scalars(record.path)
    assert list(logged["cof_energy/power_w"].values())[-1] == approx(300, rel=0.15)
    assert list(logged["cof_energy/total_j"].values())[-1] == approx(summary["energy_j"])
    assert nvml.get("calls_on_main_thread") == 0


@pytest.mark.slow
def test_two_ranks_count_a_shared_card_and_their_cpu_once(nvml):
    zone = Zone("intel-rapl:0", "package-0")
    env = {"LD_LIBRARY_PATH": str(nvml.folder), "NVML_STAND_IN_gpus": "1"}
    job = ("--callbacks", 'CofEnergy:{"gpu_indices":[0]}', "--forward_s", 0.007, "--steps", 350)
    with zone.drawing(50):
        run(*torchrun(2), SCRIPT[1], "transformers", *job, "--options", json.dumps({"batches": 700}), env=env)
    record = load_run(".")
    summary = record.summary
    assert sorted(device["kind"] for device in summary["energy_devices"]) == ["cpu", "gpu"]
    assert summary["energy_j"] == approx(350 * summary["wall_s"], rel=0.04)
    assert summary["j_per_sample"] == approx(350 / summary["samples_per_s"], rel=0.04)
    assert record.table("energy")["energy_j"].sum() == approx(summary["energy_j"])


@pytest.mark.parametrize(
    ("uuid", "device", "watts", "shared"),
    [("bbbb", "GPU-bbbb", 100, False), ("cccc", "GPU-aaaa", 300, True)],
    ids=["cuda 0 is nvml 1", "a MIG slice"],
)
def test_the_training_gpu_is_found_by_uuid(nvml, monkeypatch, uuid, device, watts, shared):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-GPU-aaaa/1/0")
    summary = record_for(1.5, CofEnergy(), RealTimeGpu(uuid)).summary
    (found,) = summary["energy_devices"]
    assert (found["device"], found["shared"], summary["power_w"]) == (device, shared, approx(watts, rel=0.1))


def test_a_slow_sensor_is_never_waited_for_in_a_step_and_a_lacking_call_costs_one_figure(nvml):
    nvml.set(delay_ms=50, temperature_error=NOT_SUPPORTED, counter_percent=57)
    record = record_for(2, CofEnergy(gpu_indices=[0]))
    window = record.table("energy").iloc[0]
    assert nvml.get("calls_on_main_thread") == 0
    assert (window["utilization"], record.table("energy")["temperature_c"].isna().all()) == (0.87, True)
    assert record.summary["energy_devices"][0]["sensors_disagree"]


@pytest.mark.parametrize("code", [NOT_READY, UNKNOWN])
def test_a_counter_that_never_answers_gives_way_to_power(nvml, code):
    nvml.set(counter_error=code)
    summary = record_for(1.1, CofEnergy(gpu_indices=[1])).summary
    assert (summary["energy_devices"][0]["method"], summary["power_w"]) == ("power", approx(100, rel=0.02))


@pytest.mark.parametrize("code", [NOT_READY, UNKNOWN])
def test_a_passing_error_loses_no_energy(nvml, code):
    def stumble():
        nvml.set(counter_error=code)
        time.sleep(0.3)
        nvml.set(counter_error=0)

    assert record_for(1.4, CofEnergy(gpu_indices=[0]), midway=stumble).summary["power_w"] == approx(300, rel=0.1)


@pytest.mark.parametrize("code", [LOST, NOT_SUPPORTED, UNKNOWN])
def test_a_gpu_lost_in_mid_run_has_no_whole_total(nvml, code):
    summary = record_for(1.6, CofEnergy(gpu_indices=[0]), midway=lambda: nvml.set(counter_error=code)).summary
    assert (summary["status"], summary["energy_j"], summary["j_per_sample"]) == ("completed", None, None)
    assert "GPU-aaaa is measured only in part" in summary["unmeasured"]["energy_j"]
    assert not summary["energy_devices"][0]["whole"]


@pytest.mark.parametrize(
    ("state", "indices", "reason"),
    [
        ({"gpus": 0}, [0], "nvidia-smi works"),
        ({}, [5], "cannot open GPU 5"),
        ({"counter_error": NOT_SUPPORTED, "power_error": NOT_SUPPORTED}, [0], "neither energy nor power"),
        ({"counter_error": LOST}, [0], "was lost"),
        ({}, None, "no RAPL zone"),
    ],
)
def test_without_a_sensor_energy_is_null_and_one_line_says_why(nvml, caplog, state, indices, reason):
    nvml.set(**state)
    if indices:
        Zone("intel-rapl:0", "package-0")  # The CPU's share alone must not pass for the run's energy.
    summary = record_for(0.05, CofEnergy(gpu_indices=indices)).summary
    assert summary["energy_j"] is None
    assert reason in summary["unmeasured"]["energy_j"]
    assert [reason in line for line in caplog.messages] == [True]


def test_an_amd_gpu_gets_no_advice_on_nvidias_driver(monkeypatch):
    monkeypatch.setattr("torch.version.hip", "6.2")
    reason = record_for(0.05, CofEnergy(), RealTimeGpu("aaaa")).summary["unmeasured"]["energy_j"]
    assert "AMD" in reason and "install" not in reason


def test_the_rows_hold_a_lowered_power_limit(nvml):
    nvml.set(power_limit_w=400)
    window = record_for(1.2, CofEnergy(gpu_indices=[0])).table("energy").iloc[0]
    assert (window["power_limit_w"], window["default_power_limit_w"]) == (400, 700)


def test_a_run_shorter_than_the_sensors_can_tell_claims_no_energy(nvml):
    summary = record_for(0.05, CofEnergy(gpu_indices=[0])).summary
    assert (summary["energy_j"], "under a second" in summary["unmeasured"]["energy_j"]) == (None, True)


def test_rapl_takes_packages_and_dram_and_nothing_that_overlaps(monkeypatch):
    monkeypatch.setenv("COF_SHARED_HOST", "1")
    names = {"0": "package-0", "0:0": "core", "0:1": "dram", "1": "psys", "2": "package-1-die-0"}
    zones = [Zone(f"intel-rapl:{key}", name) for key, name in names.items()] + [Zone("intel-rapl-mmio:0", "package-0")]
    summary = record_for(1.2, CofEnergy(), midway=lambda: [zone.set(7_000_000) for zone in zones]).summary
    assert [device["device"].partition(":")[2] for device in summary["energy_devices"]] == [
        "package-0",
        "package-1-die-0",
    ]
    assert (summary["energy_j"], summary["dram_energy_j"]) == (14, 7)
    assert all(device["shared"] for device in summary["energy_devices"])


def poll_through(zone, readings_j, interval_s=0.1):
    clock = Clock()
    sensor, last = rapl.RaplZone(zone.path, "package-0", clock), None
    for reading_j in readings_j:
        clock.sleep(interval_s(reading_j) if callable(interval_s) else interval_s)
        zone.set("" if reading_j is None else reading_j * 10**6)
        last = sensor.poll() or last
    return last.energy_j


def test_rapl_is_right_across_two_wraps_and_an_empty_read():
    zone = Zone("intel-rapl:0", "package-0", 90 * 10**6, range_uj=100 * 10**6)
    assert poll_through(zone, [20, None, 60, 95, 25]) == 135


def test_rapl_admits_a_wrap_that_it_cannot_correct():
    with pytest.raises(Unavailable, match="max_energy_range_uj"):
        poll_through(Zone("intel-rapl:0", "package-0", 90 * 10**6, range_uj=None), [95, 5])
    with pytest.raises(Unavailable, match="wrapped unseen"):
        zone = Zone("intel-rapl:1", "package-1", range_uj=100 * 10**6)
        poll_through(zone, [20, 30], interval_s=lambda reading_j: 5 if reading_j == 30 else 0.1)


def test_rapl_tells_denied_from_absent(tmp_path):
    root = tmp_path / "sys/class/powercap"
    root.mkdir(parents=True)
    (root / "intel-rapl:1").symlink_to("../../devices/gone")
    assert rapl.open_zones() == ([], rapl._ABSENT)

    counter = Zone("intel-rapl:0", "package-0").path / "energy_uj"
    if os.geteuid():
        counter.chmod(0)
    else:  # Root may read any ordinary file, but not this one.
        counter.unlink()
        counter.symlink_to(Path("/proc/sys/vm/drop_caches"))
    assert rapl.open_zones() == ([], rapl._DENIED)


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H100 NVL", 835.5),
        ("NVIDIA H200", 989),
        ("NVIDIA B200", 2250),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("Tesla V100-SXM2-16GB", 125),
        ("NVIDIA L40S", 362),
        ("NVIDIA L4", 121),
        ("NVIDIA A10", 125),
        ("NVIDIA GeForce RTX 4090", 165.2),
        ("NVIDIA A10G", None),
        ("NVIDIA A10-4Q", None),
        ("NVIDIA RTX A4000", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
    ],
)
def test_dense_peaks(name, tflops):
    assert getattr(peak_of(name), "tflops", None) == tflops
    assert all(peak.source for peak in PEAKS)


def test_mfu_from_the_users_flops_and_the_tables_peak():
    gpu = Gpu()
    loop = Loop(CofTimer(flops_per_step=9.89e12), device=gpu.device()).steps(10, forward=lambda: gpu.launch(0.025))
    summary = loop.finish().summary
    assert summary["mfu"] == approx(0.4) == loop.points[-1][1]["cof_speed/mfu"]
    assert "datasheet" in summary["mfu_basis"]["peak_source"]

    summary = Loop(CofTimer(flops_per_step=1e12), device=Gpu(name="Mystery 9000").device()).steps(3).finish().summary
    assert (summary["mfu"], "peak_flops" in summary["unmeasured"]["mfu"]) == (None, True)


@pytest.mark.trainer
def test_mfu_from_torchs_flop_counter(framework):
    clock = Clock()
    timer = CofTimer(flops_per_step="count", peak_flops=1e6, device=clock.device())
    train(framework, [timer], Plant(clock.sleep, optimizer=0.1), accumulate=2, validate_every=1)
    summary = load_run(".").summary
    # One 8 x 16 matrix: two FLOPs a weight and token forward, and twice that backward.
    assert summary["mfu"] == approx(6 * 8 * 16 * 2 * BATCH * 8 / 0.1 / 1e6)
    assert summary["mfu_basis"]["source"] == "torch's FLOP counter"


def test_bad_arguments():
    for options in ({"gpu_indices": 0}, {"gpu_indices": [-1]}, {"carbon_g_per_kwh": "400"}):
        with pytest.raises(ValueError, match=next(iter(options))):
            CofEnergy(**options)
