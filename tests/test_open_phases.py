"""Phases, tables and facts that no reader knows beforehand appear wherever ours do."""

import csv
import json
from pathlib import Path

import duckdb
import pytest
from pytest import approx
from support.commands import COF_SWEEP, cof, run
from support.sweeps import recording
from support.written import as_rank, change, energy, failure, write_segment

from cofcallbacks import load_run
from cofcallbacks.analysis import series
from cofcallbacks.analysis.comparison import compare
from cofcallbacks.cli.opening import open_tables
from cofcallbacks.errors import InputError
from cofcallbacks.report.charts import phase_colours

ODD = ['say "hi"', "it's", "a b", "<b>", "[red]", "=1+1", "a/b~c.d", "{x}`", "größe", "excess", "slowest", "Forward"]


def having(**phases_s):
    """The arguments of a segment in which every step has these phases."""
    return {"phases": list(phases_s), "row": lambda step: {f"{name}_s": s for name, s in phases_s.items()}}


def spent_s(summary):
    return {phase: time_s for phase, time_s in summary["time_s"].items() if time_s}


def test_further_phases_add_up_to_the_wall_time_in_a_stable_order():
    spans = [{"name": name, "duration_s": 1} for name in ("other", "rollout", "export", "data")]
    facts = {"energy": {"devices": ["GPU-a"]}}
    write_segment(**having(rollout=0.1, reward=0.05, generation=0.05), spans=spans, tables=energy(10), facts=facts)
    summary = load_run("cof").summary
    expected_s = {"data": 1, "forward": 0.8, "backward": 1.2, "generation": 1, "reward": 1}
    expected_s |= {"export": 1, "rollout": 3, "other": 1}
    assert (spent_s(summary), list(spent_s(summary))) == (approx(expected_s), list(expected_s))
    assert (summary["wall_s"], summary["complete"]) == (approx(10), True)
    assert list(summary["phase_s"]) == ["forward", "backward", "generation", "reward", "rollout"]
    assert summary["energy_j_estimate"] == approx({phase: 300 * s for phase, s in expected_s.items()}, rel=1e-4)


def test_they_appear_only_in_runs_that_had_them():
    write_segment(**having(rollout=0.1))
    write_segment()
    assert not {"rollout", "generation", "reward"} & load_run("cof").summary["time_s"].keys()
    assert "rollout_s" not in load_run("cof").table("steps")
    assert load_run("cof:all").table("steps").groupby("segment")["rollout_s"].count().tolist() == [20, 0]


def test_a_phase_of_the_warm_up_alone_keeps_its_energy():
    row, facts = lambda step: {"load_s": 1.0} if step == 1 else {}, {"energy": {"devices": ["GPU-a"]}}
    write_segment(phases=["load"], row=row, tables=energy(3), facts=facts)
    assert load_run("cof").summary["energy_j_estimate"]["load"] == approx(300)


def test_steps_without_events_keep_their_further_phases():
    def row(step):
        times_s = {"step_s": 0.3, "forward_s": 0.04, "backward_s": 0.06, "a b_s": 0.2}
        return times_s | {f"host_{name}": s for name, s in times_s.items()}

    folder = write_segment(steps=21, manifest={"clock": "cuda"}, phases=["a b"], row=row)
    *timed, last = map(json.loads, (folder / "rank-0/steps.jsonl").read_text().splitlines())
    untimed = {name: value for name, value in last.items() if name.startswith("host_") or name in ("step", "start_s")}
    (folder / "rank-0/steps.jsonl").write_text("".join(json.dumps(each) + "\n" for each in (*timed, untimed)))
    assert load_run("cof").summary["time_s"]["a b"] == approx(4.2)


def test_a_killed_rank_loses_no_time_to_a_phase_that_its_status_does_not_list():
    change(write_segment(**having(rollout=0.1), status="unfinished") / "rank-0/status.json", phases=[])
    assert spent_s(load_run("cof").summary) == approx({"forward": 0.8, "backward": 1.2, "other": 2})


@pytest.mark.parametrize("names", [ODD[:-1], ODD], ids=["odd", "also ours in another case"])
def test_any_name_stays_text(names):
    write_segment("plain")
    write_segment(**having(**dict.fromkeys(names, 0.01)), spans=[{"name": "=1+1", "duration_s": 1}], ranks=2)
    record = load_run("cof")
    expected_s = dict.fromkeys(names, 0.2) | {"=1+1": 1.2, "forward": 0.8, "backward": 1.2}
    assert spent_s(record.summary) == approx(expected_s)
    steps = record.table("steps")
    assert [steps[f"{clock}{name}_s"].sum() for clock in ("", "host_") for name in names] == approx(
        [0.4] * 2 * len(names)
    )
    assert series.phases_over_steps(record.rows)["slowest_s"].max() == approx(0.01)
    for said in (cof("read", "cof").stdout, cof("compare", "plain", "cof").stdout):
        assert all(f"{name}  " in said for name in names)
    tables = open_tables(Path("cof"), None)
    tables.export(Path("out"), "csv")
    tables.export(Path("out"), "parquet")
    with Path("out/steps.csv").open(encoding="utf-8") as file:
        first = next(csv.DictReader(file))
    assert (first["'=1+1_s"], first['say "hi"_s'], first["forward_s"]) == ("0.01", "0.01", "0.04")
    assert duckdb.sql("""SELECT sum("it's_s") FROM 'out/steps.parquet'""").fetchall() == [approx((0.4,))]
    assert tables.query('SELECT max("<b>_s") FROM steps')[1] == [(0.01,)]


