"""Running, stuck or dead, as read on another machine, by another clock, or from a copy."""

import shutil
import time
from pathlib import Path

import pytest
from support import written
from support.background import in_the_background
from support.written import write_segment

from cofcallbacks import load_run
from cofcallbacks.analysis.live import is_alive
from cofcallbacks.report import content
from cofcallbacks.store import paths, silence

DAY_S = 86_400


@pytest.fixture(autouse=True)
def listens_briefly(monkeypatch):
    monkeypatch.setattr(silence, "_LISTEN_S", 0.2)


def job(ranks=1):
    return write_segment(ranks=ranks, status="unfinished", phase="data").absolute()


def beat(folder, rank=0, off_s=0.0, step=20, **more):
    part = folder / f"rank-{rank}"
    heartbeat = written.beat(inode=part.stat().st_ino, **more)
    status = paths.read_json(part / "status.json") | {"time_s": time.time() + off_s, "step": step, "beat": heartbeat}
    paths.write_json(part / "status.json", status)


def states(record="cof"):
    summary = load_run(record).summary
    return summary["live"], [(rank["rank"], rank["state"]) for rank in summary["now"]]


@pytest.mark.parametrize("off_s", [-400 * DAY_S, -100, 100, DAY_S])
def test_a_clock_that_is_off_changes_nothing(off_s, monkeypatch):
    folder = job()
    beat(folder, off_s=off_s)
    assert states() == ("dead", [(0, "dead")])
    monkeypatch.setattr(silence, "_LISTEN_S", 60)
    beat(folder, off_s=off_s)
    with in_the_background(lambda: beat(folder, off_s=off_s), 0.02):
        assert states() == ("running", [(0, "running")])
        assert load_run("cof").summary["now"][0] | {"silent_s": 0} == {
            "rank": 0,
            "host": "node7",
            "pid": 4242,
            "step": 20,
            "phase": "data",
            "since_s": 1.0,
            "state": "running",
            "silent_s": 0,
        }


def test_ranks_whose_clocks_differ_are_all_alive(monkeypatch):
    monkeypatch.setattr(silence, "_LISTEN_S", 60)
    folder = job(ranks=2)

    def both():
        beat(folder, 0, off_s=-500)
        beat(folder, 1, off_s=500)

    both()
    with in_the_background(both, 0.02):
        assert states() == ("running", [(0, "running"), (1, "running")])


def test_a_fresh_copy_of_an_old_record_is_dead():
    beat(job(), off_s=-100)
    shutil.copytree("cof", "copy", copy_function=shutil.copy)
    assert states("copy") == ("dead", [(0, "dead")])
    assert Path("copy/segment-1/rank-0/status.json").stat().st_mtime > time.time() - 100


def test_a_copy_that_gets_no_more_heartbeats_is_never_stuck():
    beat(job(), off_s=-4, limit_s=2.0)
    shutil.copytree("cof", "copy")
    assert states("copy")[0] in ("running", "dead")


def test_an_overdue_rank_is_stuck_unless_the_one_that_it_may_wait_for_is_in_time():
    folder = job(ranks=2)
    overdue = {"idle_s": 50.0, "wait": 1, "doing": "collective"}
    for other, mine, expected in [
        ({"limit_s": 600.0, "idle_s": 50.0}, overdue, ("running", [(0, "running"), (1, "waiting")])),
        ({"step": 22}, overdue, ("stuck", [(1, "stuck"), (0, "running")])),
        ({}, overdue | {"doing": "loader"}, ("stuck", [(1, "stuck"), (0, "running")])),
        (overdue, overdue, ("stuck", [(0, "stuck"), (1, "stuck")])),
    ]:
        beat(folder, 0, **other)
        beat(folder, 1, **mine)
        assert states() == expected


def test_of_several_records_the_one_that_is_alive_is_watched():
    write_segment("logs/version_0/cof")
    beat(write_segment("logs/version_1/cof", status="unfinished").absolute())
    assert paths.find_record(Path("logs"), prefer=is_alive) == Path("logs/version_1/cof")


def test_a_later_segment_that_is_stuck_is_said_first():
    write_segment()
    beat(write_segment(steps=0, status="unfinished").absolute(), step=1, wait=1, doing="loader")
    summary = load_run("cof").summary
    assert (summary["segment"], summary["live"], summary["later_live"]) == (1, None, "stuck")
    assert content.later_note(summary).startswith("Segment 2 is stuck")
