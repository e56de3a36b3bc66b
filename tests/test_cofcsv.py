"""`cofcsv` adds rows to a file of its own, and to one that a spreadsheet saved again."""

import csv
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cofcallbacks import ReplayEnergyMonitor
from cofcallbacks.by_hand.writers import Writers
from cofcallbacks.errors import InputError
from cofcallbacks.store.cells import defuse


def save(*written, cofcsv=None, folder="."):
    """Without `cofcsv`, as another process would."""
    cofcsv = cofcsv or Writers().csv
    for row in written:
        cofcsv("t").write(row)
    cofcsv.save(folder)


def table(folder="."):
    with Path(folder, "t.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("name", ["q|k|v", "a;b;c", "a\tb", "sep=;", "sep=x"])
@pytest.mark.parametrize("same_process", [True, False])
def test_a_name_with_a_separator_stays_one_column(name, same_process):
    cofcsv = Writers().csv if same_process else None
    for row in ({name: name}, {"step": 2}, {name: 3, "step": 3}):
        save(row, cofcsv=cofcsv)
    assert table() == [[name, "step"], [name, ""], ["", "2"], ["3", "3"]]


@pytest.mark.parametrize("name", ["", " ", "\ufeff", "\ufeffloss"])
def test_a_name_that_cannot_be_seen_keeps_its_column(name):
    for row in ({name: 1}, {name: 2}, {"step": 3}, {name: 4}):
        save(row)
    assert table() == [[name, "step"], ["1", ""], ["2", ""], ["", "3"], ["4", ""]]


NAMES = st.text('ab,;|\t" \n\ufeff', max_size=4).filter(lambda name: defuse(name) == name)
ROWS = st.dictionaries(NAMES, st.text('1,;|" \né', max_size=4), min_size=1, max_size=3)


@given(st.lists(st.lists(ROWS, min_size=1, max_size=2), min_size=1, max_size=4))
def test_whatever_was_saved_reads_back(saves):
    written = [row for rows in saves for row in rows]
    columns = list(dict.fromkeys(name for row in written for name in row))
    with tempfile.TemporaryDirectory(dir=".") as folder:
        for rows in saves:
            save(*rows, folder=folder)
        assert table(folder) == [columns, *([row.get(name, "") for name in columns] for row in written)]


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("added", ["step", "new"])
@pytest.mark.parametrize("header", [["step", "q|k|v"], ["step", "loss, mean, all"], ["step", "a;b;c"]])
def test_a_file_that_a_spreadsheet_saved_again_keeps_its_cells(header, added, separator):
    with Path("t.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=separator).writerows([header, [1, "0,5"], ["", ""]])
    save({added: 2})
    if added == "step":
        assert table() == [header, ["1", "0,5"], ["2", ""]]
    else:
        assert table() == [[*header, "new"], ["1", "0,5", ""], ["", "", "2"]]


@pytest.mark.parametrize(("cell", "added"), [("1", "q|k|v"), ("1|2|3", "q|k|v"), ("1", "q")])
def test_one_column_that_has_lost_its_quotes_stays_one(cell, added):
    Path("t.csv").write_text(f"q|k|v\n{cell}\n")
    save({added: 2})
    assert [row[0] for row in table()[:2]] == ["q|k|v", cell]


def test_a_file_saved_again_at_the_same_size_is_noticed():
    cofcsv = Writers().csv
    save({"a": 1, "b": 2}, cofcsv=cofcsv)
    Path("t.csv").write_bytes(Path("t.csv").read_bytes().replace(b",", b";"))
    save({"a": 3, "b": 4}, cofcsv=cofcsv)
    assert table() == [["a", "b"], ["1", "2"], ["3", "4"]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [("x,y;z\n1,5;2\n", "at ',' and at ';'"), ('a;b\n1;"2\n', "line 2"), ("a;b\n1;2;3\n", "wider than its header")],
)
def test_a_file_that_cannot_be_told_is_left_alone(text, cause):
    Path("t.csv").write_text(text)
    cofcsv = Writers().csv
    with pytest.raises(InputError, match=cause):
        save({"a": 1}, cofcsv=cofcsv)
    cofcsv.save("elsewhere")
    assert (Path("t.csv").read_text(), table("elsewhere")) == (text, [["a"], ["1"]])


def test_a_very_long_cell_does_not_stop_the_next_save():
    save({"weights": "1" * 200_000})
    save({"step": 2})
    assert Path("t.csv").read_text() == f"weights,step\n{'1' * 200_000},\n,2\n"


@pytest.mark.parametrize("hint", ["", "sep=;\n"])
def test_an_energy_log_with_semicolons_is_replayed(hint):
    Path("log.csv").write_text(f"{hint}start_time;window_name;elapsed_time;gpu0_energy\n1,5;q|k|v, all;0,25;70,5\n")
    replay = ReplayEnergyMonitor(log_file="log.csv")
    replay.begin_window("q|k|v, all")
    measured = replay.end_window("q|k|v, all")
    assert (measured.time, measured.total_energy) == (0.25, 70.5)
