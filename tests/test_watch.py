"""`cof watch`: what it says of a run and of a sweep, how that fits a terminal, and when it ends."""

import contextlib
import fcntl
import json
import math
import os
import pty
import re
import select
import shutil
import signal
import struct
import subprocess
import termios
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pytest import approx
from support import sweeps
from support.beating import PHASE_S, beat
from support.commands import COF, COF_SWEEP, ROOT, SCRIPT, cof, python, wait_until
from support.written import energy, failure, write_rows, write_segment

from cofcallbacks.analysis.wording import span
from cofcallbacks.errors import InputError
from cofcallbacks.schema import GIB
from cofcallbacks.store import paths
from cofcallbacks.store.reader import read_segment
from cofcallbacks.watch import gauges, run_state, run_view
from cofcallbacks.watch.follow import look_once
from cofcallbacks.watch.laggards import lags
from cofcallbacks.watch.pen import Pen
from cofcallbacks.watch.sweep_state import SweepRun, time_left_s


@pytest.fixture
def quick(monkeypatch):
    """Every record counts as too long to wait for."""
    monkeypatch.setattr(run_state, "_WAITED_FOR_BYTES", -1)


def view(path="cof", segment=None):
    return look_once(Path(path), segment)


def screen(path="cof"):
    return "\n".join(line.plain for line in view(path).draw(Pen(80, 23, False)))


def on_gpus(ranks, **segment):
    facts = {"memory": {"source": "cuda", "limit_bytes": 80 * GIB, "peak_bytes": 60 * GIB}}
    facts["energy"] = {"devices": ["GPU-a"]}
    rows = [{"step": 20, "start_s": 0.0, "phase": "other", "source": "cuda", "ma_bytes": 30 * GIB}]
    tables = {"memory": rows} | energy(3, start_s=time.time() + 3600)
    return beat(write_segment(ranks=ranks, facts=facts, tables=tables, **segment))


def test_a_running_jobs_screen(quick):
    on_gpus(2, row=lambda step: {"loss": 1 / step})
    lines = [re.sub(" +", " ", line) for line in screen().splitlines()]
    assert lines[0].startswith("cof running for 2 s, last heard")
    assert lines[2] == f"step 20 of 80 {'█' * 9}{'░' * 30} 25% 1 h 2 min left"
    assert lines[3].startswith("speed 80 samples/s, 100.0 ms a step ▇▇")
    assert re.fullmatch("loss 0.5 ▇[▁-▆]{18}▁", lines[4])
    assert lines[5:9] == [
        "phases backward 60%, forward 30%, data 10%",
        "memory 30.00 GiB allocated, peak 60.00 GiB of 80.00 GiB (rank 0)",
        "power 300 W, 1 device",  # Both ranks read it.
        "ranks 2 running",
    ]
    assert "Findings may be missing: the record is too long" in lines[10]
    assert "No findings" not in screen()


def test_power_is_of_all_devices_or_unknown():
    segment = on_gpus(2)
    beat(segment, [1], facts={"energy": {"devices": ["GPU-b"]}})
    assert gauges.power(read_segment(Path("cof"), 1), {0, 1}) is None
    write_rows(segment / "rank-1/energy.jsonl", energy(2, device="GPU-b", start_s=time.time() + 3600)["energy"])
    assert gauges.power(read_segment(Path("cof"), 1), {0, 1}) == (600, 2)
    assert gauges.power(read_segment(Path("cof"), 1), {0}) is None


def test_a_trend_spans_a_long_file_and_passes_over_torn_lines():
    steps = write_segment(steps=6000, row=lambda step: {"loss": step, "other_s": 0.1 * (step > 3000)}) / "rank-0"
    with (steps / "steps.jsonl").open("ab") as file:
        file.write(b'\xff\x00\n{"step": 6001, "step_s": 9')
    trends = gauges.trends(read_segment(Path("cof"), 1))
    assert trends.steps_per_s == approx([10] * 12 + [5] * 12)
    assert trends.loss == approx([6000 * at / 23 for at in range(24)], abs=250)


def test_the_laggard_leads_512_ranks(quick):
    segment = beat(write_segment(ranks=512, steps=1), pace={"phase_s": PHASE_S | {"backward": 0.11}})
    beat(segment, [317], pace={"phase_s": PHASE_S | {"data": 0.06}})
    lines = screen().splitlines()
    rows = [line.split() for line in lines if re.match(r" *\d+ ", line)]
    assert [row[0] for row in rows[:3]] == ["317", "0", "1"] and rows[0][-3:] == ["data", "+50.0", "ms"]
    assert (len(lines), lines[-1]) == (23, f"and {512 - len(rows)} more ranks")


@pytest.mark.parametrize(
    "slow, others, late",
    [
        ({"data": 0.06}, {"forward": 0.08}, {1: "data"}),  # The others wait for it in their forward pass.
        ({"forward": 0.08}, {"backward": 0.11}, {1: "forward"}),
        ({"backward": 0.11}, {}, {1: "backward"}),  # Nobody waits for it.
        ({"data": 0.015}, {"backward": 0.065}, {}),
    ],
)
def test_a_rank_that_only_waits_is_no_laggard(slow, others, late):
    segment = beat(write_segment(ranks=2, steps=1), pace={"phase_s": PHASE_S | others})
    beat(segment, [1], pace={"phase_s": PHASE_S | slow})
    assert {rank: lag.phase for rank, lag in lags(read_segment(Path("cof"), 1)).items()} == late


