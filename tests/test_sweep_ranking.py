"""A ranking is of whole runs, undisturbed, and outlives what goes wrong around it."""

import json
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from support.commands import COF_SWEEP, ROOT, cof, files_holding, run, wait_until, write_json
from support.sweeps import calls, grid, modes, recording, run_dir, statuses, summary

from cofcallbacks.analysis.ranking import Candidate, rank

MIB = 2**20
BY_SPEED = {"name": "samples_per_s", "goal": None}

FOLDS = """
def fold(steps, seconds, score, peak):
    samples = [{"step": 1, "start_s": 0, "ma_bytes": 1, "mm_bytes": 1, "mr_bytes": 1, "rss_bytes": 1}]
    memory = {"peak_bytes": peak, "inherited_peak_bytes": 900}
    row = lambda step: {"forward_s": seconds, "backward_s": 0}
    train(steps, row=row, tables={"memory": samples}, facts={"memory": memory})
    train(0, spans=[{"name": "test", "duration_s": 9}], manifest={"stage": "test"}, step=0, metrics={"score": score})

if mode == "retried":
    train(3, status="oom")
if mode == "caught":
    train(3, status="failed")
fold(25, 1.0 if mode == "slow at first" else 0.2, 0.5, 1000)
fold(45, 0.1 if mode == "slow at first" else 0.2, 0.9, None)
"""


def test_a_script_is_ranked_on_all_its_trainings():
    run(COF_SWEEP, recording(FOLDS, {"mode": ["slow at first", "retried", "caught"]}), status=None)
    steady, uneven, caught = summary()
    assert (steady["mode"], float(steady["samples_per_s"])) == ("retried", approx(20))
    # After five steps of warm-up each: 20 steps of 1 s and 40 of 0.1 s.
    assert {name: float(uneven[name]) for name in ("samples_per_s", "step_s", "wall_s", "score")} == approx(
        {"samples_per_s": 240 / 24, "step_s": 24 / 60, "wall_s": 29.5, "score": 0.7}
    )
    assert (uneven["peak_memory_bytes"], caught["status"]) == ("1000", "failed")
    query = "SELECT count(*) AS steps FROM steps JOIN runs USING (run) WHERE mode = 'retried'"
    assert json.loads(cof("sql", "cof_sweeps/grid", query, "--json").stdout) == [{"steps": 70}]


@pytest.mark.slow
@pytest.mark.trainer
def test_the_folds_of_a_real_trainer_all_count(framework):
    Path("job.py").write_text(f"""
import sys
sys.path.insert(0, {str(ROOT / "tests")!r})
from support import planted
for steps, forward_s in ((5, 0.5), (10, 0.0)):
    planted.train({framework!r}, [], planted.Plant(forward=forward_s), steps)
""")
    run(COF_SWEEP, grid({"mode": "a"}))
    (row,) = summary()
    query = "SELECT avg(step_s) AS step_s, count(*) AS steps FROM steps WHERE step > segment"
    (steady,) = json.loads(cof("sql", "cof_sweeps/grid", query, "--json").stdout)
    assert (steady["steps"], float(row["step_s"])) == (12, approx(steady["step_s"]))
    assert float(row["samples_per_s"]) == approx(4 / steady["step_s"])
    assert float(row["step_s"]) > 4 * 0.5 / 12


def test_damage_to_some_runs_costs_only_those():
    def halve(file):
        file.write_text("".join(file.read_text().splitlines(keepends=True)[:10]))

    damages = {
        "status": lambda run: (run / "segment-2/rank-0/status.json").write_text(""),
        "segment": lambda run: shutil.rmtree(run / "segment-2"),
        "rank": lambda run: shutil.rmtree(run / "segment-1/rank-0"),
        "rows": lambda run: halve(run / "segment-1/rank-0/steps.jsonl"),
        "result": lambda run: (run / "result.json").write_text("\0" * 9),
        "no result": lambda run: (run / "result.json").write_text("{}"),
    }
    run(COF_SWEEP, recording("train(); train()", {"mode": ["fine", *damages]}))
    for mode, damage in damages.items():
        damage(run_dir(mode))
    assert "Incomplete runs are left out" in run(COF_SWEEP, "--summary", "cof_sweeps/grid").stdout
    assert [(row["status"], row["rank"], row["samples_per_s"][:4]) for row in summary()][1:] == [
        ("incomplete", "", "")
    ] * 6
    assert (summary()[0]["rank"], float(summary()[0]["samples_per_s"])) == ("1", approx(40))
    counted = cof("sql", "cof_sweeps/grid", "SELECT count(samples_per_s) AS n FROM runs", "--json")
    assert json.loads(counted.stdout) == [{"n": 1}]
    run(COF_SWEEP, "grid.json")
    assert modes()[7:] == list(damages)
    assert [float(row["wall_s"]) for row in summary()] == approx([4] * 7)


def test_a_sweep_outlives_the_reader_of_its_output():
    command = [COF_SWEEP, grid({"mode": ["wait", "b", "c"]})]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as launcher:
        wait_until(calls)
        launcher.stdout.close()
        Path("mended").touch()
    assert (launcher.returncode, statuses()) == (0, dict.fromkeys(["wait", "b", "c"], "completed"))


