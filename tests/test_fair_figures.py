"""Rates, findings and advice hold where a count is missing, a cost is ours, or a GPU is only doing what it should."""

import re
import shutil

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pytest import approx
from support.written import energy, failure, write_segment

from cofcallbacks import load_run
from cofcallbacks.analysis.comparison import compare
from cofcallbacks.report import content
from cofcallbacks.schema import GIB


def summary_of(**facts):
    write_segment(**facts)
    return load_run("cof").summary


def kinds(summary):
    return [finding["kind"] for finding in summary["findings"]]


def test_one_uncounted_step_costs_the_totals_and_no_rate():
    def row(step):
        return {"samples": None, "forward_s": 1.04} if step == 9 else {"tokens": 25, "padded_tokens": 100}

    flops = {"per": "tokens", "flops": 2e9, "source": "6N", "peak_flops": 1e12, "peak_source": "given"}
    summary = summary_of(
        row=row,
        tables=energy(3),
        why_uncounted={"samples": "a batch was a generator"},
        facts={"energy": {"devices": ["GPU-a"]}, "flops": flops},
    )
    assert [summary[key] for key in ("samples_per_s", "tokens_per_s", "mfu")] == approx([40, 250, 0.5])
    assert (summary["j_per_sample"], summary["j_per_token"]) == approx((7.5, 1.2), rel=1e-4)
    assert (summary["samples"], summary["tokens"]) == (None, None)
    assert summary["unmeasured"]["samples"] == "1 of 20 steps went uncounted: a batch was a generator"
    assert "padding" in kinds(summary)
    write_segment("counted")
    judged = compare([load_run("counted"), load_run("cof")])["runs"][1]
    assert (judged["throughput_ratio"], judged["noise_pct"]) == approx((1, 2))


def test_a_few_counted_steps_do_not_stand_for_the_run():
    summary = summary_of(row=lambda step: {"samples": None} if step % 5 else {})
    assert summary["samples_per_s"] is None
    assert summary["unmeasured"]["samples_per_s"].startswith("16 of 20 steps went uncounted")


def test_an_uncounted_step_does_not_turn_longer_batches_into_a_slowdown():
    def row(step):
        return {"forward_s": step / 500, "padded_tokens": None if step == 50 else 60 + 2 * step}

    assert kinds(summary_of(steps=100, row=row)) == []


@pytest.mark.parametrize(
    ("kind", "costing"),
    [
        ("other", lambda own: {"row": lambda step: {"other_s": 0.2, "own_s": 0.2 * own}}),
        ("stall", lambda own: {"row": lambda step: {"other_s": 3, "own_s": 3 * own} if step == 9 else {}}),
        ("other", lambda own: {"spans": [{"name": "other", "duration_s": 5, "own_s": 5 * own}]}),
        ("validation", lambda own: {"spans": [{"name": "validation", "duration_s": 5, "own_s": 4.9 * own}]}),
        ("slowdown", lambda own: {"steps": 60, "row": lambda at: {"other_s": at / 999, "own_s": own * at / 999}}),
    ],
)
def test_our_own_cost_is_not_blamed_on_the_user(kind, costing):
    assert (kinds(summary_of(**costing(own=False))), kinds(summary_of(**costing(own=True)))) == ([kind], [])


def test_a_rank_that_waits_for_our_cost_on_another_has_not_stalled():
    waiting = write_segment("waiting", row=lambda step: {"backward_s": 3.06} if step == 10 else {})
    folder = write_segment(ranks=2, row=lambda step: {"other_s": 3, "own_s": 3} if step == 9 else {})
    shutil.copy(waiting / "rank-0/steps.jsonl", folder / "rank-1")
    assert (kinds(load_run("waiting").summary), kinds(load_run("cof").summary)) == (["stall"], [])


def test_our_own_cost_is_stated():
    summary = summary_of(own_cost_s=0.75)
    assert (summary["own_cost_s"], dict(content.facts(summary))["measuring"][:13]) == (0.75, "took 750.0 ms")
    summary = summary_of(format=1)
    assert (summary["own_cost_s"], summary["unmeasured"]["own_cost_s"]) == (None, "format 1 did not record it")


