"""Records of a loop without a trainer: what it cannot show is null, with a remedy in that loop's terms."""

import pytest
from pytest import approx
from rich.console import Console
from support.commands import COF_SWEEP, cof, run
from support.sweeps import grid, modes, recording
from support.sweeps import summary as ranking
from support.written import as_rank, energy, write_segment

from cofcallbacks import load_run
from cofcallbacks.analysis.comparison import compare
from cofcallbacks.errors import InputError
from cofcallbacks.report.page import render_panels
from cofcallbacks.report.run_page import run_page
from cofcallbacks.report.terminal import print_summary

TORCH = {"framework": "torch"}
NO_LOADER = {"data": "there is no DataLoader; mark the loading"}


def terminal(path="cof", short=True):
    out, record = Console(width=300, markup=False), load_run(path)
    with out.capture() as said:
        print_summary(out, record.summary, record.path, short)
    return " ".join(said.get().split())


def page(path="cof"):
    return render_panels(run_page(load_run(path)))


@pytest.mark.parametrize("columns", [{}, {"data_s": 0.0}])
def test_a_phase_that_could_not_be_seen_is_null_with_its_reason(columns):
    write_segment(manifest=TORCH, unseen=NO_LOADER | {"h2d": "copies are not followed"}, row=lambda step: columns)
    summary = load_run("cof").summary
    assert (summary["time_s"]["data"], "data" in summary["phase_s"], summary["wall_s"]) == (None, False, approx(2))
    assert summary["unmeasured"]["time_s.h2d"] == "copies are not followed"
    for said in (terminal(), terminal(short=False), page()):
        assert f"not seen: {NO_LOADER['data']}" in said


def test_rows_that_hold_time_for_it_outweigh_the_status():
    write_segment(manifest=TORCH, unseen=NO_LOADER, row=lambda step: {"data_s": 0.1})
    summary = load_run("cof").summary
    assert (summary["time_s"]["data"], "time_s.data" in summary["unmeasured"]) == (approx(2), False)
    assert ([each["kind"] for each in summary["findings"]], "not seen" in terminal()) == (["input"], False)


@pytest.mark.parametrize("unseen", [{}, NO_LOADER])
def test_a_finding_about_other_says_where_unseen_loading_lies(unseen):
    write_segment("often", manifest=TORCH, unseen=unseen, row=lambda step: {"other_s": 0.2})
    write_segment("once", manifest=TORCH, unseen=unseen, row=lambda step: {"other_s": 1.0 * (step == 9)})
    for path, kind in (("often", "other"), ("once", "stall")):
        (finding,) = load_run(path).summary["findings"]
        says_so = "the loading lies in other" in finding["evidence"], 'cofphase("data")' in finding["advice"]
        assert (finding["kind"], *says_so) == (kind, bool(unseen), bool(unseen))


def test_a_rank_that_sees_its_loading_is_no_straggler_beside_one_that_does_not():
    folder = write_segment(ranks=2, manifest=TORCH, row=lambda step: {"data_s": 0.04})
    as_rank(folder, 1, unseen=NO_LOADER, row=lambda step: {"other_s": 0.04})
    summary = load_run("cof").summary
    assert (summary["findings"], summary["wall_s"]) == ([], approx(2.8))


@pytest.mark.parametrize("framework", ["torch", "fabric", "accelerate", "lightning"])
def test_a_script_that_trains_nothing_has_its_memory_and_energy_and_is_told_so(framework):
    sample = {"step": 0, "start_s": 0} | dict.fromkeys(("ma_bytes", "mm_bytes", "mr_bytes", "rss_bytes"), 2**20)
    write_segment(
        steps=0,
        manifest={"framework": framework},
        spans=[{"name": "startup", "duration_s": 3}],
        tables=energy(3) | {"memory": [sample]},
        facts={"energy": {"devices": ["GPU-a"]}, "memory": {"source": "rss", "peak_bytes": 2**30}},
        unseen=NO_LOADER,
    )
    summary = load_run("cof").summary
    assert [summary[key] for key in ("steps", "wall_s", "peak_memory_bytes", "energy_j")] == [0, 3, 2**30, 900]
    for said in (terminal(), page()):
        assert said.index("No step was seen") < said.index("1.00 GiB")
        assert ("900 J" in said, "No findings" in said, "not seen: " in said) == (True, False, False)
        assert ("torch optimizer" in said, "trainer" in said) == (framework != "lightning", framework == "lightning")


def test_an_evaluation_and_a_record_that_lost_its_steps_are_not_told_that_there_was_none():
    write_segment("test", steps=0, manifest={"stage": "test"}, spans=[{"name": "test", "duration_s": 3}])
    (write_segment("lost") / "rank-0/steps.jsonl").unlink()
    assert "No step was seen" not in terminal("test") + terminal("lost")


GUESSES = dict.fromkeys(("data", "h2d", "forward", "optimizer"), "a guess from the lack of rows")
NO_STEPS = {"steps": 0, "spans": [{"name": "startup", "duration_s": 3}], "unseen": GUESSES}


