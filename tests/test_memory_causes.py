"""From a record to the cause of its memory: the shapes of growth, the workers, and running out."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from support.faults_memory import FAULTS, GATHERED, LOGITS, epochs_of, holder, in_epochs, memory, on_host, oom, workers
from support.written import as_rank, write_segment

from cofcallbacks import load_run
from cofcallbacks.analysis.advice.on_memory import Evidence, Remedy
from cofcallbacks.analysis.advice.voice import Voice
from cofcallbacks.analysis.growth import freed_rises, lasting_rise
from cofcallbacks.schema import GIB, MIB
from cofcallbacks.sweep.trainings import figures_and_logged

STEPS = np.arange(10.0, 301, 10)


def summary_of(segment):
    write_segment(**segment)
    return load_run("cof").summary


def test_every_sentence_is_said_and_is_whole(monkeypatch):
    chosen, say = set(), Voice.say

    def listening(self, sentences, figures=None):
        chosen.update(sentences)
        text = say(self, sentences, figures)
        assert not re.search(r"[{}]|\bnan\b|None", text)
        return text

    monkeypatch.setattr(Voice, "say", listening)
    for at, (kind, segment) in enumerate(FAULTS):
        write_segment(str(at), **segment)
        (finding,) = load_run(str(at)).summary["findings"]
        assert finding["kind"] == kind.replace("oom", "memory_pressure")
    as_rank(write_segment(ranks=2, **memory()), 1, **memory(growth=1))
    assert load_run("cof").summary["findings"][0]["evidence"].endswith("Only rank 1 leaks.")
    assert {*Evidence, *Remedy} - chosen == set()


@given(st.integers(0, 250), st.integers(2, 500), st.integers(0, 5000))
def test_a_leak_has_its_rate_wherever_it_begins_and_whatever_jumped_before(onset, step_mib, jump_mib):
    levels_mib = 100 + jump_mib * (STEPS > 20) + (step_mib + jump_mib / 500) * np.maximum(0, STEPS - onset)
    rise = lasting_rise(STEPS, levels_mib * MIB, 3)
    assert rise.step_bytes / MIB == approx(step_mib + jump_mib / 500)


@given(st.integers(1, 260), st.integers(1, 500))
def test_a_cache_that_has_filled_is_no_leak(full_at, step_mib):
    levels_bytes = (100 + step_mib * np.minimum(STEPS, full_at)) * MIB
    assert (lasting_rise(STEPS, levels_bytes, 3), freed_rises(STEPS, levels_bytes, 3)) == (None, [])


@given(st.integers(0, 10_000))
def test_levels_that_wander_are_no_leak(seed):
    assert lasting_rise(STEPS, np.random.default_rng(seed).uniform(GIB, 3 * GIB, len(STEPS)), 3) is None


def test_stairs_are_a_leak():
    assert lasting_rise(STEPS, (100 + 200 * (STEPS // 70)) * MIB, 3).step_bytes == approx(200 * MIB / 70)


def test_ranks_that_leak_on_one_host_share_its_memory():
    folder = write_segment(**on_host("a"))
    (finding,) = load_run("cof").summary["findings"]
    assert finding["figures"]["steps_left"] == approx((100 - 4 * 20) / (4 * 0.5))
    assert "with which it is 2.00 GiB a step." in finding["evidence"]
    assert "Of the 4 ranks that leak, this is rank 0." in finding["evidence"]
    for rank in (2, 3):
        as_rank(folder, rank, **{name: value for name, value in on_host("b", growth=1).items() if name != "ranks"})
    (finding,) = load_run("cof").summary["findings"]
    assert (finding["rank"], finding["figures"]["steps_left"]) == (2, approx((100 - 2 * 20) / (2 * 1)))


def test_what_each_epoch_frees_has_no_steps_left():
    (finding,) = summary_of(memory(in_epochs, steps=70, holders=holder()) | epochs_of(20))["findings"]
    assert (finding["kind"], finding["owner"], finding["figures"]["step_mib"]) == ("memory_pressure", "Net.kept", 1024)
    assert "freed at its end" in finding["evidence"]
    assert "steps_left" not in finding["figures"]


def test_a_leak_beneath_what_each_epoch_frees():
    (finding,) = summary_of(memory(lambda at: in_epochs(at) + at / 8, steps=110) | epochs_of(20))["findings"]
    assert (finding["kind"], finding["figures"]["step_mib"]) == ("memory_leak", 128)


def test_a_holder_that_explains_little_or_had_stopped_before_is_not_blamed():
    assert summary_of(memory(growth=1, holders=holder(device_bytes=MIB)))["findings"][0]["owner"] is None
    late = memory(lambda step: 10 + max(0, step - 70), steps=100, holders=holder(step=20))
    assert summary_of(late)["findings"][0]["owner"] is None


@pytest.mark.parametrize(("items_most", "kinds"), [(40, []), (1000, ["memory_leak"])])
def test_a_bounded_buffer_is_a_leak_only_if_it_cannot_fit(items_most, kinds):
    held = holder(items=20, items_most=items_most, item_bytes=GIB)
    assert [each["kind"] for each in summary_of(memory(growth=1, holders=held))["findings"]] == kinds


def test_growing_workers_take_the_place_of_the_advice_to_add_more():
    summary = summary_of(workers(lambda step: 3 * step, dataset_mib=200) | {"row": lambda step: {"data_s": 0.1}})
    assert (summary["memory"]["workers"], summary["memory"]["workers_bytes"]) == (2, 288 * MIB)
    assert [(each["kind"], each["owner"]) for each in summary["findings"]] == [("memory_leak", "Notes.texts")]


@pytest.mark.parametrize(
    "segment",
    [
        workers(lambda step: 20 if step % 50 == 1 else 700, dataset_mib=500) | epochs_of(50),
        workers(lambda step: 50 * (2 + step // 40), count=lambda step: 2 + step // 40, dataset_mib=500),
        workers(lambda step: 100 + 200 * (step % 2), dataset_mib=500),
    ],
    ids=["their imports", "more of them", "their queues"],
)
def test_workers_that_do_not_grow(segment):
    assert summary_of(segment)["findings"] == []


def test_workers_that_were_not_measured_are_null():
    summary = summary_of(memory())
    assert (summary["memory"]["workers"], summary["memory"]["workers_bytes"]) == (None, None)
    assert "no sample" in summary["unmeasured"]["memory.workers"]


@pytest.mark.parametrize(("source", "workers_gib"), [("mallinfo2", 1), ("cuda", 0)])
@pytest.mark.parametrize("trainings", [1, 2])
def test_a_sweep_adds_the_workers_to_the_hosts_memory_only(source, workers_gib, trainings, tmp_path):
    segment = workers(lambda step: 1024)
    segment["facts"]["memory"]["source"] = source
    for _ in range(trainings):
        write_segment(tmp_path, trained=True, **segment)
    figures, _ = figures_and_logged(tmp_path, {"duration_s": 1.0, "segments": [1, trainings]})
    assert figures["peak_memory_bytes"] == (10 + workers_gib) * GIB


def test_a_large_evaluation_batch_is_not_put_down_to_the_logits():
    assert summary_of(memory(peak=20, training_peak=10) | LOGITS)["findings"] == []


def test_running_out_over_the_logits_asks_for_no_smaller_batch():
    summary = summary_of(oom("validation", **memory(holders=GATHERED), **LOGITS))
    (finding,) = summary["findings"]
    assert finding["change"] == {"setting": "preprocess_logits_for_metrics", "now": False, "proposed": "argmax"}
    assert summary["failure"]["advice"] == f"{finding['evidence']} {finding['advice']}"
    assert "Lower" not in finding["advice"]


def test_running_out_in_the_first_step_has_a_finding():
    (finding,) = summary_of(oom("forward", steps=0))["findings"]
    assert (finding["kind"], finding["evidence"]) == ("memory_pressure", "The run ran out of memory.")