def test_a_hook_that_spares_the_warm_up_takes_no_more_than_it_took():
    def row(step):
        return {"forward_s": 0.001, "backward_s": 0.001, "other_s": 0.198 * (step > 4)}

    (finding,) = summary_of(row=row)["findings"]
    assert finding["evidence"].startswith("Logging, callbacks and hooks took 3.17 s, 99% of the run")


@settings(max_examples=15, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(*[st.sampled_from([0.001, 0.2, 3.0])] * 3), min_size=1, max_size=12))
def test_no_finding_exceeds_the_run_or_promises_to_remove_the_models_own_time(times_s):
    columns = ("data_s", "other_s", "own_s")
    summary = summary_of(steps=len(times_s), row=lambda step: dict(zip(columns, times_s[step - 1], strict=True)))
    for finding in summary["findings"]:
        assert all(0 <= int(share) <= 100 for share in re.findall(r"(-?\d+)%", finding["evidence"]))
        assert 1 <= finding["speedup"] <= summary["wall_s"] / (0.1 * len(times_s)) + 0.01


@pytest.mark.parametrize(("forward_s", "backward_s"), [(0.0001, 0.0002), (0.0001, 0.05), (0.03, 0.0002)])
def test_launch_bound_takes_a_short_queue_after_both_passes(forward_s, backward_s):
    lags = {"lag_forward_s": forward_s, "lag_backward_s": backward_s}
    findings = summary_of(manifest={"clock": "cuda"}, row=lambda step: lags)["findings"]
    queues = "0.10 ms after a forward pass of 40.0 ms, and 0.20 ms after a backward pass of 60.0 ms"
    assert [queues in finding["evidence"] for finding in findings] == [True] * (forward_s + backward_s < 0.001)


@pytest.mark.parametrize(
    ("throttle", "limit_w", "advice"),
    [
        ("power_cap", 700, None),
        ("power_cap", None, None),
        ("", 300, None),
        ("power_cap", 300, "Its power limit is 300 W, against a default of 700 W. `nvidia-smi -pl` sets it."),
        ("power_cap,thermal", 700, "Check its cooling."),
        ("slowdown,power_brake", None, "Check its power supply and its cooling."),
    ],
)
def test_a_card_at_its_stock_power_limit_is_not_throttled(throttle, limit_w, advice):
    state = {"sm_clock_mhz": 1400, "sm_clock_max_mhz": 1980, "throttle": throttle}
    limits = {"power_limit_w": limit_w, "default_power_limit_w": limit_w and 700}
    findings = summary_of(steps=50, tables=energy(5, **state, **limits))["findings"]
    assert [finding["advice"] for finding in findings] == ([advice] if advice else [])


def on_two_gpus(peaks_gib, **facts):
    devices = [{"index": at, "peak_bytes": gib * GIB, "limit_bytes": 80 * GIB} for at, gib in enumerate(peaks_gib)]
    peak_bytes = sum(peaks_gib) * GIB
    memory = {"source": "cuda", "peak_bytes": peak_bytes, "limit_bytes": 160 * GIB, "devices": devices}
    memory |= {"parameters_bytes": 70 * GIB, "peak_phase": "validation", "peak_step": 7}
    levels = dict.fromkeys(("ma_bytes", "mm_bytes", "mr_bytes", "rss_bytes"), peak_bytes)
    write_segment(facts={"memory": memory}, tables={"memory": [{"step": 1, "start_s": 0, **levels}]}, **facts)
    return load_run("cof").summary


def test_memory_pressure_goes_by_the_fullest_gpu():
    summary = on_two_gpus([20, 76])
    (finding,) = summary["findings"]
    assert finding["evidence"] == "The peak of 76.00 GiB on GPU 1 is 95% of the 80.00 GiB there are."
    assert finding["advice"].startswith("GPU 0 peaked at 20.00 GiB of its 80.00 GiB, so spread the load")
    assert [gpu["index"] for gpu in summary["memory"]["devices"]] == [0, 1]
    assert "; peak set in validation at step 7" in dict(content.facts(summary))["memory"]
    assert on_two_gpus([70, 76])["findings"][0]["advice"].startswith("Lower `batch_size`")


def test_room_on_another_gpu_does_not_make_the_batch_too_large():
    advice = on_two_gpus([79, 2], status="oom", failure=failure("CUDA out of memory"))["failure"]["advice"]
    assert "Parameters and gradients take the most" in advice
    assert advice.startswith("GPU 0 peaked at 79.00 GiB of its 80.00 GiB, the fullest.")
