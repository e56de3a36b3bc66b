"""A finished run is analysed once, and again whenever anything that its figures came from has changed."""

import errno
import os
import shutil
from pathlib import Path

import pytest
from pytest import approx
from support.commands import ROOT, write_json
from support.written import write_segment

from cofcallbacks.store import paths
from cofcallbacks.sweep import folder, kept_figures, trainings
from cofcallbacks.sweep.launch import summarise_sweep
from cofcallbacks.sweep.results import Results

RUN = Path("sweep/runs/a-1")
STEPS = RUN / "segment-1/rank-0/steps.jsonl"


@pytest.fixture
def analysed(monkeypatch):
    """A sweep of one run at 40 samples a second, ranked once. The list has each analysis since."""
    write_segment(RUN, metrics={"score": 0.5})
    folder.write_result(RUN, {"status": "completed", "duration_s": 3.0, "segment": 1, "segments": [1]})
    manifest = {"format": 2, "metric": {"name": "samples_per_s", "goal": None}}
    write_json("sweep/sweep.json", manifest | {"configurations": {"a": {"parameters": {}, "runs": ["a-1"]}}})
    assert speed() == approx(40)
    runs, analyse = [], trainings.figures_and_logged
    monkeypatch.setattr(trainings, "figures_and_logged", lambda run, result: runs.append(run) or analyse(run, result))
    monkeypatch.setattr(kept_figures, "_unwritten", {})
    return runs


def speed(sweep="sweep"):
    (only,) = Results(Path(sweep)).ranked()
    return only.mean("samples_per_s") or only.status


def test_no_row_is_read_again_not_even_of_a_copy(analysed):
    shutil.copytree("sweep", "copy", copy_function=shutil.copy)
    assert [speed(), speed("copy")] == approx([40, 40])
    result = Results(Path("sweep")).of_run("a-1")
    assert (result["logged"], result["figures"]["duration_s"], analysed) == ({"score": 0.5}, 3.0, [])


def test_an_edit_that_keeps_the_size_and_the_time_is_noticed(analysed):
    before = STEPS.stat()
    STEPS.write_text(STEPS.read_text().replace('"samples": 4', '"samples": 8'))
    while STEPS.stat().st_ctime_ns == before.st_ctime_ns or STEPS.stat().st_mtime_ns != before.st_mtime_ns:
        os.utime(STEPS, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert ([speed(), speed()], len(analysed)) == (approx([80, 80]), 1)


@pytest.mark.parametrize("name", ["rank-0/steps.jsonl", "rank-0/status.json", "manifest.json", "rank-0", ""])
def test_a_loss_is_noticed_and_so_is_its_repair(analysed, name):
    (RUN / "segment-1" / name).rename("aside")
    assert ([speed(), speed()], len(analysed)) == (["incomplete"] * 2, 1)
    Path("aside").rename(RUN / "segment-1" / name)
    assert speed() == approx(40)


@pytest.mark.parametrize("damage", [lambda text: text[:50], lambda text: "[]", lambda text: text.replace("0.5", "0.9")])
def test_damaged_figures_are_worked_out_again(analysed, damage):
    kept = RUN / kept_figures.FILE
    kept.write_text(damage(kept.read_text()))
    assert (Results(Path("sweep")).of_run("a-1")["logged"], len(analysed)) == ({"score": 0.5}, 1)


def test_an_upgrade_is_noticed(analysed, monkeypatch):
    monkeypatch.setattr(kept_figures, "VERSION", "99")
    monkeypatch.setattr(kept_figures, "_our_code", kept_figures._our_code.__wrapped__)
    assert ([speed(), speed()], len(analysed)) == (approx([40, 40]), 1)


def test_a_read_only_folder_of_format_1_ranks_and_is_analysed_once_a_process(analysed, monkeypatch, capsys):
    def read_only(*arguments):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    old = Path(shutil.copytree(ROOT / "tests/records/format-1/sweep", "old"))
    monkeypatch.setattr(paths, "write_atomically", read_only)  # Modes do not hold for root.
    summarise_sweep(Results(old))
    assert "old cannot be written (Read-only file system)" in capsys.readouterr().out
    ranked = Results(old).ranked()
    assert ranked[0].rank == 1
    assert len(analysed) == sum(len(candidate.figures) for candidate in ranked)