@pytest.fixture
def stuck_state(quick):
    beat(on_gpus(9), idle_s=100.0)
    with contextlib.closing(run_state.RunFollower(Path("cof"), None)) as follower:
        return follower.state(is_last=True)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(1, 200), st.integers(4, 60), st.booleans(), st.text(max_size=90), st.integers(0, 30))
def test_it_fits_any_window_whatever_the_names(stuck_state, width, height, is_ascii, name, findings):
    name += "\x1b[2J\n字\udcff"
    now = [each | {"host": name, "phase": name} for each in stuck_state.now]
    state = replace(stuck_state, now=now, findings=[stuck_state.findings[0] | {"evidence": name}] * findings)
    lines = run_view._screen(name, state, Pen(width, height, is_ascii))
    assert len(lines) <= height and max(line.cell_len for line in lines) <= width
    assert not re.search(b"[\x00-\x1f]", "".join(line.plain for line in lines).encode("ascii" if is_ascii else "utf-8"))


def test_times_read_at_a_glance():
    assert list(map(span, (0.2, 59.6, 3599.9, 200_000))) == ["0 s", "1 min 0 s", "1 h 0 min", "2 d 7 h"]


def test_it_shows_the_newest_segment_but_not_a_test_that_went_well(quick):
    write_segment()
    write_segment(steps=0, manifest={"stage": "test"})
    assert view().facts["segment"] == 1
    write_segment(steps=0, status="failed", failure=failure("KeyError: 'x'"))
    paths.claim_segment(Path("cof"))
    assert "failed on rank 0, at step 1, in forward: KeyError: 'x'" in screen()
    assert [view(name).facts["segment"] for name in ("cof", "cof:2")] == [3, 2]


def test_how_long_a_restart_is_waited_for(quick):
    beat(write_segment("dead"), is_gone=True)
    beat(write_segment("slurm", manifest={"environment": {"variables": {"SLURM_JOB_ID": "7"}}}), is_gone=True)
    beat(write_segment("done"), is_gone=True, status="completed")
    beat(write_segment("running"))
    names = ("dead", "dead:1", "slurm", "done", "running")
    assert [view(name).patience_s for name in names] == [60, 0, math.inf, 0, None]


@pytest.mark.parametrize(
    "path, words", [("no", "does not exist"), ("cof:4", "no segment 4"), ("cof:all", "one segment"), (".", "2 records")]
)
def test_bad_input(path, words):
    write_segment(), write_segment("other")
    with pytest.raises(InputError, match=words):
        view(path)


def test_format_1_opens():
    shutil.copytree(ROOT / "tests/records/format-1", "old")
    assert re.search(r"completed after.*\n\nstep +14\n", screen("old/record"))
    assert "3 of 3" in screen("old/sweep") and view("old/sweep").facts["progress"]["done"] >= 2


def test_once_gives_the_summarys_keys_and_3_for_a_dead_job():
    beat(write_segment("cof_runs/a", row=lambda step: {"data_s": 0.5}), is_gone=True)
    paths.link_as_latest(Path("cof_runs/a"))
    facts = json.loads(cof("watch", "--once", "--json", status=3).stdout)
    assert (facts["status"], facts["live"], facts["now"][0]["state"]) == ("unfinished", "dead", "dead")
    assert (facts["progress"]["step"], facts["progress"]["eta_s"], facts["unmeasured"]) == (20, None, {})
    assert "input" in [finding["kind"] for finding in facts["findings"]]


def test_a_sweeps_time_left_fills_each_slot_in_turn():
    def running(eta_s, duration_s):
        return SweepRun(str(eta_s), "", "running", duration_s=duration_s, progress=eta_s and {"eta_s": eta_s})

    done, waiting = SweepRun("", "", "done", duration_s=100), [SweepRun("", "")] * 3
    assert time_left_s([done, running(10, 90), running(None, 30), *waiting], 2) == 210
    assert time_left_s([running(40, 10), *waiting], 1) == 190
    assert time_left_s([running(None, 10), *waiting], 1) is None
    assert time_left_s([done, SweepRun("", "", "stuck"), *waiting], 1) is None


@contextlib.contextmanager
def started(*command, **options):
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def until(process, text):
    """The lines up to the one that has the text."""
    lines = []
    while text not in "".join(lines[-1:]):
        lines.append(process.stdout.readline())
        assert lines[-1], lines
    return lines


