"""Ranks that wait while one of them validates or saves. Every step takes 0.1 s, and a turn follows each fifth."""

import pytest
from pytest import approx
from support.faults_time import stack
from support.written import as_rank, write_segment

from cofcallbacks import load_run

TURNS = (5, 10, 15)


def turns(name, duration_s, steps=TURNS):
    return [{"name": name, "step": step, "duration_s": duration_s} for step in steps]


def slower(column, time_s, steps):
    return lambda step: {column: time_s} if step in steps else {}


def summary_of(first, second, framework="torch"):
    as_rank(write_segment(ranks=2, manifest={"framework": framework}, **first), 1, **second)
    return load_run("cof").summary


def kinds(summary):
    return [(finding["kind"], finding["rank"]) for finding in summary["findings"]]


@pytest.mark.parametrize("phase", ["validation", "checkpoint"])
@pytest.mark.parametrize(
    "waiting",
    [
        {"row": slower("backward_s", 1.06, (6, 11, 16))},
        {"row": slower("forward_s", 1.04, (6, 11, 16))},
        {"row": slower("other_s", 1.0, TURNS)},
        {"spans": turns("other", 0.75) + turns("other", 0.25)},
    ],
    ids=["in backward", "for the buffers", "at a barrier in the epoch", "at a barrier after it"],
)
def test_the_wait_for_one_ranks_turn_is_that_phase(phase, waiting):
    summary = summary_of({"spans": turns(phase, 1.0)}, waiting)
    times_s = {name: time_s for name, time_s in summary["time_s"].items() if time_s}
    assert times_s == approx({"forward": 0.8, "backward": 1.2, phase: 3})
    assert (summary["samples_per_s"], summary["step_s"]["max"], summary["wall_s"]) == approx((80, 0.1, 5))
    assert (kinds(summary), summary["findings"][0]["speedup"], summary["complete"]) == ([(phase, 0)], 2.5, True)
    assert summary["findings"][0]["evidence"] == (
        f"{phase.capitalize()} took 3.00 s, 60% of the run after start-up, at 3 of 20 steps. "
        "Rank 0 does all or most of it, and the other ranks wait for it."
    )


def test_a_turn_after_every_step_is_shared_out_by_phase_and_makes_no_straggler():
    alone = turns("validation", 0.3, range(1, 20)) + turns("checkpoint", 0.1, range(1, 20))
    summary = summary_of({"row": slower("forward_s", 0.44, range(2, 21))}, {"spans": alone})
    assert [summary["time_s"][phase] for phase in ("validation", "checkpoint")] == approx([5.7, 1.9])
    assert (kinds(summary), summary["samples_per_s"]) == ([("validation", 1), ("checkpoint", 1)], approx(80))


@pytest.mark.parametrize(("second_s", "rank"), [(1.0, None), (0.0, 0)], ids=["all ranks", "one rank"])
def test_a_real_stall_after_a_validation_is_found(second_s, rank):
    first = {"spans": turns("validation", 1.0, [10]), "row": slower("data_s", 1.5, [11])}
    second = {"spans": turns("validation", second_s, [10]), "row": slower("backward_s", 2.56 - second_s, [11])}
    summary = summary_of(first, second)
    assert kinds(summary) == [("stall", None), ("validation", rank)]
    assert "1 of 20 steps lost 1.50 s in the data phase" in summary["findings"][0]["evidence"]


@pytest.mark.parametrize(("framework", "data_s"), [("torch", 1.2), ("accelerate", 0)])
def test_a_slow_loader_waits_for_another_rank_only_where_it_holds_a_collective(framework, data_s):
    summary = summary_of({"spans": turns("validation", 1.0)}, {"row": slower("data_s", 0.8, (6, 11, 16))}, framework)
    assert (summary["time_s"]["data"], summary["time_s"]["validation"]) == approx((data_s, 2.7 - data_s))


def test_the_wait_for_one_ranks_own_work_between_steps_is_that_work_and_has_its_line():
    def sampled(function, line, step, last_step, seconds):
        (row,) = stack("other", seconds, function=function, line=line, step=step, last_step=last_step)["tables"][
            "stacks"
        ]
        return row

    # A third of the upload was sampled, and all of the logging.
    logging, upload = sampled("log", 3, 2, 20, 4.0), sampled("upload", 9, 10, 10, 3.0)
    first = {"spans": turns("other", 9.0, [10]), "row": lambda step: {"other_s": 0.2}}
    second = {"row": lambda step: {"other_s": 0.2, "backward_s": 0.06 + 9 * (step == 11)}}
    summary = summary_of(first | {"tables": {"stacks": [logging, upload]}}, second | {"tables": {"stacks": [logging]}})
    assert (summary["time_s"]["other"], summary["time_s"]["backward"]) == approx((13, 1.2))
    found = [(each["kind"], each["where"][0]["line"], each["figures"]["lost_s"]) for each in summary["findings"]]
    assert found == [("hot_spot", 9, approx(9)), ("hot_spot", 3, approx(4))]


def test_a_barrier_between_steps_takes_nothing_from_the_rank_that_it_waited_for():
    summary = summary_of({"row": slower("other_s", 2.0, [10])}, {"spans": turns("other", 2.0, [10])})
    assert (summary["time_s"]["other"], summary["step_s"]["max"]) == approx((2, 2.1))


def test_a_rank_that_did_not_wait_keeps_its_times():
    summary = summary_of({"spans": turns("validation", 1.0)}, {})
    assert (summary["time_s"]["validation"], summary["samples_per_s"]) == approx((1.5, 80))
    assert kinds(summary) == [("validation", None)]
