"""load_run, cof read, cof compare, cof sql and cof export."""

import csv
import json
import random
import shutil
from pathlib import Path

import duckdb
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pytest import approx
from support.commands import COF, ROOT, cof, python, refused
from support.records import Loop
from support.written import write_segment

from cofcallbacks import CofMem, load_run
from cofcallbacks.analysis.comparison import compare
from cofcallbacks.cli.opening import open_tables
from cofcallbacks.errors import InputError
from cofcallbacks.report.content import unmeasured

RELEASED = ROOT / "tests/records/format-1"


def record(name="cof", steps=20, batch=4, noise=0.0, settings=None, error=None, **work):
    loop, chance = Loop(record=name, settings=settings or {}), random.Random(name)
    for _ in range(steps):
        times_s = {"data": 0.001, "forward": 0.049} | work
        loop.step((batch, None, None), **{phase: s * chance.gauss(1, noise) for phase, s in times_s.items()})
    return loop.finish(error)


def test_cof_read_prints_the_summary_that_load_run_gives():
    run = record()
    assert json.loads(cof("read", ".", "--json").stdout) == run.summary
    assert run.summary["step_s"] == approx(dict.fromkeys(("mean", "p50", "p95", "max"), 0.05))
    said = " ".join(cof("read", "cof").stdout.split())
    assert "completed, 1.00 s, 20 steps, 1 rank" in said
    assert "forward 980.0 ms 98.0% 49.0 ms 49.0 ms" in said


def test_a_copied_record_is_read_without_torch_or_the_sweep_package():
    record()
    shutil.move("cof", "laptop")
    code = """
sys.modules["torch"] = sys.modules["pynvml"] = sys.modules["cofcallbacks.sweep"] = None
from cofcallbacks.cli.main import app
for line in ("read laptop", "compare laptop laptop", "report laptop", "export laptop --csv out"):
    assert not app(line.split(), standalone_mode=False)
"""
    assert "80 samples/s" in python(code).stdout
    assert Path("report.html").exists()


def test_a_wrong_place_or_name_gets_the_choices():
    record("a/cof")
    record("b/cof")
    Path("empty").mkdir()
    assert "holds 2 records. Name one:" in refused(COF, "read", ".")
    for path, segment, cause in [("empty", None, "no record in"), ("c", None, "does not exist"), ("a", 2, "It has 1")]:
        with pytest.raises(InputError, match=cause):
            load_run(path, segment)
    with pytest.raises(InputError, match="Did you mean 'steps'"):
        load_run("a").table("step")


def test_a_newer_format_is_named():
    record()
    Path("cof/segment-1/manifest.json").write_text('{"format": 3}')
    with pytest.raises(InputError, match="Upgrade cofcallbacks"):
        load_run("cof")


def test_files_cut_anywhere_give_their_whole_rows():
    loop = Loop(CofMem()).steps(6, forward=0.05)
    loop.span("validation", 1.0)
    loop.finish()
    whole = {file: file.read_bytes() for file in Path("cof").rglob("*.jsonl")}

    @settings(max_examples=25, suppress_health_check=list(HealthCheck))
    @given(st.tuples(*(st.integers(0, len(content)) for content in whole.values())), st.sampled_from([b"", b"\0" * 9]))
    def check(lengths, zeros):
        for (file, content), length in zip(whole.items(), lengths, strict=True):
            file.write_bytes(content[:length] + zeros)
        run = load_run("cof")
        for file in whole:
            content = file.read_bytes()
            assert len(run.table(file.stem)) == content.count(b"\n") + content.endswith(b"}")
        steps = run.table("steps")
        assert steps["forward_s"].tolist() == approx([0.05] * len(steps))
        assert run.summary["samples"] == (24 if len(steps) == 6 else None) or not run.summary["complete"]

    check()


def test_what_the_first_release_wrote_opens_whole():
    shutil.copytree(RELEASED, "old")
    expected = json.loads(Path("old/expected.json").read_text())
    run = load_run("old/record")
    assert {key: run.summary[key] for key in expected["summary"]} == approx(expected["summary"])
    assert {table: len(run.table(table)) for table in expected["rows"]} == expected["rows"]
    with Path("old/sweep/summary.csv").open() as file:
        before = list(csv.DictReader(file))
    cof("sweep", "--summary", "old/sweep")
    with Path("old/sweep/summary.csv").open() as file:
        after = list(csv.DictReader(file))
    for old, new in zip(before, after, strict=True):
        assert (new["id"], new["status"], new["rank"]) == (old["id"], old["status"], old["rank"])
        assert float(new["samples_per_s"] or 0) == approx(float(old["samples_per_s"] or 0))


