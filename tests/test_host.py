"""The table `host`, and the findings about others on the machine."""

import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from support import planted
from support.commands import python
from support.faults_machine import FULL_QUEUE, ON_GPU, SLOWED, STALLED, TAKEN, findings, machine
from support.faults_time import stack
from support.records import Loop
from support.simulated import Gpu

from cofcallbacks import CofMem, CofTimer, load_run
from cofcallbacks.devices import nvml as real_nvml
from cofcallbacks.devices.base import Device
from cofcallbacks.devices.cgroup import Quota, Usage, tightest_quota
from cofcallbacks.devices.cpus import CpuReading, family, use_between
from cofcallbacks.schema import MIB
from cofcallbacks.schema.host import HostFacts

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def put(folder, **files):
    """Into the stand-in for /sys/fs/cgroup. The first underscore of a name is its dot."""
    path = Path(os.environ["COF_SYSFS"], "fs/cgroup", folder)
    path.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (path / name.replace("_", ".", 1)).write_text(f"{text}\n")


def kinds(*segments):
    return [finding["kind"] for finding in findings(*segments)]


@pytest.mark.parametrize("callbacks", [(CofTimer,), (CofMem,), (CofTimer, CofMem)])
def test_a_short_run_has_its_last_window_once(callbacks):
    planted.train("lightning", [make() for make in callbacks], steps=3)
    run = load_run("cof")
    table = run.table("host")
    assert table.iloc[-1][["step", "workers", "workers_bytes"]].tolist() == [3, 0, 0]
    ends_s = table["start_s"] + table["duration_s"]
    assert (table["start_s"].to_numpy()[1:] >= ends_s.to_numpy()[:-1] - 0.1).all()
    facts = run.rows.facts(HostFacts)[0]
    assert (facts.cpus, facts.shares_clock) == (tuple(sorted(os.sched_getaffinity(0))), True)
    assert "cof-host" not in [thread.name for thread in threading.enumerate()]


def test_a_clock_that_was_passed_in_is_noted():
    assert Loop(CofTimer()).steps(2).finish().rows.facts(HostFacts)[0].shares_clock is False


def test_quick_calls_get_neither_a_row_nor_a_thread_each(monkeypatch):
    started, start = [], threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda thread: (started.append(thread.name), start(thread))[1])
    trainer, module = planted.lightning_trainer([CofTimer()]), planted.module_class()(None)
    batches, began_s = planted.loader(None, 1), time.perf_counter()
    for _ in range(60):
        trainer.predict(module, batches)
    windows = 2 + 2 * (time.perf_counter() - began_s) / 0.25
    assert started.count("cof-host") <= windows
    for thread in threading.enumerate():
        if thread.name.startswith("cof-"):
            thread.join(10)
    run = load_run("cof")
    assert (run.summary["calls"], len(run.table("host")) <= windows) == (60, True)


WORKERS = """
import multiprocessing, time, torch
from cofcallbacks import cofrecord

shared = b"s" * 200 * 2**20
kept = []

def start_worker(number):
    kept.append(b"w" * 100 * 2**20)

pool = multiprocessing.get_context("fork").Pool(1)
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = torch.utils.data.DataLoader(
    torch.ones(12, 2), num_workers=2, worker_init_fn=start_worker, multiprocessing_context="fork"
)
with cofrecord(folder="cof"):
    for batch in loader:
        model(batch).sum().backward()
        optimizer.step()
        time.sleep(0.15)
pool.terminate()
"""


@pytest.mark.slow
@pytest.mark.recent_torch
def test_workers_are_counted_with_what_they_do_not_share():
    python(WORKERS)
    table = load_run("cof").table("host")
    assert table["workers"].max() == 2
    assert 200 * MIB < table["workers_bytes"].max() < 330 * MIB


def test_workers_are_unknown_where_torch_does_not_name_them(monkeypatch):
    monkeypatch.delattr(torch.multiprocessing, "_set_thread_name", raising=False)
    child = torch.multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,), daemon=True)
    child.start()
    try:
        run = Loop(CofTimer()).steps(1).finish()
    finally:
        child.kill()
        child.join()
    assert run.table("host")["workers"].isna().all()
    assert "does not name its loader's workers" in run.summary["unmeasured"]["host.workers"]


@pytest.mark.skipif(not Path("/proc/thread-self/children").exists(), reason="the kernel lists no children")
def test_what_the_script_starts_is_its_own():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        pids = family(threading.get_native_id())
    assert {os.getpid(), child.pid} <= pids
    assert os.getppid() not in pids


