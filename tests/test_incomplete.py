"""A record that lacks rows or files says so, and no figure takes a part for the whole."""

import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pytest import approx
from rich.console import Console
from support.commands import ROOT
from support.written import change, write_segment

from cofcallbacks import load_run
from cofcallbacks.report.page import render_panels
from cofcallbacks.report.run_page import run_page
from cofcallbacks.report.terminal import print_summary
from cofcallbacks.store.reader import read_segment

both_formats = pytest.mark.parametrize("format", [1, 2])


def keep_lines(file, kept):
    file.write_bytes(b"".join(file.read_bytes().splitlines(keepends=True)[kept]))


def zero_the_middle(file):
    content = file.read_bytes()
    third = len(content) // 3
    file.write_bytes(content[:third] + b"\0" * third + content[2 * third :])


@both_formats
@pytest.mark.parametrize(
    "damage",
    [
        zero_the_middle,
        lambda file: file.write_text(""),
        Path.unlink,
        lambda file: keep_lines(file, slice(10, None)),
        lambda file: keep_lines(file, slice(19)),
    ],
)
def test_lost_steps_cost_the_totals_and_not_the_wall_time(format, damage):
    damage(write_segment(ranks=2, format=format) / "rank-1/steps.jsonl")
    summary = load_run("cof").summary
    assert (summary["samples"], summary["wall_s"], summary["steps"]) == (None, approx(2), 20)
    assert (summary["status"], summary["complete"]) == ("completed", False)
    assert summary["unmeasured"]["rows"].startswith("rank 1 has ")
    assert set(summary["time_s"].values()) == {None}
    assert summary["samples_per_s"] in (None, approx(80))


def test_a_rank_with_only_its_warm_up_left_costs_the_rate_for_that_reason():
    keep_lines(write_segment(ranks=2) / "rank-1/steps.jsonl", slice(3))
    summary = load_run("cof").summary
    assert (summary["samples_per_s"], summary["unmeasured"]["samples_per_s"]) == (None, "the record is incomplete")


@both_formats
def test_a_lost_span_is_noticed(format):
    (write_segment(format=format, spans=[{"name": "validation", "duration_s": 3}]) / "rank-0/spans.jsonl").unlink()
    summary = load_run("cof").summary
    assert (summary["wall_s"], summary["time_s"]["validation"], summary["complete"]) == (approx(5), None, False)


@both_formats
def test_one_nodes_folder_alone(format):
    folder = write_segment(ranks=4, format=format)
    (folder / "manifest.json").unlink()
    for rank in (0, 1):
        shutil.rmtree(folder / f"rank-{rank}")
    summary = load_run("cof").summary
    assert (summary["samples"], summary["samples_per_s"], summary["complete"]) == (None, None, False)
    assert (summary["ranks"], summary["missing_ranks"]) == (4, [0, 1])
    assert summary["unmeasured"]["rows"] == "the manifest is missing; there is nothing from rank 0, 1"


@pytest.mark.parametrize("content", [b"", b"\0" * 40, b"[]", b'{"status": "fine"}'])
@pytest.mark.parametrize("name", ["manifest.json", "rank-0/status.json", "launcher/status.json"])
def test_a_damaged_file_is_named_and_raises_nothing(name, content):
    file = write_segment() / name
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(content)
    summary = load_run("cof").summary
    assert (summary["complete"], summary["step_s"]["mean"]) == (False, approx(0.1))
    assert f"{name} is damaged" in summary["unmeasured"]["rows"]


@pytest.mark.parametrize("lost", ["**/*.json", "**/*.jsonl", "*/rank-*/*", "**/*.json*"])
def test_whatever_is_left_can_be_shown(lost):
    shutil.copytree(ROOT / "tests/records/format-1/record", "cof")
    for file in Path("cof").glob(lost):
        file.write_text("")
    run, out = load_run("cof"), Console(markup=False)
    with out.capture() as said:
        print_summary(out, run.summary, run.path)
    for text in (said.get(), render_panels(run_page(run))):
        assert ("Missing from the record" in text, "No findings" in text) == (True, False)
    assert (run.summary["samples"], run.summary["energy_j"]) == (None, None)