@pytest.mark.parametrize(
    ("words", "key"),
    [
        ("the run record", "record"),
        ("counting samples and tokens", "counting"),
        ("the device's clock", "device_clock"),
        ("logging to WandbLogger", "logger.WandbLogger"),
        ("logging to the record's TensorBoard file", "logger.record"),
        ("cpu energy", "energy.cpu"),
        ("energy of GPU-a", "energy.GPU-a"),
        ("collectives", "comm.overflow"),
    ],
)
def test_the_first_formats_phrases_become_keys_and_are_shown_in_words(words, key):
    write_segment(format=1, unmeasured={words: "it broke"})
    summary = load_run("cof").summary
    assert (summary["unmeasured"][key], words in summary["unmeasured"]) == ("it broke", False)
    assert unmeasured(summary)[0][0].split(", ")[0] == words


def test_accumulation_compares_by_throughput():
    plain = record("plain", steps=200, noise=0.1, settings={"accumulate_grad_batches": 1})
    triple = record("triple", 200, 12, 0.1, {"accumulate_grad_batches": 3}, data=0.003, forward=0.147)
    result = compare([plain, triple])
    assert (result["runs"][1]["exceeds_noise"], result["runs"][1]["phase"]) == (False, None)
    assert result["differences"] == {"accumulate_grad_batches": [1, 3]}


def test_a_slowdown_is_explained_and_trips_the_gate():
    record("base")
    record("slow", data=0.051)
    record("broken", error=RuntimeError("no"))
    done = cof("compare", "base", "slow", "--max-slowdown", 49, status=3)
    assert (
        "B is 50.0% slower than A in samples/s, beyond the noise of 2.0%. The data phase explains 100%" in done.stdout
    )
    judged = json.loads(cof("compare", "slow", "base", "--max-slowdown", 0, "--json").stdout)["runs"][1]
    assert (judged["throughput_ratio"], judged["phase"]) == (approx(2), "data")
    assert "broken is failed" in cof("compare", "base", "broken", "--max-slowdown", 5, status=1).stderr


def test_a_run_without_throughput_is_not_compared():
    with pytest.raises(InputError, match="count_samples"):
        compare([record("a"), record("b", batch=None)])


def test_sql_over_one_segment_or_all():
    record(steps=3)
    record(steps=5)
    query = "SELECT count(*) AS n, sum(samples) AS samples, max(tokens) AS tokens FROM steps"
    assert json.loads(cof("sql", "cof", query, "--json").stdout) == [{"n": 5, "samples": 20, "tokens": None}]
    assert cof("sql", "cof", query, "--segment", "all").stdout.split()[-3:] == ["8", "32", "-"]


@pytest.mark.parametrize(
    "query",
    [
        "COPY (SELECT 1) TO 'cof/segment-1/manifest.json'",
        "SELECT 1; COPY steps TO 'copy.csv'",
        "DELETE FROM steps",
        "SET enable_external_access = true",
        "FROM read_text('cof/segment-1/manifest.json')",
        "SELEC 1",
    ],
)
def test_a_query_reaches_no_file(query):
    record()
    before = {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}
    with pytest.raises(InputError):
        open_tables(Path("cof"), None).query(query)
    assert {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()} == before


def test_export_writes_each_table_and_no_formula():
    loop = Loop().steps(4, forward=0.25)
    loop.recording.record.writer.add("spans", {"step": 1, "kind": "timer", "name": "=1+1", "duration_s": 1.0})
    loop.finish()
    cof("export", "cof", "--csv", "it's", "--parquet", "parquet")
    assert sorted(file.name for file in Path("it's").iterdir()) == ["spans.csv", "steps.csv"]
    assert ",'=1+1," in Path("it's/spans.csv").read_text()
    Path("parquet/memory.parquet").touch()
    assert "memory.parquet was there before" in cof("export", "cof", "--parquet", "parquet").stderr
    assert duckdb.sql("SELECT sum(forward_s) FROM 'parquet/steps.parquet'").fetchall() == [(1.0,)]
    assert duckdb.sql("SELECT name FROM 'parquet/spans.parquet' WHERE kind = 'timer'").fetchall() == [("=1+1",)]
