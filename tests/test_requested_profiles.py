"""`cof profile`: a running job profiles its next steps when asked through its record."""

import errno
import gc
import json
import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from support import loops, planted
from support.commands import COF, cof, refused, torchrun, wait_until
from support.planted import Plant
from support.records import Loop
from support.written import write_segment
from torch.profiler import profile

from cofcallbacks import CofMem, CofProfiler, CofTimer, cofrecord, load_run
from cofcallbacks.capture.profiling import ask, shared_first_step
from cofcallbacks.errors import CofError
from cofcallbacks.recording.recording import under_way
from cofcallbacks.schema.live import Pace
from cofcallbacks.schema.requests import Request, RequestFacts
from cofcallbacks.schema.status import RankStatus
from cofcallbacks.store import requests, writer
from cofcallbacks.store.reader import Segment, read_segment


@pytest.fixture(autouse=True)
def quick_flushes(monkeypatch):
    monkeypatch.setattr(writer, "_FLUSH_INTERVAL_S", 0.02)


def hand_in(number, steps, first_step=0):
    """Returns once the rank has heard of it."""
    recording = under_way[-1]
    part = wait_until(lambda: recording.record.writer.inode and recording.record.writer.place).part
    errands = len(recording.timeline.errands)
    requests.put(part, Request(number, steps, first_step))
    wait_until(lambda: len(recording.timeline.errands) > errands)


def answers(run):
    return run.segments[0].statuses[0].facts_of(RequestFacts).answers


def adding():
    torch.ones(2).add_(1)


def adds(run):
    ops = run.table("ops").query("name == 'aten::add_'")
    return dict(zip(ops["request"].fillna(0), ops["calls"], strict=True))


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def profiled(run):
    return run.table("steps").query("profiled == True")["step"].tolist()


@pytest.mark.parametrize("callback", [CofTimer, CofMem])
def test_each_request_gets_its_window_its_rows_and_its_trace(callback):
    loop = Loop(callback()).steps(10, forward=0.01)
    hand_in(1, 2)
    loop.steps(1, forward=0.01).steps(3, forward=1.0, backward=adding).steps(6, forward=0.01)
    hand_in(2, 4, first_step=30)
    run = loop.steps(20, forward=0.01, backward=adding).finish()
    assert [(each.request, each.first_step, each.last_step) for each in answers(run)] == [(1, 12, 13), (2, 30, 33)]
    assert adds(run) == {1: 2, 2: 4}
    assert profiled(run) == [12, 13, 14, 30, 31, 32, 33, 34]
    assert run.summary["step_s"]["max"] == approx(0.01)
    assert names_in("cof/traces") == [f"segment-1-rank-0-request-{number}.json.gz" for number in (1, 2)]


@pytest.mark.parametrize("first_step", [4, 7])
def test_a_request_and_the_scripts_own_window_take_turns(first_step):
    loop = Loop(CofProfiler()).steps(1)
    hand_in(1, 2, first_step)
    run = loop.steps(20, forward=adding).finish()
    assert adds(run) == {0: 3, 1: 2}
    assert len(profiled(run)) == 4 + 3
    assert "profile" not in run.summary["unmeasured"]


def test_a_window_that_a_validation_cuts_short_starts_again_once():
    loop = Loop(CofTimer()).steps(8)
    hand_in(1, 20)
    for steps in (2, 10, 10):
        loop.steps(steps, forward=adding).span("validation", adding)
    run = loop.finish()
    assert [(each.first_step, each.last_step) for each in answers(run)] == [(12, 20)]
    assert (adds(run), profiled(run)) == ({1: 9}, [10, *range(12, 21)])


def test_the_scripts_own_profiler_costs_one_request_and_is_not_disturbed():
    loop = Loop(CofTimer()).steps(2)
    with profile() as running:
        hand_in(1, 2)
        loop.steps(5, forward=adding)
    hand_in(2, 5)
    loop.steps(3)
    with profile() as starting:
        loop.steps(4, forward=adding)
    hand_in(3, 2)
    run = loop.steps(5, forward=adding).finish()
    calls = [next(op.count for op in each.key_averages() if op.key == "aten::add_") for each in (running, starting)]
    assert calls == [5, 4]
    assert ["a profiler of its own" in (each.why_not or "") for each in answers(run)] == [True, True, False]
    assert adds(run) == {3: 2}


@pytest.mark.trainer
@pytest.mark.parametrize("kind", ["torch", "lightning", "transformers"])
def test_windows_add_up_and_leave_the_weights_alone(kind):
    def train(plant, callbacks):
        if kind != "torch":
            return planted.train(kind, callbacks, plant, steps=20)[1]
        if not callbacks:
            return loops.train(kind, plant, steps=20)
        with cofrecord(callbacks=callbacks):
            return loops.train(kind, plant, steps=20)

    wanted = {3: (1, 2), 10: (2, 3)}
    plant = Plant(actions={"backward": lambda call: call in wanted and hand_in(*wanted[call])})
    nets = train(plant, [CofTimer()]), train(Plant(), [])
    assert all(torch.equal(*pair) for pair in zip(*(net.parameters() for net in nets), strict=True))
    run = load_run(".")
    linear = run.table("modules").query("type == 'Linear'")
    assert linear[["request", "calls"]].to_numpy().tolist() == [[1, 2], [2, 3]]
    shown = next(each for each in run.summary["captured"]["modules"] if each["type"] == "Linear")
    assert (shown["calls"], shown["forward_s"]) == (5, approx(linear["forward_s"].sum()))
    assert shown["activation_bytes"] == linear["activation_bytes"].max()
    assert profiled(run) == [5, 6, 7, 12, 13, 14, 15]
    gc.collect()
    assert not [thing for thing in gc.get_objects() if type(thing) is profile]


