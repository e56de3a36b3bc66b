"""What people see: the closing table, `cof read`, the page's text, TensorBoard's text tab and speedscope's file."""

import html
import json
import re
import sys
import threading
from pathlib import Path

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from pytest import approx
from rich.console import Console
from support import planted
from support.commands import COF, cof, refused
from support.simulated import Clock
from support.written import failure, write_segment
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.plugin_util import markdown_to_safe_html
from torch.utils.tensorboard import SummaryWriter

from cofcallbacks import CofTimer, cofrecord, load_run
from cofcallbacks.analysis.speedscope import speedscope_file
from cofcallbacks.errors import CofError
from cofcallbacks.report import board, content
from cofcallbacks.report.ending import ending
from cofcallbacks.report.finding import shown
from cofcallbacks.report.page import render_panels
from cofcallbacks.report.run_page import run_page
from cofcallbacks.report.terminal import print_summary

MARKUP = "<b>*x*</b> [a](b) __init__"


def finding(kind="input", **keys):
    return {
        "kind": kind,
        "rank": None,
        "speedup": 1.5,
        "steady_speedup": 2.0,
        "evidence": "A step waits 50.0 ms for data, 50% of its 100.0 ms. Most of that is one line of the data set.",
        "advice": "`num_workers` is 0, so batches are made between steps. Raise it, or prepare the samples beforehand.",
        "where": [{"file": str(Path("src/data.py").absolute()), "line": 12, "function": "load", "share": 0.8}],
        "owner": "Images",
        "change": {"setting": "num_workers", "now": 0, "proposed": 2},
        "figures": {},
    } | keys


def usual_run(*findings, **segment):
    """With every phase of a trainer, and every line of figures."""
    spans = [{"name": name, "duration_s": 0.1} for name in ("startup", "validation", "checkpoint")]
    times_s = {"data_s": 0.001, "optimizer_s": 0.002, "other_s": 0.001}
    write_segment(**{"steps": 100, "spans": spans, "row": lambda step: times_s} | segment)
    run = load_run("cof")
    run.summary["findings"], run.summary["peak_memory_bytes"] = list(findings), 2**31
    run.summary["memory"] = dict.fromkeys(("ma_bytes", "mm_bytes", "mr_bytes", "rss_bytes"), 2**30)
    run.summary["memory"] |= {
        f"{part}_bytes": 2**27 for part in ("parameters", "gradients", "optimizer", "activations")
    }
    run.summary["memory"] |= {"source": "mallinfo2", "peak_phase": "backward", "peak_step": 7}
    run.summary["energy_devices"] = [{"device": "cpu package-0", "shared": False}]
    run.summary.update(energy_j=3000.0, power_w=280.0, j_per_sample=7.5)
    return run


def terminal(run, width=160, **options):
    out = Console(width=width, markup=False, highlight=False)
    with out.capture() as said:
        print_summary(out, run.summary, run.path, **options)
    return said.get()


