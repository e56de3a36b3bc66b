"""Runs of different lengths: the same code is no different, and what costs more is seen. A step takes 0.1 s."""

import itertools

import pytest
from pytest import approx
from support.commands import cof
from support.written import write_segment

from cofcallbacks import load_run
from cofcallbacks.analysis.comparison import compare


def at(phase, seconds, *steps):
    return [{"name": phase, "step": step, "duration_s": seconds} for step in steps]


def every(phase, seconds, period, steps):
    return at(phase, seconds, *range(period, steps + 1, period))


def written(name, steps, spans, **more):
    write_segment(name, steps, spans=[*at("startup", 1.0, 0), *spans], **more)
    return load_run(name)


def extra_s(first, second):
    return compare([first, second])["runs"][1]["outside_extra_s"]


SCRIPTS = {
    "an export": lambda steps: every("other", 0.0002, 30, steps) + at("other", 1.5, steps),
    "a hook before training": lambda steps: at("other", 1.5, 0) + every("other", 0.0002, 30, steps),
    "one validation at the end": lambda steps: at("validation", 2.0, steps),
    "one save on the way": lambda steps: at("checkpoint", 2.0, 20),
    "one hook on the way, and an export": lambda steps: at("other", 2.0, 20) + at("other", 1.5, steps),
    "validation each epoch": lambda steps: every("validation", 2.0, 30, steps),
    "saves, and one at the end": lambda steps: at("checkpoint", 2.0, *range(30, steps, 30), steps),
    "hooks among small ones": lambda steps: every("other", 0.0001, 5, steps) + every("other", 0.6, 30, steps),
}


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_same_code_is_no_different_at_any_length(script):
    runs = [written(f"run{steps}", steps, SCRIPTS[script](steps)) for steps in (30, 45, 60, 240, 250)]
    for first, second in itertools.permutations(runs, 2):
        assert extra_s(first, second) == approx(0, abs=0.01), (first.path, second.path)


@pytest.mark.parametrize(
    "spans",
    [
        lambda steps: every("other", 0.6, 30, steps) + at("other", 1.5, steps),
        lambda steps: every("validation", 1.0, 30, steps) + at("validation", 20.0, 30),
    ],
    ids=["hooks and an export", "a first validation that compiles"],
)
def test_what_comes_once_is_told_from_what_recurs_in_the_same_phase(spans):
    runs = [written(f"run{steps}", steps, spans(steps)) for steps in (30, 60, 240)]
    assert [extra_s(*pair) for pair in itertools.permutations(runs, 2)] == approx([0] * 6)


def test_a_run_too_short_for_a_save_is_no_faster():
    long, short = written("long", 240, every("checkpoint", 2.0, 100, 240)), written("short", 50, [])
    assert (extra_s(long, short), extra_s(short, long)) == approx((0, 0))


def test_the_gate_passes_an_export_and_fails_a_slower_one():
    for name, steps, seconds in [("long", 240, 1.5), ("short", 60, 1.5), ("slower", 60, 9.5)]:
        written(name, steps, every("other", 0.0002, 30, steps) + at("other", seconds, steps))
    assert "B is no different" in cof("compare", "long", "short", "--max-slowdown", 10).stdout
    assert "8.00 s more outside steps" in cof("compare", "long", "slower", "--max-slowdown", 10, status=3).stdout


@pytest.mark.parametrize(("first_steps", "steps"), list(itertools.product((30, 60, 240), repeat=2)))
def test_validation_that_costs_more_counts_in_each_epoch(first_steps, steps):
    first = written("first", first_steps, every("validation", 1.0, 30, first_steps))
    epochs = first_steps // 30
    assert extra_s(first, written("slower", steps, every("validation", 3.0, 30, steps))) == approx(2 * epochs)
    assert extra_s(first, written("oftener", steps, every("validation", 1.0, 15, steps))) == approx(epochs)
    assert extra_s(first, written("without", steps, [])) == approx(-epochs)


def test_work_is_counted_in_samples_and_time_as_the_mean_of_the_ranks():
    first = written("first", 240, every("validation", 2.0, 30, 240), ranks=2)
    doubled = written("doubled", 30, every("validation", 3.0, 15, 30), ranks=2, row=lambda step: {"samples": 8})
    assert extra_s(first, doubled) == approx(8)


def test_runs_of_one_length_are_compared_as_measured():
    first = written("first", 200, at("checkpoint", 2.0, 10, 20, 50, 200), row=lambda step: {"samples": 1000})
    spans = at("checkpoint", 2.0, 10, 20, 30, 90) + at("checkpoint", 5.0, 200)
    assert extra_s(first, written("second", 200, spans, row=lambda step: {"samples": 1001})) == approx(5)


@pytest.mark.parametrize(("launch_s", "expected_s"), [(4.0, None), (1.0, approx(3.0))])
def test_the_imports_that_cof_run_records_are_not_judged(launch_s, expected_s):
    write_segment("launched", 60, spans=at("startup", 5.0, 0), launch_s=launch_s)
    assert (extra_s(written("plain", 60, []), load_run("launched")) or None) == expected_s
