"""Records too long to hold, and records that are read as they grow. The limits are lowered, so that short ones do."""

import json
import random
import shutil
import tempfile
import threading
from pathlib import Path

import duckdb
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from support.commands import cof, wait_until
from support.written import START_S, as_rank, change, energy, write_rows, write_segment

from cofcallbacks import load_run
from cofcallbacks.analysis import database, new_lines, rows, series, step_stream
from cofcallbacks.analysis.comparison import compare
from cofcallbacks.analysis.following import Following
from cofcallbacks.cli.opening import open_tables
from cofcallbacks.errors import InputError
from cofcallbacks.report import latest_page
from cofcallbacks.schema import GIB, MIB

STEPS = 2400
SAMPLED = ("findings", "p50", "p95", "warm_up")


@pytest.fixture
def shorten(monkeypatch):
    def lower_the_limits():
        monkeypatch.setattr(rows, "WHOLE_ROWS_MOST", 0)
        monkeypatch.setattr(step_stream, "ROWS_MOST", 1000)
        monkeypatch.setattr(new_lines, "PIECES_BYTES", 100_000)
        monkeypatch.setattr(database, "SHORT_BYTES_MOST", 0)

    return lower_the_limits


def noisy(changes=lambda step: {}, seed=0):
    noise = random.Random(seed)
    return lambda step: {"forward_s": noise.uniform(0.039, 0.041), "tokens": 90 + step % 7} | changes(step)


def leaf_values(value, path=""):
    """Without the findings, and the figures that come from the sample."""
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    parts = (leaf_values(each, f"{path}.{key}") for key, each in items if key not in SAMPLED)
    return {key: each for part in parts for key, each in part.items()}


def about(values, share):
    return {key: approx(value, rel=share) if isinstance(value, float) else value for key, value in values.items()}


def assert_alike(condensed, whole):
    assert leaf_values(condensed) == about(leaf_values(whole), 1e-6)
    assert condensed["step_s"] == approx(whole["step_s"], rel=0.03)
    assert [(each["kind"], each["rank"]) for each in condensed["findings"]] == [
        (each["kind"], each["rank"]) for each in whole["findings"]
    ]
    for one, other in zip(condensed["findings"], whole["findings"], strict=True):
        assert one["figures"] == about(other["figures"], 0.03)


def healthy():
    calls = [{"step": step, "start_s": START_S, "op": "all_reduce", "bytes": 8} for step in range(STEPS)]
    write_segment(steps=STEPS, ranks=2, row=noisy(), tables={"collectives": calls})


def stalling():
    stalls = {7: 2.0, 1201: 30.0, STEPS - 3: 5.0}
    write_segment(steps=STEPS, ranks=2, row=noisy(lambda step: {"data_s": stalls.get(step, 0.0)}))