def text_of(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", markup)).split())


@pytest.mark.parametrize("width", [80, 100])
@pytest.mark.parametrize("count", [0, 1, 2, 5])
def test_the_closing_table_fits_a_screen_and_begins_with_the_verdict(width, count):
    said = terminal(usual_run(*(finding(f"kind{index}") for index in range(count))), width, short=True)
    lines = said.splitlines()
    assert (len(lines) <= 23, max(map(len, lines)) <= width) == (True, True), said
    assert lines[0].startswith("kind0: up to 1.50x faster" if count else "No findings")
    assert not re.search(r"\b(MA|MM|MR|p50|p95|clock)\b", said)
    assert all(word in said for word in ("forward", "whole step", "samples/s", "peak resident 2.00 GiB", "3,000 J"))
    assert said.count("up to 1.50x") == min(count, 2)
    assert ("And 3 more findings: kind2, kind3, kind4." in lines) == (count == 5)


def test_a_failure_comes_before_the_findings():
    said = terminal(usual_run(finding(), status="failed", failure=failure("KeyError: 'y'")), short=True)
    assert said.startswith("Failed on rank 0, at step 1, in forward: KeyError: 'y'\n\ninput: up to")


def test_a_finding_shows_its_gains_its_line_its_owner_and_its_change():
    run = usual_run(finding(owner=MARKUP))
    lines = terminal(run).splitlines()
    assert lines[0] == "input: up to 1.50x faster without it (2.00x in a long run)"
    assert lines[2] == f"  Cause: in {MARKUP}; at src/data.py:12 in load (80%)"
    assert lines[4] == "  Change: num_workers from 0 to 2"
    page = render_panels(run_page(run))
    wanted = ("2.00x in a long run", MARKUP, "src/data.py:12 in load (80%)", "num_workers from 0 to 2")
    assert ([text in text_of(page) for text in wanted], "<b>" in page) == ([True] * 4, False)


def test_a_finding_repeats_nothing():
    file = Path("src/data.py").absolute()
    text = shown(finding(evidence=f"`Images` spends it at {file}:12.", steady_speedup=1.51))
    assert (text.title, text.cause) == ("input: up to 1.50x faster without it", [])
    assert text.evidence == "`Images` spends it at src/data.py:12."
    assert len(shown(finding(evidence="ImagesToo is at data.py:120.")).cause) == 2
    assert shown(finding("startup", steady_speedup=1.0)).title.endswith("(no gain in a long run)")
    elsewhere = [{"file": "/opt/lib.py", "line": 1, "function": "f", "share": None}]
    text = shown(finding("leak", speedup=None, steady_speedup=None, where=elsewhere, owner=None, change=None))
    assert (text.title, text.cause, text.change) == ("leak", [("at", "/opt/lib.py:1 in f")], None)


def test_the_parts_of_a_phase_and_the_workers_are_shown():
    run = usual_run()
    run.summary["inside_s"] = {"validation": {"model": 1.0, "loader": 3.0, "metrics": 0}, "startup": {"warm_up": 2.0}}
    run.summary["memory"] |= {"workers": 4, "workers_bytes": 3 * 2**30}
    said, page = " ".join(terminal(run).split()), text_of(render_panels(run_page(run)))
    assert "in validation loader 3.00 s, model 1.00 s in startup warm-up 2.00 s" in said
    assert "in validation: loader 3.00 s, model 1.00 s" in page
    assert "; 4 loader workers with 3.00 GiB" in said


def test_what_was_not_measured_takes_one_line_unless_verbose():
    write_segment(launched=True)
    last = terminal(load_run("cof"), 80).splitlines()[-1]
    assert re.fullmatch(r"Not measured: .*, and \d+ more\. --verbose says why\.", last) and len(last) <= 80
    assert "gpu: there is no trace; run it with `-p time,mem,profile`" in cof("read", "cof", "--verbose").stdout
    write_segment("edited")
    assert "there is no trace; add CofProfiler()" in terminal(load_run("edited"), verbose=True)


def stack(frame, seconds, phase="data", process="main", line=None, call=None, step=1):
    place = {"file": str(Path("train.py").absolute()), "line": line, "function": "load"} if line else {}
    row = {"step": step, "last_step": step, "phase": phase, "process": process, "frame": frame, "samples": 1}
    return row | {"seconds": seconds, "call": call} | place


def hook(name, method, seconds):
    row = {"step": 20, "name": name, "hook": method, "kind": "callback", "phase": "other", "calls": 20}
    return row | {"seconds": seconds, "phase_s": seconds}


def tables():
    frames = [("main", "train.py", 3, None), ("load", "train.py", 9, 0), ("open", "PIL.py", 5, 1), ("x", "y.py", 1, 77)]
    keys = ("function", "file", "line", "caller")
    return {
        "frames": [{"frame": index} | dict(zip(keys, frame, strict=True)) for index, frame in enumerate(frames)],
        "stacks": [
            *(stack(2, 0.25, line=9, call="PIL.open", step=step) for step in (1, 2)),
            *(stack(1, 0.375, line=9), stack(0, 0.125, line=3), stack(3, 1.0)),
            *(stack(1, line, process="worker", line=line) for line in (1, 2, 3, 4)),
            stack(3, 0.5, "forward"),
        ],
        "hook_calls": [hook("Tidy", "on_step_end", 0.5), hook("Tidy", "on_log", 0.25), hook(MARKUP, "on_log", 0.01)],
        "modules": [
            {"name": "h.*", "type": "Block", "calls": 6, "forward_s": 0.1, "backward_s": 0.2, "activation_bytes": 2048},
            {"name": "Net", "type": "Net", "calls": 3, "forward_s": 0.2, "backward_s": 0.3},
        ],
    }


def test_lines_hooks_and_modules_are_summed_up_and_shown():
    write_segment(ranks=2, tables=tables())
    run = load_run("cof")
    captured = run.summary["captured"]
    assert [[line[key] for key in ("process", "line", "call", "seconds", "share")] for line in captured["lines"]] == [
        *(["worker", line, None, line, approx(line / 10)] for line in (4, 3, 2)),
        ["main", 9, "PIL.open", 0.875, 0.4375],
        ["main", 3, None, 0.125, 0.0625],
    ]
    tidy = {"name": "Tidy", "kind": "callback", "calls": 40, "seconds": 0.75, "costliest": "on_step_end"}
    assert captured["hooks"][0] == tidy
    assert captured["modules"] == [tables()["modules"][1] | {"activation_bytes": None}, tables()["modules"][0]]
    page = render_panels(run_page(run))
    for said in (" ".join(terminal(run).split()), text_of(page.replace("<td", " <td"))):
        assert "data 44% 875.0 ms train.py:9 in load PIL.open" in said
        assert "data (worker) 40% 4.00 s train.py:4 in load -" in said
        assert f"Tidy 40 750.0 ms on_step_end {MARKUP} 20" in said
        assert "h.* Block 6 100.0 ms 200.0 ms 2.0 KiB" in said
    assert "<b>" not in page


def test_lines_are_left_out_where_stacks_were_lost_or_hold_none_of_the_users():
    write_segment(tables=tables(), rows={"steps": 20, "stacks": 99})
    summary = load_run("cof").summary
    assert ("lines" in summary["captured"], summary["unmeasured"]["captured.lines"]) == (
        False,
        "the record is incomplete",
    )
    write_segment("libraries", tables={"stacks": [stack(0, 1.0)]})
    summary = load_run("libraries").summary
    assert (summary["captured"]["lines"], content.captured(summary)) == ([], [])


def test_speedscope_gets_a_profile_for_each_rank_process_and_phase():
    write_segment(ranks=2, tables=tables())
    assert cof("export", "cof", "--speedscope", "new/s.json").stdout == f"{Path('new/s.json').absolute()}\n"
    document = json.loads(Path("new/s.json").read_text())
    frames, profiles = document["shared"]["frames"], {each["name"]: each for each in document["profiles"]}
    names = ("main, data", "main, forward", "worker, data")
    assert list(profiles) == [f"rank {rank}, {name}" for rank in (0, 1) for name in names]
    data = profiles["rank 1, main, data"]
    assert [data[key] for key in ("type", "unit", "startValue", "endValue")] == ["sampled", "seconds", 0, 2.0]
    stacks = [";".join(frames[index]["name"] for index in sample) for sample in data["samples"]]
    assert dict(zip(stacks, data["weights"], strict=True)) == {
        "main": 0.125,
        "main;load": 0.375,
        "main;load;open": 0.5,
        "(not in the record);x": 1.0,
    }
    assert (len(frames), frames[2]) == (5, {"name": "open", "file": "PIL.py", "line": 5})


def test_speedscope_says_why_there_is_nothing_to_export():
    write_segment()
    write_segment(launched=True)
    write_segment(unmeasured={"stacks": "ptrace is not allowed"})
    for segment, words in enumerate(["Add CofStacks", "-p time,mem,stacks", "stacks: ptrace is not allowed"], 1):
        with pytest.raises(CofError, match=words):
            speedscope_file(load_run("cof", segment))
    assert "is a folder" in refused(COF, "export", "cof", "--speedscope", "cof")


def posted(folder):
    """By folder, the text of each `cof_findings`, as TensorBoard shows it."""
    found = {}
    for file in Path(folder).rglob("events.out.tfevents.*"):
        for value in (value for event in LegacyEventFileLoader(str(file)).Load() for value in event.summary.value):
            if value.tag == "cof_findings" and value.metadata.plugin_data.plugin_name == "text":
                found.setdefault(str(file.parent), []).append(
                    text_of(markdown_to_safe_html(value.tensor.string_val[0]))
                )
    return found


@given(st.text("ab1 \n`*_[]()<>&#;|~\\!-+=.:/", max_size=16))
@example("1. one")
@example(MARKUP)
@example("a__b_ _c_ &#42; &amp;")
def test_escaped_text_comes_out_of_tensorboards_markdown_as_it_went_in(text):
    made = markdown_to_safe_html(board.escaped(text))
    assert (text_of(made), set(re.findall(r"<(\w+)", made)) - {"p"}) == (" ".join(text.split()), set())


def test_the_text_tab_has_the_whole_finding():
    sent = []
    board.post_findings(usual_run(finding(owner=MARKUP)).summary, [lambda *post: sent.append(post)], 100)
    ((tag, markdown, step),) = sent
    made = markdown_to_safe_html(markdown)
    assert (tag, step, set(re.findall(r"<(\w+)", made))) == ("cof_findings", 100, {"h3", "p", "code"})
    assert f"Cause: in {MARKUP}; at src/data.py:12 in load (80%) num_workers is 0, so" in text_of(made)


@pytest.mark.trainer
@pytest.mark.parametrize("has_logger", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_trainers_findings_go_where_its_curves_go(framework, has_logger):
    from lightning.pytorch.loggers import TensorBoardLogger

    clock, threads = Clock(), set(threading.enumerate())
    options = {"logger": TensorBoardLogger("runs")} if framework == "lightning" else {"report_to": ["tensorboard"]}
    plant = planted.Plant(clock.sleep, data=0.1, forward=0.1)
    planted.train(framework, [CofTimer(device=clock.device())], plant, 12, **options if has_logger else {})
    ((folder, (text,)),) = posted(".").items()
    assert (folder.startswith("runs"), folder.endswith("cof/tensorboard")) == (has_logger, not has_logger)
    assert text.startswith(shown(load_run(".").summary["findings"][0]).title)
    assert not [each for each in set(threading.enumerate()) - threads if "tensorboard" in type(each).__module__]


LOOP = """
import torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(5):
    model(torch.ones(2)).backward()
    optimizer.step()
"""


@pytest.mark.parametrize("closes", [True, False])
def test_a_loops_verdict_goes_to_its_writer_whether_or_not_that_is_closed(closes):
    with SummaryWriter("mine") as writer, cofrecord(folder="cof", writer=writer):
        exec(LOOP, {"torch": torch})
        if closes:
            writer.close()
    ((folder, (text,)),) = posted(".").items()
    assert (folder, "cofcallbacks: completed" in text) == ("mine", True)


@pytest.mark.slow
def test_an_unedited_loops_verdict_goes_into_its_record():
    cof("run", "-o", "out", "--", sys.executable, "-c", f"{LOOP}\nraise KeyError({MARKUP!r})", status=1)
    (text,) = posted(".")["out/tensorboard"]
    assert text.startswith("Failed") and MARKUP in text


def test_a_board_that_raises_or_hangs_costs_only_its_own_text(lenient, monkeypatch, caplog):
    write_segment()
    sent, go = [], threading.Event()
    assert "No findings" in ending(Path("cof"), 1, [lambda *post: 1 / 0, lambda *post: sent.append(post)])
    assert ([step for _, _, step in sent], "ZeroDivisionError" in caplog.text) == ([20], True)
    monkeypatch.setattr(board, "_WAIT_S", 0.01)
    assert "No findings" in ending(Path("cof"), 1, [lambda *post: go.wait()])
    go.set()
    assert "it does not answer" in caplog.text