BESIDE_STRANGERS = """
import os, time, torch
from cofcallbacks import cofrecord

model = torch.nn.Linear(256, 256)
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
os.sched_setaffinity(0, {int(sys.argv[1])})
with cofrecord(folder="cof"):
    until_s = time.monotonic() + 5
    while time.monotonic() < until_s:
        model(torch.ones(256, 256)).sum().backward()
        optimizer.step()
"""


@pytest.mark.slow
def test_real_strangers_on_our_cpu_are_found():
    cpu = min(os.sched_getaffinity(0))
    code = f"import os, select\nos.sched_setaffinity(0, [{cpu}])\nwhile not select.select([0], [], [], 0)[0]: pass"
    command = [sys.executable, "-c", code]
    with subprocess.Popen(command, stdin=subprocess.PIPE), subprocess.Popen(command, stdin=subprocess.PIPE):
        python(BESIDE_STRANGERS, cpu)
    (finding,) = (each for each in load_run("cof").summary["findings"] if each["kind"] == "contention")
    # Three want one CPU. A busy machine only adds to that.
    assert finding["figures"]["cpus"] == 1
    assert finding["figures"]["share"] > 0.4


def test_the_tightest_quota_of_cgroup_v2_counts():
    put("", cpu_max="max 100000")
    put("job", cpu_max="150000 100000", cpu_stat="usage_usec 7000000\nnr_throttled 20\nthrottled_usec 900000")
    put("job/task", cpu_max="400000 100000")
    quota = tightest_quota("0::/job/task\n")
    assert (quota.cpus, quota.usage()) == (1.5, (7.0, 2.0, 0.9))
    assert tightest_quota("0::/\n") is None


def test_a_container_under_cgroup_v1_sees_its_group_as_the_root():
    stat = "nr_periods 50\nnr_throttled 10\nthrottled_time 300000000"
    put("cpu,cpuacct", cpu_cfs_quota_us=25000, cpu_cfs_period_us=50000, cpu_stat=stat, cpuacct_usage=2 * 10**9)
    quota = tightest_quota("4:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n")
    assert (quota.cpus, quota.usage()) == (0.5, (2.0, 0.5, 0.3))
    put("cpu,cpuacct", cpu_cfs_quota_us=-1)
    assert tightest_quota("3:cpu,cpuacct:/docker/a\n") is None


def test_a_quota_reaches_the_record():
    put("", cpu_max="50000 100000", cpu_stat="usage_usec 0\nnr_throttled 0\nthrottled_usec 0")
    put("cpu", cpu_cfs_quota_us=50000, cpu_cfs_period_us=100000, cpu_stat="nr_throttled 0\nthrottled_time 0")
    run = Loop(CofTimer(), device=Device()).steps(2, forward=0.3).finish()
    facts = run.rows.facts(HostFacts)[0]
    assert (facts.quota_cpus, facts.usable_cpus) == (0.5, 0.5)
    assert (run.table("host")["idle_cpus"].dropna() <= 0.5).all()


def test_the_columns_of_a_window():
    cpus, quota = frozenset(range(8)), Quota(3.0, 0.1, Path())
    first = CpuReading(10.0, cpus, 5.0, 1.0, 100, 800, Usage(1.0, 0.0, 0.0))
    last = CpuReading(12.0, cpus, 9.0, 1.5, 900, 2400, Usage(6.0, 1.0, 0.6))
    use = {"cpu_wait_share": 0.25, "own_cpus": 2.0, "other_cpus": 2.0}
    assert use_between(first, last, None) == use | {"idle_cpus": 4.0, "throttled_share": 0.0}
    assert use_between(first, last, quota) == use | {"idle_cpus": 0.5, "throttled_share": 0.3}
    assert use_between(first, last._replace(time_s=10.01, waited_s=None), None) == {}


_SECONDS, _TICKS = st.floats(0, 1e6), st.integers(0, 10**8)
_TOTALS = st.tuples(_SECONDS, _SECONDS, _TICKS, _TICKS, st.builds(Usage, _SECONDS, _SECONDS, _SECONDS))


