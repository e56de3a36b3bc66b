"""What is said of a run is about what the user ran: the latest failure, its cause, and all of its time."""

import json
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from pytest import approx
from rich.console import Console
from support import planted
from support.commands import SCRIPT, cof, run
from support.written import START_S, beat, change, failure, write_segment

from cofcallbacks import CofTimer, load_run
from cofcallbacks.analysis.comparison import compare
from cofcallbacks.errors import InputError
from cofcallbacks.report.page import render_panels
from cofcallbacks.report.run_page import run_page
from cofcallbacks.report.terminal import print_summary

RESET = "RuntimeError: [gloo/transport/tcp/pair.cc:537] Read error [127.0.0.1]:29904: Connection reset by peer."
NCCL = "DistBackendError: NCCL error: remote process exited or there was a network error\nncclRemoteError: A call"


def terminal(path="cof"):
    out, record = Console(width=200, markup=False), load_run(path)
    with out.capture() as said:
        print_summary(out, record.summary, record.path)
    return said.get()


def page(path="cof"):
    return render_panels(run_page(load_run(path)))


def divide_by_zero(call):
    return call / 0


@pytest.mark.trainer
def test_a_rerun_that_dies_in_its_first_step_leads(framework):
    planted.train(framework, [CofTimer()])
    with pytest.raises(ZeroDivisionError):
        planted.train(framework, [CofTimer()], planted.Plant(actions={"forward": divide_by_zero}))
    said = terminal(".")
    assert said.startswith("Later, in segment 2 (fit): failed on rank 0, at step 1, in forward: ZeroDivisionError")
    assert ("in divide_by_zero" in said, "No findings" in said + page(".")) == (True, False)
    summary = load_run(".").summary
    assert (summary["status"], summary["segment"], summary["failure"]) == ("completed", 1, None)
    assert [summary["later_failure"][key] for key in ("segment", "step", "phase")] == [2, 1, "forward"]


def test_a_test_that_raises_after_the_fit_leads_with_its_text():
    launcher = write_segment() / "launcher"
    launcher.mkdir()
    (launcher / "status.json").write_text(json.dumps({"status": "failed", "error": "the command exited with status 1"}))
    write_segment(steps=0, manifest={"stage": "test"}, status="failed", failure=failure("KeyError: 'y'", 0, "test"))
    write_segment(steps=0, manifest={"stage": "predict"})
    lead = "Later, in segment 2 (test): failed on rank 0, at step 0, in test"
    assert terminal().startswith(f"{lead}: KeyError: 'y'")
    assert 0 < page().find(lead) < page().find("the command exited with status 1")


def test_a_rerun_that_was_killed_is_told_from_one_that_has_just_begun():
    write_segment()
    status = write_segment(steps=0, status="unfinished", step=1, phase="data") / "rank-0/status.json"
    assert terminal().startswith("Later, in segment 2 (fit): failed on rank 0, last seen at step 1, in data: It stop")
    change(status, time_s=time.time(), beat=beat())
    assert terminal().startswith("Segment 2 is still running.")
    assert load_run("cof").summary["later_failure"] is None


@pytest.mark.parametrize(
    ("facts", "is_said"),
    [
        ({}, True),
        ({"status": "failed", "failure": failure("KeyError")}, False),
        ({"status": "interrupted", "failure": failure("KeyboardInterrupt")}, False),
        ({"status": "unfinished"}, False),
        ({"status": "unfinished", "beat": beat()}, True),
        ({"status": "unfinished", "beat": beat(wait=1)}, False),
        ({"status": "unfinished", "beat": None}, False),
        ({"rows": {"steps": 21}}, False),
    ],
    ids=["completed", "failed", "interrupted", "killed", "running", "hanging", "no heartbeat", "incomplete"],
)
def test_no_findings_is_said_only_of_a_whole_record_of_a_run_that_goes_well(facts, is_said):
    write_segment(**facts, **{"time_s": time.time()} if "beat" in facts else {})
    assert {each["kind"] for each in load_run("cof").summary["findings"]} <= {"hang"}
    assert ("No findings" in terminal(), "No findings" in page()) == (is_said, is_said)


def test_an_incomplete_record_is_not_shown_as_completed_alone():
    write_segment(rows={"steps": 1000})
    assert terminal().splitlines()[:2] == [
        "Missing from the record: rank 0 has 20 of its 1,000 rows of steps.",
        "cofcallbacks: completed (incomplete record), 2.00 s, 1,000 steps, 1 rank",
    ]
    assert '"status incomplete"' in page()


def test_calls_that_share_a_segment_are_not_shown_as_one():
    write_segment(steps=0, manifest={"stage": "predict"}, spans=[{"name": "predict", "duration_s": 3}], calls=500)
    assert terminal().startswith("cofcallbacks: completed, 3.00 s, predict, 500 calls, 1 rank")


def raised(error, after_s, status="failed"):
    return {"status": status, "failure": failure(error, time_s=START_S + after_s)}


def silent(after_s):
    return {"status": "unfinished", "time_s": START_S + after_s}


