"""The line that a training prints when a leak will end it."""

import re
from collections import deque
from pathlib import Path
from unittest.mock import MagicMock

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pytest import approx
from support import planted
from support.commands import python
from support.records import Loop
from support.simulated import Gpu

from cofcallbacks import CofMem
from cofcallbacks.devices import host_memory
from cofcallbacks.devices.memory import MemoryReading
from cofcallbacks.probes import memory_leak
from cofcallbacks.probes.holders.ledger import Ledger
from cofcallbacks.recording.job import Plan
from cofcallbacks.schema import GIB, MIB
from cofcallbacks.schema.facts import MemoryFacts
from cofcallbacks.schema.live import Pace
from cofcallbacks.store.writer import Place


@pytest.fixture
def said(monkeypatch):
    lines = []
    monkeypatch.setattr(memory_leak.log, "warning", lambda text, *values: lines.append(text))
    # Nothing holds simulated memory, and looking through all of pytest for it is slow.
    monkeypatch.setattr(Ledger, "has_risen", lambda *arguments: False)
    return lines


def train(said, kept_mib, steps, plan, epoch_steps=None, step_s=0.1):
    """On a card of 80 GiB. The model takes 10, and a step 20 more. Gives the step at which a line came."""
    gpu, when = Gpu(), None
    loop = Loop(CofMem(), device=gpu.device(), plan=plan)

    def fetch():
        if epoch_steps and (step - 1) % epoch_steps == 0:
            loop.timeline.entry.notes["epoch_start"] = True

    def forward():
        gpu.allocate(20 * GIB)
        gpu.allocated = 10 * GIB + int(kept_mib(step) * MIB)
        gpu.clock.sleep(step_s)

    for step in range(1, steps + 1):
        loop.step(data=fetch, forward=forward)
        when = when or (step if said else None)
    loop.recording.close()
    return when


def out_step(line):
    return int(re.search(r"by about step ([\d,]+)", line)[1].replace(",", ""))


def test_a_leak_is_said_once_with_the_step_at_which_a_steps_peak_runs_out(said):
    when = train(said, lambda step: 50 * step, 900, Plan(5000))
    (line,) = said
    assert "device memory grows by 50.0 MiB a step. At that rate its 80.00 GiB run out by about step" in line
    assert " of 5,000, in " in line
    assert out_step(line) == approx(50 * 1024 / 50, abs=3)
    assert 100 < when < 150


@pytest.mark.parametrize(
    "kept_mib, plan, epoch_steps",
    [
        pytest.param(lambda step: 50 * step, Plan(1000), None, id="outlived"),
        pytest.param(lambda step: 50 * min(step, 90), Plan(10**6), None, id="a cache that fills"),
        pytest.param(lambda step: 100 * min(step, 400), Plan(10**6, epoch_steps=400), 400, id="a dataset's cache"),
        pytest.param(lambda step: 150 * (step % 300), Plan(10**6, epoch_steps=300), 300, id="freed each epoch"),
        pytest.param(lambda step: 50 * (step % 300), Plan(10**6), 300, id="freed each epoch of a loop"),
        pytest.param(lambda step: 9000 * (step > 300), Plan(10**6), None, id="one jump"),
    ],
)
def test_growth_that_ends_no_run_is_not_said(said, kept_mib, plan, epoch_steps):
    train(said, kept_mib, 950, plan, epoch_steps)
    assert said == []


