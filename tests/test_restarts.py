"""The whole job, from records written by hand: which segments continue which, the sums, and the advice."""

import json
import math
import re
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from support.written import START_S, change, energy, write_rows, write_segment

from cofcallbacks import load_run
from cofcallbacks.analysis.job import kept_steps
from cofcallbacks.analysis.saving import best_interval_s
from cofcallbacks.report.page import render_panels
from cofcallbacks.report.run_page import run_page
from cofcallbacks.report.terminal import console, print_summary
from cofcallbacks.store.lineage import Lineage


def leg(at_s, before, last, saves=(), save_s=0.5, variables=None, framework="lightning", record="cof", **status):
    """Starts up for 2 s, and does the steps after `before` at 0.1 s each."""
    spans = [{"name": "startup", "step": 0, "duration_s": 2.0}]
    spans += [{"name": "checkpoint", "step": step, "duration_s": save_s} for step in saves]
    manifest = {"start_s": START_S + at_s, "framework": framework, "environment": {"variables": variables or {}}}
    status = {"step": last} | status
    return write_segment(record, last - before, 1, spans, 2, lambda n: {"step": before + n}, manifest, **status)


def killed(*args, **more):
    return leg(*args, status="unfinished", **more)


def slurm(restarts, job="7"):
    return {"SLURM_JOB_ID": job} | ({"SLURM_RESTART_COUNT": str(restarts)} if restarts else {})


def numbers(segment=None):
    lineage = Lineage(Path("cof"))
    return [each.number for each in lineage.job_of(segment or len(list(Path("cof").glob("segment-*"))))]


def three_legs(**more):
    killed(0, 0, 130, [50, 100], **more)  # 16 s
    killed(26, 100, 290, [150, 200, 250, 280], **more)  # 23 s
    leg(69, 280, 330, [330], **more)  # 7.5 s


def test_a_job_that_was_resumed_twice():
    three_legs()
    job = load_run("cof").summary["job"]
    assert [job[key] for key in ("steps", "restarts", "redone_steps")] == [330, 2, 40]
    assert [job[key] for key in ("wall_s", "down_s", "goodput")] == approx([76.5, 30, 33 / 76.5])
    parts_s = {"kept_steps": 33, "redone_steps": 4, "startup": 6, "checkpoint": 3.5, "validation": 0, "other": 0}
    assert job["time_s"] == approx(parts_s | {"down": 30}, abs=1e-4)
    listed = [(each["first_step"], each["last_step"], each["redone_steps"]) for each in job["segments"]]
    assert listed == [(1, 130, 30), (101, 290, 10), (281, 330, 0)]
    assert load_run("cof:1").summary["job"]["goodput"] == approx(job["goodput"])


def test_a_single_segment_is_a_job_and_an_evaluation_is_none():
    write_segment(ranks=2, spans=[{"name": "validation", "duration_s": 0.5}])
    write_segment(steps=0, manifest={"stage": "test"})
    job = load_run("cof").summary["job"]
    assert [job[key] for key in ("restarts", "down_s", "redone_steps", "steps")] == [0, 0, 0, 20]
    assert (job["wall_s"], job["goodput"]) == approx((2.5, 0.8))
    assert load_run("cof:2").summary["job"] is None


def test_folds_in_one_slurm_job_are_no_restarts():
    killed(0, 0, 20, variables=slurm(0))
    for fold in (1, 2):
        leg(10 * fold, 0, 20, variables=slurm(1))
    killed(30, 0, 20, variables=slurm(0, "8"))
    leg(40, 0, 20, variables=slurm(1, "9"))
    assert [numbers(segment) for segment in range(1, 6)] == [[1, 2], [1, 2], [3], [4], [5]]


