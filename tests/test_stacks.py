"""CofStacks, with the real py-spy. How near its shares come to the truth is for the accuracy benchmark."""

import inspect
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import lines
from support.commands import cof, files_holding, python, wait_until
from support.planted import Plant, train
from support.records import Loop

from cofcallbacks import CofStacks, CofTimer, cofrecord, load_run
from cofcallbacks.probes.stacks import probe
from cofcallbacks.probes.stacks import sampler as stack_sampler
from cofcallbacks.probes.stacks.rows import Sample, StackRows
from cofcallbacks.probes.stacks.window import caught_up
from cofcallbacks.sampling import leave, spy
from cofcallbacks.sampling.frame import Frame, glance
from cofcallbacks.sampling.marker import Marker
from cofcallbacks.sampling.places import Reader


def line_of(function, text):
    source, first = inspect.getsourcelines(function)
    return first + next(at for at, line in enumerate(source) if text in line)


def costliest(table, phase):
    return table[table["phase"] == phase].nlargest(1, "seconds").iloc[0]


def in_forward(call):
    time.sleep(0.02)


def in_other(call):
    time.sleep(0.02)


@pytest.mark.trainer
def test_each_phase_has_its_line_and_the_call_beneath(framework):
    train(framework, [CofTimer(), CofStacks()], Plant(actions={"forward": in_forward, "other": in_other}), steps=40)
    run = load_run(".")
    for phase, function in (("forward", in_forward), ("other", in_other)):
        top = costliest(run.table("lines"), phase)
        assert (top["process"], top["file"], top["function"]) == ("main", __file__, function.__name__)
        assert (top["line"], top["call"]) == (line_of(function, "sleep"), "time.sleep")
    assert not run.table("lines").duplicated(["rank", "phase", "process", "file", "line", "function"]).any()
    assert run.summary["complete"]


def test_short_python_is_seen_in_the_process_and_in_a_worker_and_nothing_changes():
    with cofrecord([CofTimer(), CofStacks()], folder="cof") as recording:
        net, _ = lines.train(250)
    table, stacks = recording.run.table("lines"), recording.run.table("stacks")
    for process, phase in (("main", "forward"), ("worker", "data")):
        seen = table[(table["process"] == process) & (table["phase"] == phase)]
        assert set(seen.nlargest(3, "seconds")["function"]) == set(lines.KINDS)
    with_gil_s = stacks[stacks["process"] == "main"].groupby("function")["python_s"].sum()
    assert with_gil_s["python"] > with_gil_s["sleep"]
    assert torch.equal(net.weight, lines.train(250, workers=1)[0].weight)


@pytest.fixture
def no_windows(monkeypatch):
    """As late in a long run, between two windows."""
    monkeypatch.setattr(stack_sampler, "_FIRST_STEPS_S", 0)
    monkeypatch.setattr(stack_sampler, "_FIRST_SPAN_S", 0)
    monkeypatch.setattr(stack_sampler, "_WINDOW_S", 0.1)
    monkeypatch.setattr(stack_sampler.Sampler, "_pause_s", lambda self, now_s: 1000)


def stalling(call):
    time.sleep(1.5 if call == 60 else 0.01)


def test_a_stall_between_windows_has_its_line(no_windows):
    train("lightning", [CofTimer(), CofStacks()], Plant(actions={"forward": stalling}), steps=70)
    (finding,) = (each for each in load_run(".").summary["findings"] if each["kind"] == "stall")
    assert (finding["where"][0]["line"], finding["figures"]["call"]) == (line_of(stalling, "sleep"), "time.sleep")
    assert finding["figures"]["step"] == 60


class OneSlowSample(torch.utils.data.Dataset):
    def __len__(self):
        return 70

    def __getitem__(self, index):
        time.sleep(2 if index == 61 else 0)
        return torch.ones(3)


def test_a_stall_in_any_worker_has_its_line(no_windows):
    net = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(net.parameters())
    with cofrecord([CofTimer(), CofStacks()], folder="cof") as recording:
        for batch in torch.utils.data.DataLoader(OneSlowSample(), num_workers=2, multiprocessing_context="fork"):
            net(batch).sum().backward()
            time.sleep(0.01)
            optimizer.step()
    (finding,) = (each for each in recording.run.summary["findings"] if each["kind"] == "stall")
    assert (finding["figures"]["phase"], finding["where"][0]["function"]) == ("data", "__getitem__")


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("echo 'Permission Denied: Try running again with elevated permissions' >&2; exit 1", "SYS_PTRACE"),
        ("echo 'Error: Unsupported version of Python: 3.99' >&2; exit 1", "Unsupported version of Python"),
    ],
)
def test_where_py_spy_may_not_run_it_says_why_and_a_stall_still_has_its_line(script, reason, monkeypatch, caplog):
    program = Path("py-spy").absolute()
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    monkeypatch.setattr(probe, "find_program", lambda: str(program))
    train("lightning", [CofTimer(), CofStacks()], Plant(actions={"forward": stalling}), steps=62)
    summary = load_run(".").summary
    assert reason in summary["unmeasured"]["stacks"]
    assert caplog.text.count(reason) == 1
    (finding,) = (each for each in summary["findings"] if each["kind"] == "stall")
    assert (summary["status"], finding["where"][0]["function"]) == ("completed", "stalling")


