"""The record outlives a disk that fails, hangs or is wiped, and its ranks go easy on a shared one."""

import errno
import json
import os
import shutil
import threading
import time
from pathlib import Path

import pytest
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from support.commands import python, scalars, wait_until
from support.records import Loop

from cofcallbacks import CofTimer, load_run
from cofcallbacks.recording.rendezvous import Rendezvous
from cofcallbacks.store import writer
from cofcallbacks.store.writer import Place

STATUS = Path("cof/segment-1/rank-0/status.json")


def until_step(step):
    wait_until(lambda: STATUS.exists() and json.loads(STATUS.read_text())["step"] == step, 20)


def test_writing_goes_on_once_a_full_disk_is_freed():
    """The kernel cuts a write short at the limit on a file's size, as it does on a full disk."""
    done = python("""
import os, resource, time
del os.environ["COF_STRICT"]
from cofcallbacks import CofTimer
from support.commands import wait_until
from support.records import Loop
loop = Loop(CofTimer(), sinks=[], logging_steps=1)
resource.setrlimit(resource.RLIMIT_FSIZE, (5000, -1))
loop.steps(500, forward=0.01)
steps = "cof/segment-1/rank-0/steps.jsonl"
wait_until(lambda: os.path.exists(steps) and os.path.getsize(steps) == 5000)
time.sleep(0.7)
resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
loop.steps(500, forward=0.01).recording.close()
""")
    record = load_run(".")
    assert record.table("steps")["step"].tolist() == list(range(1, 1001))
    assert (record.summary["complete"], "record" in record.summary["unmeasured"]) == (True, False)
    assert len(scalars("cof")["cof_time/step_ms"]) == 1000
    assert done.stderr.count(os.strerror(errno.EFBIG)) == 1


@given(st.lists(st.tuples(st.binary(min_size=1, max_size=20), st.none() | st.integers(0, 30)), max_size=8))
def test_a_file_gets_each_byte_once_wherever_its_writes_are_cut(tmp_path_factory, writes):
    path, tail = tmp_path_factory.mktemp("tail") / "file", writer._Tail()

    class Failing:
        def __init__(self, kept_bytes):
            self.kept_bytes = kept_bytes

        def open(self, mode):
            self.file = path.open(mode)
            self.tell, self.truncate = self.file.tell, self.file.truncate
            return self

        def __enter__(self):
            return self

        def __exit__(self, *error):
            self.file.close()

        def write(self, data):
            self.file.write(data[: self.kept_bytes])
            raise OSError(errno.EIO, "cut")

    for data, kept_bytes in writes:
        tail.waiting += data
        if kept_bytes is None:
            tail.append_to(path)
        else:
            with pytest.raises(OSError, match="cut"):
                tail.append_to(Failing(kept_bytes))
    tail.append_to(path)
    assert path.read_bytes() == b"".join(data for data, _ in writes)


def test_a_folder_that_cannot_be_made_at_first_gets_the_whole_run(lenient, caplog):
    Path("cof").write_text("in the way")
    loop = Loop().steps(10, forward=0.01)
    wait_until(lambda: caplog.messages)
    Path("cof").unlink()
    summary = loop.steps(10, forward=0.01).finish().summary
    assert (summary["steps"], summary["complete"], len(caplog.messages)) == (20, True, 1)


def test_a_folder_deleted_in_mid_run_gets_the_rest_and_says_that_it_is_a_part(lenient):
    loop = Loop(CofTimer()).steps(10, forward=0.01)
    until_step(10)
    Path("cof").rename("gone")
    shutil.rmtree("gone")
    record = loop.steps(10, forward=0.01).finish()
    assert record.table("steps")["step"].tolist() == list(range(10, 21))
    assert [record.summary[key] for key in ("complete", "samples", "framework")] == [False, None, "lightning"]


def test_a_hanging_disk_holds_up_no_step_and_its_backlog_is_bounded(lenient, monkeypatch):
    loop, answers, plain_open = Loop(CofTimer(), sinks=[]), threading.Event(), Path.open
    hanging = threading.Event()

    def hang(*args, **kwargs):
        assert threading.current_thread() is not threading.main_thread() or answers.is_set()
        hanging.set()
        answers.wait()
        return plain_open(*args, **kwargs)

    monkeypatch.setattr(writer, "_BACKLOG_ROWS_MOST", 300)
    monkeypatch.setattr(Path, "open", hang)
    try:
        hanging.wait()
        loop.steps(1000, forward=0.01)
    finally:
        answers.set()
    record = loop.finish()
    # The tables share the backlog, and `host` gets its rows by the real clock.
    kept, others = list(record.table("steps")["step"]), len(record.table("spans")) + len(record.table("host"))
    assert kept == list(range(1, len(kept) + 1))
    assert 300 - others <= len(kept) < 300
    assert (record.summary["complete"], record.summary["samples"]) == (False, None)


@pytest.fixture
def two_ranks(monkeypatch):
    """Both in this process, with a real store."""
    store = dist.HashStore()
    monkeypatch.setattr(dist.distributed_c10d, "_get_default_store", lambda: store)

    def start(rank):
        return Loop(CofTimer(), rank=rank, ranks=2, data_ranks=2, record="cof" if rank == 0 else "elsewhere")

    return start


def test_a_rank_trains_and_records_however_late_rank_0_is(two_ranks):
    second = two_ranks(1).steps(5, forward=0.01)
    first = two_ranks(0).steps(10, forward=0.01)
    second.steps(5, forward=0.01).recording.close()
    summary = first.finish().summary
    assert [summary[key] for key in ("status", "complete", "samples")] == ["completed", True, 80]


def test_a_rank_whose_rank_0_never_comes_ends_with_one_warning(two_ranks, lenient, caplog):
    two_ranks(1).steps(5).recording.close()
    assert ["rank 0 named no folder" in message for message in caplog.messages] == [True]


def test_512_ranks_make_few_calls(monkeypatch):
    monkeypatch.setattr(dist.distributed_c10d, "_get_default_store", dist.HashStore)
    monkeypatch.setattr(Rendezvous, "locate", lambda self: Place(Path("cof").absolute(), 1, 7))
    loop, calls, status = Loop(CofTimer(), ranks=512, rank=7), [], Path("cof/segment-1/rank-7/status.json")
    wait_until(status.exists)
    for name in ("open", "mkdir", "replace", "unlink", "stat"):
        plain = getattr(Path, name)
        monkeypatch.setattr(Path, name, lambda *a, plain=plain, **k: (calls.append(plain), plain(*a, **k))[1])
    loop.steps(10)
    time.sleep(1.2)
    assert calls == []
    loop.recording.close()
    assert [call.__name__ for call in calls] == ["open"] * 4 + ["replace"]  # Steps, spans, host, and the status.
    assert json.loads(status.read_text())["flush_interval_s"] == 16