@pytest.mark.parametrize(
    "kept_mib, epoch_steps, steps, expected",
    [
        pytest.param(lambda step: 50 * step, 2000, 300, 1024, id="within the first epoch"),
        pytest.param(lambda step: 20 * step, 500, 700, 2560, id="through an epoch's end"),
        pytest.param(lambda step: 20 * step + 40 * (step % 100), 100, 1300, 2360, id="under what epochs free"),
        pytest.param(lambda step: 100 * max(0, step - 3000), 10**5, 3200, 3512, id="late"),
        pytest.param(lambda step: 2000 * (step // 100), 100, 900, 2560, id="in stairs"),
    ],
)
def test_leaks_of_other_shapes(said, kept_mib, epoch_steps, steps, expected):
    train(said, kept_mib, steps, Plan(10**6, epoch_steps=epoch_steps), epoch_steps)
    assert [out_step(line) for line in said] == [approx(expected, rel=0.1)]


@pytest.mark.parametrize("step_s, lines", [(1.0, 1), (10.0, 0)])
def test_without_a_last_step_it_is_said_only_within_the_hour(said, step_s, lines):
    train(said, lambda step: 50 * step, 300, Plan(), step_s=step_s)
    assert len(said) == lines


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(epoch_steps=st.integers(7, 250), epoch_gib=st.integers(1, 45), rests=st.booleans())
def test_what_fits_in_an_epoch_and_goes_no_further_is_never_said(said, epoch_steps, epoch_gib, rests):
    def kept_mib(step):
        return 1024 * epoch_gib * (min(step, epoch_steps) if rests else step % epoch_steps) / epoch_steps

    train(said, kept_mib, 600, Plan(10**6, epoch_steps=epoch_steps), epoch_steps)
    assert said == []


@pytest.mark.parametrize(
    "all_mib, expected, total",
    [
        pytest.param(lambda step: 8 * (1024 + 20 * step), 56 * 1024 / 160, "160.0 MiB", id="all eight"),
        pytest.param(lambda step: 8 * 1024 + 20 * step, 56 * 1024 / 20, None, id="this one alone"),
    ],
)
def test_the_ranks_of_a_host_share_its_memory(said, monkeypatch, all_mib, expected, total):
    facts, pace = MemoryFacts("rss", 64 * GIB, 64 * GIB), Pace(steps_done=0, total_steps=10**6)
    alarm, context = memory_leak.LeakAlarm(facts, on_device=False), MagicMock()
    context.job.configure_mock(ranks=8, rank=0, plan=Plan(10**6, epoch_steps=10**6))
    context.pacer.configure_mock(epochs=1, read=lambda: pace)
    context.out.save = lambda say: said.append(say.args[0])
    monkeypatch.setattr(memory_leak, "host_use_bytes", lambda: all_mib(step) * MIB)
    for step in range(1, int(expected / 2)):
        alarm.rested(context, MemoryReading(*[GIB + 20 * step * MIB] * 3), step, [])
    (line,) = said
    assert out_step(line) == approx(expected, abs=2)
    assert f"grows by 20.0 MiB a step{f', and by {total} over all ranks on its host' if total else ''}. At" in line


@pytest.mark.parametrize(
    "folder, limit, stat",
    [
        ("", "memory.max", "anon 700\nfile 9000\nshmem 30\n"),
        ("memory", "memory.limit_in_bytes", "rss 5\nshmem 5\ntotal_cache 9000\ntotal_rss 700\ntotal_shmem 30\n"),
    ],
)
def test_a_containers_use_leaves_out_its_caches(monkeypatch, folder, limit, stat):
    group, plain = Path("cgroup", folder), Path.read_text
    (group / "job/task").mkdir(parents=True)
    for name in ("job", "job/task"):
        (group / name / limit).write_text("10000\n")
    (group / "job/memory.stat").write_text(stat)
    monkeypatch.setattr(host_memory, "_CGROUPS", Path("cgroup"))
    own = f"4:{folder}:/job/task\n"
    monkeypatch.setattr(Path, "read_text", lambda self: own if self == Path("/proc/self/cgroup") else plain(self))
    assert (host_memory.host_limit_bytes(), host_memory.host_use_bytes()) == (10000, 730)


def test_of_many_ranks_one_speaks(said):
    Path("segment-1").mkdir()
    for rank in (3, 0):
        memory_leak._say_if_first(f"rank {rank}", Place(Path(), 1, rank))
    assert said == ["rank 3"]


@pytest.mark.slow
@pytest.mark.trainer
@pytest.mark.parametrize("framework", ["lightning", "transformers"])
def test_a_trainer_tells_its_epochs_length(framework, monkeypatch):
    ends = deque(maxlen=1)
    monkeypatch.setattr(memory_leak._Levels, "add", lambda *point: ends.append(point[-2:]))
    planted.train(framework, [CofMem()], planted.Plant(), 12)
    assert ends[0] == (1, 12)


LOOP = """
import collections, sys, torch, psutil
from cofcallbacks import cofrecord
from cofcallbacks.devices import host_memory
from cofcallbacks.probes import memory, memory_leak

net = torch.nn.Linear(4, 1)
net.kept = collections.deque(maxlen=int(sys.argv[1]) or None)
optimizer = torch.optim.SGD(net.parameters(), lr=0)
memory_leak.host_use_bytes = lambda: psutil.Process().memory_info().rss
limit = memory_leak.host_use_bytes() + 1500 * 2**20
memory.host_limit_bytes = host_memory.host_limit_bytes = lambda: limit
with cofrecord(folder="cof", total_steps=100_000):
    for _ in range(220):
        net(torch.ones(4)).sum().backward()
        optimizer.step()
        net.kept.append(torch.ones(2**18))
    assert "pandas" not in sys.modules
"""


@pytest.mark.slow
def test_a_real_loop_names_the_owner_unless_that_has_a_greatest_length():
    (line,) = [line for line in python(LOOP, 0).stderr.splitlines() if "memory leak:" in line]
    assert "host memory grows by 1.0 MiB a step" in line and "`snippet.net` holds it, in `kept`." in line
    assert out_step(line) == approx(1500, rel=0.15)
    assert "memory leak:" not in python(LOOP, 500).stderr