def test_without_py_spy_the_reason_names_the_remedy(monkeypatch):
    monkeypatch.setattr(spy.shutil, "which", lambda *args, **kwargs: None)
    assert "pip install py-spy" in Loop(CofStacks()).steps(2).finish().summary["unmeasured"]["stacks"]


def test_cof_run_samples_by_default_from_the_start_and_keeps_no_value():
    Path("job.py").write_text(
        "import time, torch\n"
        "def prepare(password='hunter2-is-local'):\n"
        "    time.sleep(2.5)\n"
        "prepare()\n"
        "net = torch.nn.Linear(2, 1)\n"
        "optimizer = torch.optim.SGD(net.parameters())\n"
        "for _ in range(10):\n"
        "    net(torch.ones(2)).backward()\n"
        "    optimizer.step()\n"
    )
    cof("run", "-o", "out", "--", sys.executable, "job.py")
    (finding,) = (each for each in load_run("out").summary["findings"] if each["kind"] == "startup")
    assert (finding["where"][0]["line"], finding["where"][0]["function"], finding["steady_speedup"]) == (
        3,
        "prepare",
        1,
    )
    assert files_holding("out", "hunter2") == []


def test_the_marker_shows_its_number_in_its_threads_stack():
    """`_imp._fix_co_filename` is private."""
    marker = Marker()
    (thread,) = (each for each in threading.enumerate() if each.native_id == marker.native_id)
    marker.show("17")
    while (innermost := glance(thread.ident)[-1]).function != "_cof_marker":
        time.sleep(0.001)
    marker.remove()
    thread.join()
    assert innermost.file == "17"


def test_under_yama_py_spys_parent_gets_leave_for_as_long_as_we_record(monkeypatch):
    named = []
    Path("scope").write_text("1\n")
    monkeypatch.setattr(leave, "_SCOPE", Path("scope"))
    monkeypatch.setattr(leave, "_is_needed", leave._is_needed.__wrapped__)
    monkeypatch.setattr(leave, "_name", named.append)
    loop = Loop(CofStacks())
    assert "spawner_main.py" in psutil.Process(named[0]).cmdline()[-2]
    loop.finish()
    assert named[1:] == [0]


def test_the_script_hears_of_no_child_and_a_kill_leaves_nothing_running():
    code = """
import os, signal, time, psutil
from support.records import Loop
from cofcallbacks import CofStacks
from cofcallbacks.probes.stacks import sampler
sampler._WINDOW_S, heard, ours = 0.1, [], []
loop = Loop(CofStacks()).steps(1)
signal.signal(signal.SIGCHLD, lambda *args: heard.append(args))
while len({each.pid for each in ours}) < 6:
    loop.step(forward=lambda: time.sleep(0.02))
    everyone = psutil.process_iter(["cmdline"])
    ours += [each for each in everyone if str(os.getpid()) in (each.info["cmdline"] or ())]
print(len(heard), len(psutil.Process().children()), *{each.pid for each in ours}, flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""
    heard, children, *pids = map(int, python(code, status=-9).stdout.split())
    assert (heard, children) == (0, 0)
    wait_until(lambda: not any(Path(f"/proc/{pid}/exe").exists() for pid in pids))


def test_a_sample_that_was_torn_leaves_no_text_in_the_record():
    loop, whole = Loop(), Frame(__file__, 1, "forward")
    torn = [Frame("hunter2", 7, "forward"), Frame(__file__, 218103809, "forward"), Frame(__file__, 1, "hunter2 too")]
    samples = [Sample((whole, last), 1.0, "forward", 1) for last in (whole, *torn)]
    StackRows(loop.recording.record, Reader()).write("main", samples)
    assert loop.finish().table("lines")["seconds"].tolist() == [1]
    assert files_holding("cof", "hunter2") == []


PHASES = ["data", "forward", "backward", "optimizer", "other"]


@given(st.lists(st.tuples(st.integers(1, 49), st.integers(0, 1)), max_size=60))
def test_a_sample_whose_marker_was_early_gets_its_own_phase(samples):
    """Each place belongs to one phase. For each sample that is marked a stretch early, two are marked right."""
    phases = PHASES * 10
    truth = [index for index, _ in samples for _ in range(3)]
    seen = [(phases[index], index - early * (turn == 0)) for index, early in samples for turn in range(3)]
    assert caught_up(seen, phases) == truth