def straggling():
    folder = write_segment(steps=STEPS // 2, ranks=3, row=noisy())
    as_rank(folder, 2, steps=STEPS // 2, row=noisy(lambda step: {"other_s": 0.04, "backward_s": 0.02}))


def slowing():
    write_segment(steps=STEPS, row=noisy(lambda step: {"backward_s": 0.06 + step / 20_000}))


def waiting_every_fourth_step():
    write_segment(steps=STEPS, row=noisy(lambda step: {"data_s": 0.15 * (step % 4 == 1)}))


def diverging():
    folder = write_segment(steps=STEPS, ranks=2, row=noisy())
    as_rank(folder, 1, steps=STEPS, row=noisy(lambda step: {"non_finite": step == 300 or step >= 1234}))


def leaking():
    levels = {"mm_bytes": 0, "mr_bytes": 0, "rss_bytes": 0, "resting": True, "phase": "other", "source": "cuda"}
    samples = [{"step": step, "start_s": step, "ma_bytes": step * MIB} | levels for step in range(10, STEPS, 10)]
    facts = {"memory": {"source": "cuda", "limit_bytes": 8 * GIB, "peak_bytes": 3 * GIB}}
    write_segment(steps=STEPS, row=noisy(), tables={"memory": samples}, facts=facts)


def validating_alone():
    """Rank 0 validates after every seventh step, and rank 1 waits for it in its next backward."""
    turns = [{"step": step, "name": "validation", "duration_s": 0.5} for step in range(7, STEPS // 2, 7)]
    waits = noisy(lambda step: {"backward_s": 0.06 + 0.5 * (step % 7 == 1 and step > 1)})
    as_rank(write_segment(steps=STEPS // 2, ranks=2, row=noisy(), spans=turns), 1, steps=STEPS // 2, row=waits)


def uneven():
    """Some steps generate, some are uncounted, and one rank compiles."""

    def row(step):
        generating = {"generation_s": 0.05, "generated_tokens": 50} if step % 3 == 0 else {}
        return generating | ({"samples": None} if step % 11 == 0 else {})

    folder = write_segment(steps=STEPS, ranks=2, phases=["generation"], row=noisy(row))
    compiling = noisy(lambda step: row(step) | {"compiled": step % 97 == 0})
    as_rank(folder, 1, steps=STEPS, phases=["generation"], row=compiling)


def with_lost_rows():
    file = write_segment(steps=STEPS, ranks=2, row=noisy()) / "rank-1/steps.jsonl"
    lines = file.read_text().splitlines(keepends=True)
    file.write_text("".join([*lines[:200], '{"step": 201, "sa\n', *lines[201:600], '{"step": 6']))


def on_a_device():
    """The last steps got no events."""
    folder = write_segment(steps=STEPS, row=noisy(), manifest={"clock": "cuda", "device_kind": "cuda"})
    written = [json.loads(line) for line in (folder / "rank-0/steps.jsonl").read_text().splitlines()]
    for row in written[-40:]:
        row |= {f"host_{name}": row.pop(name) for name in ("step_s", "forward_s", "backward_s")}
    write_rows(folder / "rank-0/steps.jsonl", written)


@pytest.mark.parametrize(
    ("write", "kinds"),
    [
        (healthy, []),
        (stalling, ["stall"]),
        (straggling, ["straggler"]),
        (slowing, ["slowdown"]),
        (waiting_every_fourth_step, ["input"]),
        (diverging, ["diverged"]),
        (leaking, ["memory_leak"]),
        (validating_alone, ["validation"]),
        (uneven, []),
        (with_lost_rows, []),
        (on_a_device, []),
    ],
)
def test_a_condensed_record_says_what_the_whole_one_does(write, kinds, shorten):
    write()
    whole = load_run("cof")
    assert [finding["kind"] for finding in whole.summary["findings"]] == kinds
    shorten()
    condensed = load_run("cof")
    assert len(condensed.rows.steps) < len(whole.rows.steps) / 2
    assert_alike(condensed.summary, whole.summary)


def test_stalls_and_spikes_are_exact_though_no_sample_has_them(shorten):
    stalling()
    shorten()
    run = load_run("cof")
    figures = run.summary["findings"][0]["figures"]
    assert (figures["stalls"], figures["step"], figures["lost_s"]) == (3, 1201, approx(37, abs=0.005))
    assert series.phases_over_steps(run.rows).nlargest(3, "step_s")["slowest_step"].tolist() == [1201, STEPS - 3, 7]


def test_more_stalls_than_can_be_kept_are_counted_from_the_sample(shorten):
    write_segment(steps=4 * STEPS, row=noisy(lambda step: {"other_s": 1.0 * (step % 12 == 0)}))
    shorten()
    figures = load_run("cof").summary["findings"][0]["figures"]
    # 500 are kept, and about 20 stand for the rest.
    assert (figures["stalls"], figures["lost_s"]) == approx((800, 800), rel=0.15)


def test_joined_energy_windows_keep_the_total_and_the_highest_power(shorten, monkeypatch):
    windows = energy(240)
    windows["energy"][100]["energy_j"] = 900.0
    write_segment(steps=STEPS, tables=windows, facts={"energy": {"devices": ["GPU-a"]}})
    shorten()
    monkeypatch.setattr(rows, "ENERGY_ROWS_MOST", 30)
    run = load_run("cof")
    assert len(run.rows.energy) <= 31
    assert (run.summary["energy_j"], series.power_over_time(run.rows)["GPU-a"].max()) == (72_600, 900)
    assert run.summary["j_per_sample"] == approx((72_600 - 150) / (4 * (STEPS - 5)))


def test_long_records_are_compared(shorten):
    write_segment("a", steps=STEPS)
    write_segment("b", steps=STEPS, row=lambda step: {"data_s": 0.025})
    shorten()
    judged = compare([load_run("a"), load_run("b")])["runs"][1]
    assert (judged["slowdown_pct"], judged["phase"], judged["exceeds_noise"]) == (approx(20), "data", True)


@settings(max_examples=25)
@given(st.lists(st.integers(0, 700), max_size=6), st.integers(1, 200))
def test_each_line_is_handed_out_once_however_the_file_grows(sizes, piece_bytes):
    text = b"".join(b'{"step": %d, "name": "}"}\n' % step for step in range(25))
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(new_lines, "PIECES_BYTES", piece_bytes)
        file, lines, read = Path(folder, "steps.jsonl"), new_lines.NewLines(), []
        for size in (*sorted(sizes), len(text)):
            file.write_bytes(text[:size])
            assert lines.look([(0, file)])
            while lines.unread:
                read += [line for _, piece in lines.pieces(lines.unread) for line in piece.splitlines() if line]
    assert [json.loads(line)["step"] for line in read] == list(range(25))


@pytest.fixture
def bytes_read(monkeypatch):
    sizes, pieces = [], new_lines.NewLines.pieces

    def counted(self, parts):
        for rank, text in pieces(self, parts):
            sizes.append(len(text))
            yield rank, text

    monkeypatch.setattr(new_lines.NewLines, "pieces", counted)
    return sizes


def test_a_growing_record_is_read_once_and_ends_as_the_whole_one(shorten, bytes_read):
    validating_alone()
    whole, texts = load_run("cof").summary, {file: file.read_bytes() for file in Path("cof").rglob("*.jsonl")}
    shorten()
    following = Following(Path("cof"))
    for share in (0.1, 0.5, 0.51, 1):
        for file, text in texts.items():
            file.write_bytes(text[: int(share * len(text))])
        run = following.run()
        lines = sum(file.read_text().count("}") for file in texts if file.name == "steps.jsonl")
        assert run.rows.sums["weight"].sum() == lines
    assert_alike(run.summary, whole)
    assert sum(bytes_read) == sum(map(len, texts.values()))


@pytest.mark.parametrize("steps", [30, 1100])
def test_following_notices_what_is_not_growth(steps, shorten):
    shorten()
    following = Following(Path("cof"))

    def now(key):
        return following.run().summary[key]

    def anew(**segment):
        shutil.rmtree("cof", ignore_errors=True)
        return write_segment(steps=steps, **segment)

    file = anew() / "rank-0/steps.jsonl"
    assert now("samples") == 4 * steps
    file.write_text("".join(file.read_text().splitlines(keepends=True)[:10]))
    assert now("unmeasured")["rows"] == f"rank 0 has 10 of its {steps:,} rows of steps"
    anew(row=lambda step: {"samples": 5})
    assert now("samples") == 5 * steps
    anew(ranks=2, row=lambda step: {"samples": 5})
    assert now("samples") == 10 * steps
    # A row may have a phase before its status lists it.
    folder = anew(row=lambda step: {"reward_s": 0.5})
    assert "reward" not in now("time_s")
    change(folder / "rank-0/status.json", phases=["reward"])
    assert now("time_s")["reward"] == approx(steps / 2)
    write_rows(folder / "rank-0/spans.jsonl", [{"step": 3, "kind": "phase", "name": "checkpoint", "duration_s": 2.0}])
    assert now("time_s")["checkpoint"] == 2
    write_segment(steps=7)
    assert (now("segment"), now("steps"), following.run(1).summary["steps"]) == (2, 7, steps)


def test_a_long_records_page_is_the_last_one_until_the_next_is_made(monkeypatch):
    write_segment(steps=20)
    made, may_go_on, run_page = [], threading.Event(), latest_page.run_page

    def held_up(run):
        assert not made or may_go_on.wait(60)
        made.append(run_page(run))
        return made[-1]

    monkeypatch.setattr(latest_page, "_CURRENT_BYTES_MOST", 0)
    monkeypatch.setattr(latest_page, "run_page", held_up)
    page = latest_page.LatestPage(Path("cof"), None)
    write_segment(steps=30)
    assert "20 steps" in page().subtitle
    may_go_on.set()
    wait_until(lambda: "30 steps" in page().subtitle)
    assert [page() is made[1] for _ in range(3)] == [True] * 3
    assert len(made) == 2


def test_a_long_record_is_queried_in_order_and_shows_no_other_file(shorten):
    record = Path("it's [a] *run")
    write_segment(record, steps=STEPS, ranks=3)
    shorten()
    tables = open_tables(record.absolute(), None)
    places = [(rank, step) for rank in range(3) for step in range(1, STEPS + 1)]
    assert tables.query("SELECT rank, step FROM steps")[1] == places
    tables.export(Path("out"), "parquet")
    assert duckdb.sql("SELECT rank, step FROM 'out/steps.parquet'").fetchall() == places
    for other in ("out/steps.parquet", "*/segment-1/manifest.json", "*/segment-1/rank-0/*"):
        with pytest.raises(InputError, match="disabled by configuration"):
            tables.query(f"FROM steps, read_blob('{Path(other).absolute()}')")


@pytest.mark.slow
def test_many_rows_are_printed_as_one_array_or_counted():
    write_segment(steps=STEPS)
    printed = cof("sql", "cof", "SELECT step FROM steps", "--json").stdout
    assert printed == json.dumps([{"step": step} for step in range(1, STEPS + 1)], indent=2) + "\n"
    many = "SELECT a.step, b.step FROM steps AS a, steps AS b WHERE b.step <= 30; -- all of them"
    assert "... and 71,000 more rows" in cof("sql", "cof", many).stdout
    assert cof("sql", "cof", "FROM spans", "--json").stdout == "[]\n"