def test_ranks_may_differ_in_their_phases_by_case_alone():
    folder = write_segment(ranks=2, **having(rollout=0.1))
    as_rank(folder, 1, **having(Rollout=0.3))
    with (folder / "rank-1/steps.jsonl").open("a") as file:
        file.write('{"step": 21, "Roll')
    record = load_run("cof")
    assert [record.summary["time_s"][name] for name in ("rollout", "Rollout")] == approx([1, 3])
    assert record.table("steps")[["rollout_s", "Rollout_s"]].sum().tolist() == approx([2, 6])
    query = "SELECT count(*), sum(rollout_s), sum(Rollout_s_2), sum(host_Rollout_s_2) FROM steps"
    assert open_tables(Path("cof"), None).query(query)[1] == [approx((40, 2, 6, 6))]


def test_a_sweeps_runs_may_differ_in_their_phases():
    body = "train(phases=[mode], row=lambda step: {mode + '_s': 0.1})"
    run(COF_SWEEP, recording(body, {"mode": ["plan", "Plan", "act"]}))
    query = "SELECT mode, count(plan_s), count(Plan_s_2), count(act_s) FROM steps JOIN runs USING (run) GROUP BY mode"
    counted = open_tables(Path("cof_sweeps/grid"), None).query(query)[1]
    assert sorted(counted) == [("Plan", 0, 20, 0), ("act", 0, 0, 20), ("plan", 20, 0, 0)]


def test_a_comparison_names_a_phase_that_only_one_run_has():
    write_segment("a")
    write_segment("b", **having(rollout=0.1), spans=[{"name": "export", "duration_s": 2}])
    judged = compare([load_run("a"), load_run("b")])["runs"][1]
    assert (judged["phase"], judged["phase_share"], judged["outside_phase"]) == ("rollout", approx(1), "export")


@pytest.mark.parametrize("name", ["rollout", "excess", "{lost_s}"])
def test_the_rules_name_a_further_phase(name):
    write_segment("stall", phases=[name], row=lambda step: {f"{name}_s": 2.0} if step == 9 else {})
    write_segment("slowdown", steps=60, phases=[name], row=lambda step: {f"{name}_s": step / 500})
    as_rank(write_segment("straggler", ranks=2, row=lambda step: {"backward_s": 0.16}), 1, **having(**{name: 0.1}))
    said = {
        "stall": f"1 of 20 steps lost 2.00 s in the {name} phase. Step 9 took 2.10 s, against a usual 100.0 ms.",
        "slowdown": f"A step grew from 116.0 ms to 216.0 ms over the run, most in {name}.",
        "straggler": f"Rank 1 spends 100.0 ms more in {name} than the others, who wait for it: 50% of a step.",
    }
    for kind, evidence in said.items():
        assert [(each["kind"], each["evidence"]) for each in load_run(kind).summary["findings"]] == [(kind, evidence)]


def test_a_failure_in_a_further_phase_names_it():
    write_segment(**having(rollout=0.1), status="failed", failure=failure("KeyError", 3, "My Rollout"))
    assert cof("read", "cof").stdout.startswith("Failed on rank 0, at step 3, in My Rollout: KeyError")


def test_every_phase_has_its_own_colour():
    names = ["data", "forward", "generation", "reward", *map(str, range(64)), "other"]
    assert len(set(phase_colours(names).values())) == len(names)


NOTES = {"notes": {"filename": "VARCHAR", "order": "BIGINT", "rank": "BIGINT"}}


def test_a_declared_table_is_offered_and_checked():
    notes = {"notes": [{"filename": "=b", "order": 2}, {"filename": "a", "order": 1}]}
    folder = write_segment(ranks=2, declared=NOTES, tables=notes)
    as_rank(folder, 1, declared={"notes": {"order": "DOUBLE"}}, tables={"notes": [{"order": 0.5}]})
    record = load_run("cof")
    assert record.table("notes").fillna("").to_numpy().tolist() == [[1, 0, "=b", 2], [1, 0, "a", 1], [1, 1, "", 0.5]]
    assert json.loads(cof("sql", "cof", 'SELECT sum("order") AS n FROM notes', "--json").stdout) == [{"n": 3.5}]
    cof("export", "cof", "--csv", "out")
    assert Path("out/notes.csv").read_text().splitlines()[:2] == ["segment,rank,filename,order", "1,0,'=b,2.0"]
    with pytest.raises(InputError, match="Did you mean 'notes'"):
        record.table("note")
    assert record.summary["complete"] is True
    (folder / "rank-0/notes.jsonl").write_text('{"filename": "a", "order": 1}\n{"filen')
    summary = load_run("cof").summary
    assert (summary["unmeasured"]["rows"], summary["samples"]) == ("rank 0 has 1 of its 2 rows of notes", 160)


def test_facts_that_no_class_describes_are_passed_on():
    folder = write_segment(ranks=2, facts={"noise": {"levels": [1, float("inf")]}, "comm": {"overflowed": 1}})
    as_rank(folder, 1, facts={"noise": {}, "late": 3})
    assert load_run("cof").summary["probes"] == {"late": 3, "noise": {"levels": [1, "inf"]}}