@pytest.mark.parametrize(
    ("ranks", "blamed", "text"),
    [
        ([raised(RESET, 2), silent(1.8)], 1, "Rank 1 stopped without raising an error"),
        ([raised(NCCL, 60), silent(60), silent(2)], 2, "Rank 0 then got DistBackendError"),
        ([raised("SIGTERM", 1.9, "interrupted"), silent(1.8), raised(RESET, 2)], 1, "Rank 2 then got RuntimeError"),
        ([raised("SIGTERM", 30, "interrupted"), silent(2)], 1, "Rank 0 then got SIGTERM"),
        ([raised(RESET, 2), silent(1.8), silent(1.9)], None, "One of the ranks 1, 2 stopped"),
        ([raised(RESET, 2), raised("KeyError", 3)], 1, "KeyError"),
        ([raised("ConnectionResetError: Connection reset by peer", 2), silent(1.8)], 0, "ConnectionResetError"),
        ([raised("KeyboardInterrupt", 2, "interrupted"), silent(1.8)], 0, "KeyboardInterrupt"),
        ([raised(RESET, 2), silent(100)], 0, "Connection reset"),
        ([{"status": "failed"}, silent(1.8)], None, "Rank 0 raised an error, whose text was not recorded"),
    ],
)
def test_the_rank_that_went_first_is_named(ranks, blamed, text):
    folder = write_segment(ranks=len(ranks))
    for rank, facts in enumerate(ranks):
        change(folder / f"rank-{rank}/status.json", **facts)
    found = load_run("cof").summary["failure"]
    assert (found["rank"], text in found["error"]) == (blamed, True)


@pytest.mark.slow
def test_a_rank_that_is_really_killed_is_named():
    """No launcher, whose SIGTERM would race with rank 0's error."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = {"MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    options = json.dumps({"strategy": "ddp", "devices": 2, "batches": 60})
    command = (*SCRIPT, "lightning", "--callbacks", "CofTimer", "--forward_s", 0.1, "--steps", 30, "--options", options)

    def start(rank):
        env = job | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
        return run(*command, "--fault", "SIGKILL", "forward", 15, 1, env=env, status=None).returncode

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(start, range(2))) == [1, -signal.SIGKILL]
    assert terminal(".").startswith("Failed on rank 1")


def test_a_segment_is_named_after_a_colon():
    write_segment(steps=10)
    write_segment(steps=20)
    write_segment("at-12:1", steps=30)
    Path("at-12").mkdir()
    assert [load_run(name).summary["steps"] for name in ("cof:1", "cof:2", "cof", "at-12:1")] == [10, 20, 20, 30]
    assert len(load_run("cof:all").table("steps")) == 30
    with pytest.raises(InputError, match="has no segment 3"):
        load_run("cof:3")
    with pytest.raises(InputError, match="Give one"):
        load_run("cof:1", segment=2)
    assert json.loads(cof("sql", "cof:1", "SELECT count(*) AS n FROM steps", "--json").stdout) == [{"n": 10}]
    assert [each["steps"] for each in json.loads(cof("compare", "cof:1", "cof:2", "--json").stdout)["runs"]] == [10, 20]


def validated(name, steps, every, seconds, **span):
    spans = [{"name": "validation", "step": at, "duration_s": seconds, **span} for at in range(every, steps + 1, every)]
    write_segment(name, steps, spans=[{"name": "startup", "step": 0, "duration_s": 1.0}, *spans])
    return load_run(name)


def test_slower_validation_is_seen_and_gated():
    validated("base", 30, 10, 0.2)
    validated("slow", 30, 10, 4.8)
    done = cof("compare", "base", "slow", "--max-slowdown", 5, status=3)
    verdict = "B is 75.0% slower than A overall. For the same work it spends 13.80 s more outside steps, most of that"
    assert f"{verdict} in validation." in done.stdout
    assert ("no different" in done.stdout, "slower overall" in done.stderr) == (False, True)


def test_a_runs_length_and_our_own_cost_make_no_difference_outside_steps():
    base, longer = validated("base", 20, 10, 2.0), validated("longer", 200, 10, 2.0)
    profiled = validated("profiled", 20, 10, 5.0, own_s=3.0)
    for first, second in [(base, longer), (longer, base), (base, profiled)]:
        judged = compare([first, second])["runs"][1]
        assert (judged["outside_extra_s"], judged["outside_phase"]) == (approx(0), None)
    assert compare([validated("rare", 200, 50, 2.0), longer])["runs"][1]["overall_ratio"] == approx(29 / 61)


def test_the_gate_passes_no_part_for_the_whole():
    write_segment("base")
    write_segment("cut", rows={"steps": 40})
    write_segment("rerun")
    write_segment("rerun", steps=0, status="failed", failure=failure("KeyError"))
    done = cof("compare", "base", "cut", "rerun", "rerun:1", "--max-slowdown", 5, status=1)
    assert [line.rpartition("/")[2] for line in done.stderr.splitlines()] == [
        "cut has an incomplete record (rank 0 has 20 of its 40 rows of steps).",
        "rerun:1 went wrong later, in segment 2 (KeyError).",
    ]
    assert "B is known only in part" in done.stdout