@pytest.mark.slow
def test_off_a_terminal_it_waits_follows_a_restart_and_ends():
    with started(COF, "watch", "cof", stdout=subprocess.PIPE, text=True) as watcher:
        lines = until(watcher, "waiting for a record in cof")
        first = beat(write_segment("draft"))
        Path("draft").rename("cof")
        lines += until(watcher, "running: step 20 of 80, 1 h 2 min left, 40 samples/s, loss 0.5")
        second = beat(write_segment("draft"), pace={"steps_done": 40}).rename("cof/segment-2")
        beat(Path("cof", first.name), is_gone=True)
        lines += until(watcher, "running (segment 2): step 40 of 80")
        beat(second, pace={"steps_done": 80}, is_gone=True, status="completed")
        lines += until(watcher, "completed (segment 2): step 80 of 80")
        assert watcher.wait(120) == 0
    assert "\x1b" not in "".join(lines) and len(set(lines)) == len(lines)


@pytest.mark.slow
def test_on_a_terminal_it_follows_the_size_and_leaves_it_as_it_was():
    beat(write_segment())
    ours, theirs = pty.openpty()
    seen = bytearray()

    def shows(pattern):
        seen.extend(os.read(ours, 65536) if select.select([ours], [], [], 0)[0] else b"")
        return re.search(pattern, re.sub(rb"\x1b\[[\d;]*m", b"", seen), re.DOTALL)

    fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    env = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES")}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with started(COF, "watch", "cof", env=env | {"TERM": "xterm", "LC_ALL": "C"}, **streams) as watcher:
        wait_until(lambda: shows(rb" #{9}-{30} .*No findings so far"))
        fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", 24, 61, 0, 0))
        wait_until(lambda: shows(rb" #{5}-{15} "))
        children = psutil.Process(watcher.pid).children()
        watcher.send_signal(signal.SIGINT)
        wait_until(lambda: shows(rb"\x1b\[\?1049l.*\x1b\[\?25h.*20 of 80.*training"))
        assert watcher.wait(120) == 130
    os.close(ours), os.close(theirs)
    assert seen.isascii() and b"\x1b[2J" not in seen and b"Traceback" not in seen
    assert len(children) == 1 and not children[0].is_running()


@pytest.mark.slow
def test_a_real_job_that_hangs_and_is_killed():
    fault = ["--fault", "SIGSTOP", "forward", "30", "0", "--callbacks", "CofTimer", "--steps", "40"]
    env = os.environ | {"COF_RUN_DIR": "cof", "COF_STUCK_AFTER_S": "2"}
    with started(*SCRIPT, "lightning", *fault, "--forward_s", "0.05", env=env) as job:
        try:
            wait_until(lambda: psutil.Process(job.pid).status() == psutil.STATUS_STOPPED)
            with started(COF, "watch", "cof", "--json", stdout=subprocess.PIPE, text=True) as watcher:
                facts = json.loads(until(watcher, '"live": "stuck"')[-1])
                assert [facts["now"][0][key] for key in ("pid", "state")] == [job.pid, "stopped"]
                assert (facts["findings"][0]["kind"], facts["progress"]["total_steps"]) == ("hang", 40)
                job.kill()
                until(watcher, '"live": "dead"')
        finally:
            job.kill()
    assert re.match(r"\d\d:\d\d:\d\d dead: step \d+ of 40, last heard", cof("watch", "cof", status=3).stdout)


@pytest.mark.slow
def test_a_real_sweep():
    grid = sweeps.recording(
        "train(row=lambda step: {'samples': 4 * len(mode)})", {"mode": ["a", "crash", "wait", "bb"]}
    )
    with started(COF_SWEEP, grid, "-o", "out", stdout=subprocess.DEVNULL) as sweep:
        wait_until(lambda: "wait" in sweeps.modes())
        facts = view("out").facts
        assert [facts["progress"][name] for name in ("runs", "done", "failed", "running", "waiting")] == [4, 1, 1, 1, 1]
        assert (facts["live"], facts["now"][0]["name"], facts["best"]["value"]) == ("running", "mode=wait", approx(40))
        crashed = Path("out/runs", facts["failures"][0]["run"])
        write_segment(crashed, status="failed", failure=failure("KeyError: 'label'"))
        assert "mode=crash failed: KeyError: 'label'" in screen("out")
        segment = beat(write_segment(Path("out/runs", facts["now"][0]["run"])))
        assert re.search(r"mode=wait +running +20 of 80 +1 h 2 min +40 samples/s +0.5", screen("out"))
        beat(segment, idle_s=100.0)
        assert "mode=wait hangs: " in cof("watch", "out", "--once", status=3).stdout
        shutil.rmtree(segment)
        with started(COF, "watch", "out", stdout=subprocess.PIPE, text=True) as watcher:
            until(watcher, "running: 1 done, 1 running, 1 failed, 1 waiting")
            Path("mended").touch()
            output = watcher.communicate(timeout=200)[0]
        assert watcher.returncode == 0 and sweep.wait(120) == 1
    assert "failed: 3 done, 1 failed" in output and "best so far: samples_per_s 160, with mode=wait" in output


@pytest.mark.slow
def test_it_imports_no_torch():
    write_segment()
    code = "from pathlib import Path\nfrom cofcallbacks.watch import follow, sweep_view\n"
    python(code + "assert follow.look_once(Path('cof'), None).line and 'torch' not in sys.modules")