def test_only_the_writer_looks_and_a_later_segment_serves_nothing_old(monkeypatch):
    Loop(CofTimer()).steps(2).finish()
    requests.put(Path("cof/segment-1/rank-0"), Request(1, 2))
    threads, take = set(), requests.take
    monkeypatch.setattr(requests, "take", lambda part: threads.add(threading.current_thread().name) or take(part))
    loop = Loop(CofTimer()).steps(2)
    damaged = wait_until(lambda: next(Path("cof/segment-2").glob("rank-0"), None)) / "request.json"
    damaged.write_text("[")
    wait_until(lambda: not damaged.exists())
    assert (profiled(loop.steps(9).finish()), threads) == ([], {"cof-writer"})


def test_a_window_that_the_end_cuts_short_is_kept_and_one_never_begun_is_refused():
    loop = Loop(CofTimer()).steps(2)
    hand_in(1, 50)
    assert [(each.first_step, each.last_step) for each in answers(loop.steps(4, forward=adding).finish())] == [(4, 6)]
    loop = Loop(CofTimer()).steps(2)
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(ask, Path("cof"), None, 3, 60, str)
        wait_until(lambda: loop.timeline.errands)
        loop.finish()
        assert "makes no more steps" in asked.result()[1][0].why_not


def test_a_request_that_is_given_up_is_withdrawn_and_a_closed_folder_is_named(monkeypatch):
    loop = Loop(CofTimer()).steps(2)
    wait_until(lambda: read_segment(Path("cof"), 1).statuses[0].step == 2)
    monkeypatch.setattr(requests, "take", lambda part: None)
    with pytest.raises(CofError, match=r"No profile came within 0.1 s. The job is in other, at step 2"):
        ask(Path("cof"), None, 3, 0.1, str)
    assert not list(Path("cof").rglob("request.json"))

    def read_only(*arguments):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(requests, "put", read_only)  # Modes do not hold for root.
    with pytest.raises(CofError, match=r"cof cannot be written \(Read-only file system\)"):
        ask(Path("cof"), None, 3, None, str)
    loop.finish()


def test_a_job_that_has_ended_or_died_and_bad_input():
    write_segment("ended")
    write_segment("dead", status="unfinished")
    assert "The job has ended" in cof("profile", "ended", status=1).stderr
    assert "The job is dead" in cof("profile", "dead", status=3).stderr
    assert "has no segment 7" in refused(COF, "profile", "ended:7")
    assert "--steps" in refused(COF, "profile", "ended", "--steps", 0)
    assert names_in("ended/segment-1") == ["manifest.json", "rank-0"]


@given(st.lists(st.tuples(st.integers(1, 10**6), st.floats(1e-4, 100)), min_size=2, max_size=4), st.floats(0.5, 30))
def test_no_rank_gets_to_the_shared_step_before_it_has_heard(paces, interval_s):
    statuses = {
        rank: RankStatus("unfinished", done, "other", 0, ranks=len(paces), pace=Pace(done, step_s=step_s))
        for rank, (done, step_s) in enumerate(paces)
    }
    statuses[1].flush_interval_s = interval_s
    first = shared_first_step(Segment(1, Path(), None, statuses, ()), 3)
    # Its status is a flush old, and it looks a flush later. Then it ends a step, and stands by for one.
    assert all(done + 2 * interval_s / step_s + 2 < first for done, step_s in paces)


UNTIL_TOLD = """
import os, sys, time, torch, torch.distributed as dist
from pathlib import Path

dist.init_process_group("gloo")
net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
optimizer, stop = torch.optim.SGD(net.parameters(), 0.01), torch.zeros(1)
while not stop:
    net(torch.ones(4, 8)).sum().backward()
    optimizer.step()
    time.sleep(0.02)
    stop += Path("stop").exists()
    dist.all_reduce(stop)
    while Path("hang").exists():
        time.sleep(0.1)
dist.destroy_process_group()
time.sleep(0.2)
"""


@pytest.mark.slow
def test_all_ranks_of_an_unedited_loop_are_profiled_again_and_again():
    Path("train.py").write_text(UNTIL_TOLD)
    command = [COF, "run", "-p", "time", "--stuck-after", "5", "--", *torchrun(2), "train.py"]
    with subprocess.Popen(command) as job:
        try:
            wait_until(lambda: len(list(Path("cof_runs/latest").glob("*/rank-*/steps.jsonl"))) == 2)
            first = json.loads(cof("profile", "cof_runs/latest", "--steps", 4, "--json").stdout)
            said = cof("profile", "cof_runs/latest").stdout
            Path("hang").touch()
            assert "The job is stuck" in cof("profile", "cof_runs/latest", "--steps", 100, status=3).stderr
        finally:
            Path("stop").touch()
            Path("hang").unlink(missing_ok=True)
    assert job.returncode == 0
    assert [each["last_step"] - each["first_step"] for each in first["ranks"]] == [3, 3]
    assert all(Path(each["trace"]).is_file() for each in first["ranks"])
    assert "segment-1-rank-1-request-2.json.gz" in said
    assert "Operators, by self time, over all ranks" in said
    ops = load_run("cof_runs/latest").table("ops").query("name == 'aten::addmm' and request < 3")
    assert ops[["rank", "request", "calls"]].to_numpy().tolist() == [[0, 1, 4], [0, 2, 3], [1, 1, 4], [1, 2, 3]]