def test_a_templates_credentials_are_private_while_it_runs_and_masked_after():
    Path("t.sh").write_text(
        'export HF_TOKEN="open-sesame"\n%BS\nstat -c %a "$0" > mode\necho "it is $HF_TOKEN" | tee seen\nexit 1'
    )
    done = run(COF_SWEEP, "-f", write_json("c.json", [{"BS": 1}]), "-T", "t.sh", status=1)
    assert (Path("mode").read_text(), Path("seen").read_text()) == ("600\n", "it is open-sesame\n")
    (log,) = files_holding("cof_sweeps", "sesame")
    assert (log.name, stat.S_IMODE(log.stat().st_mode)) == ("log.txt", 0o600)
    assert "it is ***" in done.stderr


# Spins until it has had 0.6 s of one CPU, so it takes longer, and waits more, the busier that CPU is.
SPINNING = """
os.sched_setaffinity(0, {int(args["cpu"])})
while time.process_time() < 0.6:
    pass
"""


@pytest.mark.slow
def test_runs_beside_other_work_are_marked_and_run_again_within_bounds():
    cpu = min(os.sched_getaffinity(0))
    recording(SPINNING, {"mode": "a", "cpu": cpu}, metric={"name": "duration_s"})
    spin = f"import os\nos.sched_setaffinity(0, {{{cpu}}})\nprint(flush=True)\nwhile True: pass"
    with subprocess.Popen([sys.executable, "-c", spin], stdout=subprocess.PIPE) as other:
        try:
            other.stdout.readline()
            done = run(COF_SWEEP, "grid.json", env={"COF_SWEEP_BUSY_LIMIT": "0.1"})
        finally:
            other.kill()
    assert (modes(), summary()[0]["disturbed"]) == (["a"] * 3, "True")
    assert "completed, disturbed" in done.stdout


def disturb(mode, share):
    file = run_dir(mode) / "result.json"
    write_json(file, json.loads(file.read_text()) | {"lost_share": share})


@pytest.mark.slow
def test_a_disturbed_run_wins_no_mark_and_yields_to_a_quieter_start():
    body = "train(row=lambda step: {'samples': 4 if Path('mended').exists() else 1})"
    sweep = (COF_SWEEP, recording(body, {"mode": ["a", "b"]}), "--busy-limit", "0.98")
    run(*sweep)
    disturb("a", 0.99)
    run(*sweep)
    assert {row["mode"]: (row["disturbed"], row["pareto"]) for row in summary()} == {
        "a": ("True", "False"),
        "b": ("False", "True"),
    }
    Path("mended").touch()
    run(*sweep, "--retry-failed")
    best = summary()[0]
    assert (modes(), best["disturbed"], float(best["samples_per_s"])) == (["a", "b", "a"], "False", approx(40))
    # A start that is cut short, or busier still, loses nothing.
    disturb("a", 1.0)
    run(COF_SWEEP, "--summary", "cof_sweeps/grid")
    assert [float(row["samples_per_s"]) for row in summary()] == approx([10, 10])


@pytest.mark.parametrize(
    ("own_s", "waited_s", "used_s", "stolen_s", "share"),
    [
        (1.0, 1.0, 2.0, 0.0, 0.5),  # Two threads share two CPUs with two others.
        (2.0, 6.0, 2.0, 0.0, 0.0),  # Eight workers of its own.
        (1.0, 0.0, 2.0, 0.0, 0.0),  # Others on a CPU that it does not need.
        (0.1, 0.08, 2.0, 0.0, 0.08),  # It mostly waits for its GPU.
        (1.5, 0.0, 1.5, 0.5, 0.25),  # The hypervisor has other guests.
    ],
)
def test_only_time_lost_to_others_counts(own_s, waited_s, used_s, stolen_s, share):
    from cofcallbacks.sweep.cpu_wait import Reading, between, lost_share

    before = Reading(10.0, 5.0, {0, 1}, {"7": 3.0}, dict.fromkeys((0, 1, 2), (50.0, 9.0)))
    machine_s = dict.fromkeys((0, 1), (50 + used_s / 2, 9 + stolen_s / 2)) | {2: (51.0, 9.0)}
    interval = between(before, Reading(11.0, 5 + own_s, {0, 1}, {"7": 3 + waited_s}, machine_s))
    assert lost_share([interval], [(10.5, 10.6)]) == approx(share)
    assert lost_share([interval], [(11.5, 20)]) is None


def marked(*points):
    candidates = [
        Candidate(str(n), {}, "completed", False, [{"samples_per_s": speed, "peak_memory_bytes": memory}], [{}])
        for n, (speed, memory) in enumerate(points)
    ]
    rank(candidates, BY_SPEED)
    return [candidate.pareto for candidate in candidates]


def test_noise_wins_no_pareto_mark():
    assert marked((250, 420 * MIB), (70, 418.4 * MIB), (60, 300 * MIB)) == [True, False, True]
    assert marked((250, 420 * MIB), (249, 200 * MIB)) == [False, True]
    assert marked((250, 420 * MIB), (249, 421 * MIB)) == [True, True]


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=1, max_size=12))
def test_where_differences_are_large_the_front_is_the_textbooks(powers):
    beaten = [
        any(s >= speed and m <= memory and (s, m) != (speed, memory) for s, m in powers) for speed, memory in powers
    ]
    assert marked(*((2**speed, 2**memory) for speed, memory in powers)) == [not each for each in beaten]