@pytest.mark.parametrize(
    "names", [("SLURM_JOB_ID", "SLURM_RESTART_COUNT"), ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")]
)
def test_restarts_that_died_at_once_or_began_again(names):
    killed(0, 0, 30, variables=dict(zip(names, "70", strict=True)))
    killed(10, 0, 0, variables=dict(zip(names, "71", strict=True)), phase="startup", elapsed_s=3.0)
    assert load_run("cof").summary["job"]["restarts"] == 1
    leg(20, 0, 50, variables=dict(zip(names, "72", strict=True)))
    job = load_run("cof").summary["job"]
    assert (job["restarts"], job["redone_steps"], job["time_s"]["startup"]) == (2, 30, approx(7))
    assert (job["down_s"], job["goodput"]) == approx((12, 5 / 27))


def test_a_second_experiment_from_one_checkpoint_is_no_restart_of_the_first():
    leg(0, 0, 100, [100])
    leg(20, 100, 150)
    killed(40, 100, 120)
    leg(60, 100, 150)
    leg(80, 0, 150)
    assert [numbers(segment) for segment in (2, 4, 5)] == [[1, 2], [1, 3, 4], [5]]


def test_steps_that_were_never_written_count():
    killed(0, 0, 90, step=96, elapsed_s=11.5)
    leg(20, 100, 120)
    job = load_run("cof").summary["job"]
    assert (job["steps"], job["redone_steps"], job["time_s"]["kept_steps"], job["down_s"]) == approx((120, 0, 12, 8))
    shutil.rmtree("cof")
    killed(0, 0, 90, [80], step=96, elapsed_s=12.0)
    leg(20, 80, 120)
    job = load_run("cof").summary["job"]
    assert (job["redone_steps"], job["time_s"]["redone_steps"]) == approx((15, 1.5))


def test_what_cannot_be_known_is_null_with_a_reason():
    def lacking():
        summary = load_run("cof").summary
        nulls = {key: summary["unmeasured"][f"job.{key}"] for key, value in summary["job"].items() if value is None}
        shutil.rmtree("cof")
        return summary["job"], nulls

    leg(0, 280, 330)
    job, nulls = lacking()
    assert job["steps"] == 330 and "not found" in nulls["goodput"] == nulls["restarts"] == nulls["wall_s"]
    three_legs()
    write_rows("cof/segment-1/rank-0/steps.jsonl", [{"step": step, "step_s": 0.1} for step in (1, 130)])
    job, nulls = lacking()
    assert (job["redone_steps"], job["wall_s"], nulls["goodput"]) == (40, approx(76.5), "the record is incomplete")
    three_legs()
    change("cof/segment-2/manifest.json", start_s=START_S - 100)
    job, nulls = lacking()
    assert job["redone_steps"] == 40 and "clocks differ" in nulls["down_s"] == nulls["goodput"]


def test_energy_is_summed_only_where_every_segment_has_it():
    facts = {"energy": {"devices": ["GPU-a"]}}
    killed(0, 0, 30, [20], save_s=1.0, tables=energy(6), facts=facts)
    leg(10, 20, 40, tables=energy(4), facts=facts)
    assert load_run("cof").summary["job"]["energy_j"] == 3000
    write_rows("cof/segment-1/rank-0/energy.jsonl", energy(2)["energy"])
    summary = load_run("cof").summary
    assert (summary["job"]["energy_j"], "another" in summary["unmeasured"]["job.energy_j"]) == (None, True)


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(1, 25), st.integers(0, 3)), min_size=1, max_size=5))
def test_each_step_is_kept_once(starts):
    """Each start goes back to one of the last checkpoints, does some steps, and fails."""
    with tempfile.TemporaryDirectory() as record:
        saved, done = [0], 0
        for count, (steps, back) in enumerate(starts):
            saved = saved[: max(1, len(saved) - back)]
            before, done = saved[-1], saved[-1] + steps
            saves = [step for step in range(before + 1, done + 1) if step % 5 == 0]
            leg(100 * count, before, done, saves, variables=slurm(count), record=record, status="failed")
            saved += saves
        legs = Lineage(Path(record)).job_of(len(starts))
        kept, unrecorded = kept_steps(legs)
        steps = [each.job_steps_before + 1 + at for each, count in zip(legs, kept, strict=True) for at in range(count)]
        assert (len(legs), unrecorded, steps) == (len(starts), 0, list(range(1, done + 1)))


@given(st.floats(0.01, 600), st.floats(600, 1e6))
def test_the_interval_is_the_best_one_when_failures_come_at_random(checkpoint_s, between_s):
    def slowdown(interval_s):
        return between_s * math.expm1((interval_s + checkpoint_s) / between_s) / interval_s

    best_s = best_interval_s(checkpoint_s, between_s)
    assert slowdown(best_s) <= min(slowdown(0.9 * best_s), slowdown(1.1 * best_s))


def advice():
    found = [finding for finding in load_run("cof").summary["findings"] if finding["kind"] == "restarts"]
    shutil.rmtree("cof")
    return found[0] if found else None


@pytest.mark.parametrize(
    ("framework", "setting", "word"),
    [
        ("lightning", "every_n_train_steps", "ckpt_path"),
        ("transformers", "save_steps", "resume_from"),
        ("torch", None, "optimizer"),
    ],
)
def test_a_job_that_saves_too_seldom_or_never(framework, setting, word):
    killed(0, 0, 1900, [1000], framework=framework)
    killed(200, 1000, 2900, [2000], framework=framework)
    leg(400, 2000, 3000, [3000], framework=framework)
    finding = advice()
    # The root of 2 x 0.5 s x 241 s is 15.5 s, less a third of a second.
    assert finding["change"] == (setting and {"setting": setting, "now": 1000, "proposed": 150})
    assert "failed 2 times" in finding["evidence"] and "1,800 steps" in finding["evidence"]
    assert (
        finding["advice"].startswith("Save every 150 steps, about every 15.00 s")
        and (setting or "") in finding["advice"]
    )
    assert finding["steady_speedup"] == approx(502.5 / (502.5 - 156.5), abs=0.01)
    killed(0, 0, 500, variables=slurm(0), framework=framework)
    leg(60, 0, 600, variables=slurm(1), framework=framework)
    assert word in advice()["advice"]


def test_saving_too_often_is_one_finding_and_saving_well_is_none():
    killed(0, 0, 1005, range(10, 1001, 10))
    leg(160, 1000, 2000, range(1010, 2001, 10))
    assert [(each["kind"], each["change"]["proposed"]) for each in load_run("cof").summary["findings"]] == [
        ("restarts", 170)
    ]
    shutil.rmtree("cof")
    killed(0, 0, 1100, range(150, 1101, 150))
    leg(120, 1050, 2000, range(1200, 2001, 150))
    assert advice() is None


def printed(capsys, **options):
    out = console()
    out.width = 80
    print_summary(out, load_run("cof").summary, Path("cof"), **options)
    return " ".join(capsys.readouterr().out.split())


def test_the_job_is_shown_only_after_a_restart(capsys):
    three_legs()
    line = "330 steps in 76.50 s, 2 restarts, 30.00 s down, 40 steps redone, goodput 43%"
    assert line in printed(capsys, short=True)
    text = printed(capsys)
    assert line in text and "kept steps 33.00 s 43.1%" in text
    assert re.search(r"2 \S+ \S+ 10.00 s 23.00 s 101-290 10 killed", text)
    assert line in render_panels(run_page(load_run("cof")))
    json.dumps(load_run("cof").summary["job"], allow_nan=False)
    leg(100, 0, 20)
    assert "job" not in printed(capsys).partition("Not measured")[0]