@pytest.mark.parametrize(
    "wrong",
    [
        {"elapsed_s": None},
        {"unmeasured": ["mfu"]},
        {"failure": {"step": 1}},
        {"memory": {"peak_bytes": "much"}},
        {"facts": {"flops": {"per": "steps"}}},
        {"facts": {"profile": 3}},
        {"phases": ["step"]},
        {"tables": {"../notes": {"text": "VARCHAR"}}},
        {"tables": {"notes": {"text": "BLOB"}}},
    ],
)
def test_a_status_that_does_not_fit_its_class_is_damaged(wrong):
    change(write_segment() / "rank-0/status.json", **wrong)
    assert load_run("cof").summary["unmeasured"]["rows"].startswith("rank-0/status.json is damaged")


def test_a_loss_that_is_no_number_damages_nothing():
    write_segment(metrics={"loss": float("nan")})
    assert [load_run("cof").summary[key] for key in ("complete", "metrics")] == [True, {"loss": "nan"}]


def test_a_deleted_segment_reads_as_empty():
    segment = read_segment(Path("cof"), 3)
    assert (segment.statuses, segment.ranks, segment.trained) == ({}, 0, False)


def test_a_training_whose_rows_are_gone_is_not_passed_over_for_an_earlier_one():
    write_segment()
    (write_segment() / "rank-0/steps.jsonl").unlink()
    assert load_run("cof").summary["segment"] == 2


@pytest.mark.parametrize(
    ("format", "facts"),
    [
        (1, {"record_failure": "switched off after OSError"}),
        (2, {"unmeasured": {"recording": "switched off after OSError"}}),
    ],
)
def test_a_recording_that_stopped_early(format, facts):
    write_segment(format=format, **facts)
    summary = load_run("cof").summary
    assert (summary["samples"], summary["complete"]) == (None, False)
    assert summary["unmeasured"]["rows"].endswith("rank 0 was switched off after OSError")


@both_formats
def test_a_live_run_may_have_more_rows_than_its_status_knows(format):
    status = write_segment(format=format, status="unfinished", step=18, elapsed_s=1.75) / "rank-0/status.json"
    change(status, **({"rows": {"steps": 17}} if format == 2 else {}))
    summary = load_run("cof").summary
    assert (summary["complete"], summary["samples"]) == (True, 80)


@both_formats
@pytest.mark.parametrize("status", ["completed", "unfinished"])
def test_a_resumed_run_does_not_lack_the_steps_before_it(format, status):
    folder = write_segment(format=format, row=lambda step: {"step": 500 + step}, step=520, status=status)
    summary = load_run("cof").summary
    assert (summary["complete"], summary["steps"], summary["samples"]) == (True, 20, 80)
    keep_lines(folder / "rank-0/steps.jsonl", slice(10))
    assert load_run("cof").summary["complete"] is False


def test_a_real_record_is_complete_exactly_while_every_table_has_its_rows():
    shutil.copytree(ROOT / "tests/records/format-1/record", "cof")
    assert load_run("cof").summary["complete"] is True
    whole = {file: file.read_bytes() for file in sorted(Path("cof").glob("*/rank-*/*.jsonl"))}
    for part in Path("cof").glob("*/rank-*"):
        change(part / "status.json", rows={f.stem: whole[f].count(b"\n") for f in whole if f.parent == part})
    expected = load_run("cof").summary
    assert expected["complete"] is True

    @settings(max_examples=15, suppress_health_check=list(HealthCheck))
    @given(st.sampled_from(list(whole)), st.floats(0, 0.95))
    def check(file, share):
        file.write_bytes(whole[file][: int(share * len(whole[file]))])
        summary = load_run("cof").summary
        file.write_bytes(whole[file])
        assert (summary["complete"], f"rows of {file.stem}" in summary["unmeasured"]["rows"]) == (False, True)
        for key in ("steps", "wall_s", "samples", "tokens", "energy_j", "j_per_sample", "peak_memory_bytes"):
            assert summary[key] in (None, approx(expected[key], rel=1e-4))

    check()


def test_steps_of_another_job_in_the_same_file():
    steps = write_segment() / "rank-0" / "steps.jsonl"
    steps.write_text(steps.read_text() * 2)
    summary = load_run("cof").summary
    assert (summary["complete"], summary["samples"]) == (False, None)
    assert summary["unmeasured"]["rows"].endswith("so some are not its own")