@pytest.mark.parametrize(
    ("ending", "ranks", "reason"),
    [
        ("unfinished", 1, "the run is still going, or was killed, and no step has been written"),
        ("interrupted", 1, "the run ended before a step was written"),
        ("failed", 1, "the run ended before a step was written"),
        ("completed", 2, "the record is incomplete"),
    ],
)
def test_a_run_cut_short_before_it_wrote_a_step_gets_no_guess_at_why(ending, ranks, reason):
    write_segment(manifest=TORCH | {"ranks": ranks}, status=ending, **NO_STEPS)
    summary = load_run("cof").summary
    keys = [*(f"time_s.{phase}" for phase in (*GUESSES, "backward")), "step_s", "samples", "generated_tokens"]
    assert {key: summary["unmeasured"].get(key) for key in keys} == dict.fromkeys(keys, reason)
    assert (summary["time_s"]["backward"], summary["time_s"]["startup"]) == (None, 3)
    for said in (terminal(short=False), page()):
        assert ("a guess" in said, "No step was seen" in said, "none to time" in said) == (False, False, False)


def test_a_run_that_completed_without_a_step_gets_no_guess_either():
    write_segment(manifest=TORCH, **NO_STEPS)
    assert load_run("cof").summary["unmeasured"]["time_s.forward"] == "no step was recorded"


def test_a_rank_that_wrote_no_step_hides_no_phase_of_the_others():
    folder = write_segment(ranks=2, manifest=TORCH, unseen=GUESSES, row=lambda step: {"data_s": 0.1})
    as_rank(folder, 1, status="unfinished", **NO_STEPS | {"step": 1})
    assert sorted(load_run("cof").rows.unseen) == ["h2d", "optimizer"]


def test_lost_steps_may_have_generated():
    (write_segment() / "rank-0/steps.jsonl").write_text("")
    assert load_run("cof").summary["unmeasured"]["generated_tokens"] == "the record is incomplete"


def generating(every=1, generation_s=0.5, tokens=100, **columns):
    def row(step):
        return columns | ({} if step % every else {"generation_s": generation_s, "generated_tokens": tokens})

    return {"phases": ["generation"], "row": row}


def test_generated_tokens_are_summed_over_ranks_and_timed_by_their_phase():
    as_rank(write_segment(ranks=2, **generating(every=4)), 1, **generating(every=4, generation_s=0.25))
    summary = load_run("cof").summary
    assert (summary["generated_tokens"], summary["generated_tokens_per_s"]) == (1000, approx(200 + 400))
    assert "generation 1,000 tokens, 600 tokens/s while generating" in terminal()
    assert '600</strong><span class="quiet">generated tokens/s' in page()


def test_a_run_that_generates_nothing_hears_nothing_of_it():
    write_segment()
    summary = load_run("cof").summary
    assert (summary["generated_tokens"], summary["generated_tokens_per_s"]) == (None, None)
    assert summary["unmeasured"]["generated_tokens_per_s"] == "no step generated any token"
    assert "generated" not in terminal(short=False) + page()


def test_generation_without_a_count_costs_the_total_and_not_the_rate():
    def row(step):
        return {"generation_s": 0.5, "generated_tokens": None if step == 9 else 100}

    write_segment(phases=["generation"], row=row)
    summary = load_run("cof").summary
    assert (summary["generated_tokens"], summary["generated_tokens_per_s"]) == (None, approx(200))
    assert summary["unmeasured"]["generated_tokens"] == "1 of the 20 steps that generated went uncounted"


@pytest.mark.parametrize(
    ("kinds", "row"),
    [
        ([], lambda step: {"generation_s": 1, "generated_tokens": 100, "tokens": 25, "padded_tokens": 100}),
        ([], lambda step: {} if step % 16 else {"generation_s": 5, "generated_tokens": 100}),
        ([], lambda step: {"generation_s": step / 20, "generated_tokens": 10 * step}),
        (["slowdown"], lambda step: {"generation_s": 1 + step / 20, "generated_tokens": 100}),
        (["stall"], lambda step: {"generation_s": 20 if step == 9 else 1, "generated_tokens": 100}),
    ],
    ids=["padded prompts", "for 16 steps at once", "longer answers", "slower for the same", "one that hangs"],
)
def test_what_generation_does_by_its_nature_is_one_finding(kinds, row):
    write_segment(steps=64, phases=["generation"], row=row)
    assert [finding["kind"] for finding in load_run("cof").summary["findings"]] == ["generation", *kinds]


def test_runs_that_count_nothing_are_compared_by_their_steps_where_those_are_alike():
    write_segment("a", manifest=TORCH, row=lambda step: {"samples": None})
    write_segment("b", manifest=TORCH, row=lambda step: {"samples": None, "other_s": 0.1})
    write_segment("wider", manifest=TORCH, row=lambda step: {"samples": None}, ranks=2)
    said = cof("compare", "a", "b", "--max-slowdown", 49, status=3).stdout
    assert "B is 50.0% slower than A in steps/s, beyond the noise of 2.0%. The other phase explains 100%" in said
    assert "only if their steps do equal work" in said
    with pytest.raises(InputError, match=r"call count\(samples=...\) on what cofrecord\(\) gives"):
        compare([load_run("a"), load_run("wider")])


def test_a_sweep_that_counts_nothing_says_what_to_do_and_keeps_its_runs():
    body = "train(manifest={'framework': 'torch'}, row=lambda step: {'samples': None, 'other_s': len(mode) / 10})"
    done = run(COF_SWEEP, recording(body, {"mode": ["slow", "a"]}))
    assert ("count(samples=...)" in done.stdout, '"metric": {"name": "step_s"}' in done.stdout) == (True, True)
    assert "200.0 ms a step" in done.stderr
    run(COF_SWEEP, grid({"mode": ["slow", "a"]}, metric={"name": "step_s"}))
    assert ([(row["mode"], row["rank"]) for row in ranking()], len(modes())) == ([("a", "1"), ("slow", "2")], 2)