@given(_TOTALS, _TOTALS, st.floats(0.001, 100), st.floats(0.1, 16))
def test_counters_that_jump_give_no_impossible_number(before, after, duration_s, quota_cpus):
    cpus = frozenset(range(4))
    use = use_between(CpuReading(0, cpus, *before), CpuReading(duration_s, cpus, *after), Quota(quota_cpus, 1, Path()))
    assert all(0 <= value <= (1 if name.endswith("share") else 4) for name, value in use.items())


@pytest.mark.parametrize(
    ("stand_in", "expected"),
    [
        ({"first_pid": 77}, (0, 0, 0.0)),
        ({"first_pid": 77, "second_pid": 9, "second_percent": 40}, (1, 1, 0.4)),
        ({"first_pid": 77, "second_pid": 9}, (1, 0, 0.0)),
        ({"first_pid": 77, "second_pid": 78, "second_percent": 40}, (0, 0, 0.0)),
        ({"first_pid": 77, "second_pid": 9, "utilization_error": 3}, (1, None, None)),
        # In a container, none of the numbers is ours.
        ({}, (0, 0, 0.0)),
        ({"second_pid": 9, "second_percent": 40}, (1, 1, None)),
        ({"first_pid": 0}, (None, None, None)),
    ],
)
def test_other_processes_on_a_gpu(nvml, stand_in, expected):
    nvml.set(**stand_in)
    assert real_nvml.gpu_at(0).neighbours({77, 78}) == expected


def test_the_gpus_other_users_reach_the_record_from_another_thread(nvml):
    nvml.set(first_pid=os.getpid(), second_pid=1, second_percent=40)
    run = Loop(CofTimer(), device=Gpu().device()).steps(2).finish()
    assert run.table("host").iloc[-1][["gpu_processes", "gpu_others_share"]].tolist() == [1, 0.4]
    assert (run.rows.facts(HostFacts)[0].gpus, nvml.get("calls_on_main_thread")) == (("GPU-aaaa",), 0)


def test_contention_quotes_the_wait():
    (finding,) = findings(machine(**TAKEN))
    assert finding["figures"] == {"waited_s": approx(5), "share": approx(0.5), "other_cpus": approx(1.5), "cpus": 2}
    assert (finding["kind"], finding["speedup"]) == ("contention", None)


def test_contention_explains_only_the_stalls_and_slowdowns_that_fall_in_its_time():
    assert (kinds(STALLED), kinds(SLOWED)) == (["contention"], ["contention"])
    assert sorted(kinds(machine(14, **TAKEN) | {"row": STALLED["row"]})) == ["contention", "stall"]
    assert sorted(kinds(machine(15, **TAKEN) | {"row": SLOWED["row"]})) == ["contention", "slowdown"]


def test_a_costly_line_stays_a_finding_where_contention_slows_it():
    segment = machine(22, range(7, 22), **TAKEN)
    segment["row"] = lambda step: {"forward_s": 0.001, "backward_s": 0.001, "other_s": 0.1 if step <= 70 else 0.5}
    early, late = stack("other", 7, last_step=70), stack("other", 15, step=71, last_step=100)
    segment["tables"]["stacks"] = early["tables"]["stacks"] + late["tables"]["stacks"]
    assert kinds(segment) == ["hot_spot", "contention"]


@pytest.mark.parametrize(
    "segments",
    [
        [machine(cpu_wait_share=0.2, other_cpus=1.2)],
        [machine(3, **TAKEN)],
        [machine(cpu_wait_share=0.5, own_cpus=2.0, workers=4)],
        [machine(host={"shares_clock": False}, **TAKEN)],
        [machine(cpu_wait_share=0.5, own_cpus=1.0, other_cpus=1.0)] * 2,
        [machine(**TAKEN) | {"manifest": ON_GPU, "row": lambda step: FULL_QUEUE}],
        [machine(host={"quota_cpus": 4.0}, throttled_share=0.9, cpu_wait_share=0.05)],
        [machine(gpu_processes=1, gpu_busy_processes=0, gpu_others_share=0.0)],
        [machine(gpu_busy_processes=1, gpu_others_share=0.05)],
        [machine(host={"gpus": ["GPU-a"]}, gpu_busy_processes=1, gpu_others_share=0.5)] * 2,
    ],
)
def test_no_contention(segments):
    assert kinds(*segments) == []


def test_a_rank_on_another_machine_hides_no_stranger():
    here = machine(cpu_wait_share=0.5, own_cpus=1.0, other_cpus=1.0)
    (finding,) = findings(here, machine(host={"name": "far"}))
    assert (finding["kind"], finding["rank"]) == ("contention", 0)
