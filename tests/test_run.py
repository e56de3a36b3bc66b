"""`cof run` and `cof list`."""

import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.commands import COF, cof, files_holding, refused, run, wait_until
from support.records import Loop
from support.simulated import Gpu

from cofcallbacks import load_run
from cofcallbacks.probes.tools import NvtxProbe

PYTHON = (sys.executable, "-c")
NO_TOOLS = {"PATH": "/nowhere"}

COUNTS_SIGNALS = """
import signal, sys, time
seen = []
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda number, frame: seen.append(number))
open("ready", "w").close()
while not seen:
    time.sleep(0.01)
time.sleep(0.5)
sys.exit(10 * len(seen) + seen[0])
"""


def test_input_output_and_the_exit_status_pass_through():
    code = "import sys; print(input(), sys.argv[1:]); print('oops', file=sys.stderr); sys.exit(7)"
    done = cof("run", "--", *PYTHON, code, "-p", "a b", status=7, input="hello\n")
    assert done.stdout == "hello ['-p', 'a b']\n"
    assert done.stderr.startswith("oops\ncof: no training step was seen.\n")
    assert done.stderr.splitlines()[-1].startswith("cof: recorded. Open it with: cof read cof_runs/")
    summary = load_run("cof_runs").summary
    assert (summary["status"], summary["failure"]["error"]) == ("failed", "the command exited with status 7")
    assert (summary["steps"], summary["samples_per_s"], summary["time_s"]["forward"]) == (0, None, None)
    assert summary["wall_s"] == summary["launcher"]["duration_s"] > 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_reaches_the_command_once(number):
    with subprocess.Popen([COF, "run", "--", *PYTHON, COUNTS_SIGNALS]) as launcher:
        wait_until(Path("ready").exists)
        launcher.send_signal(number)
    assert launcher.returncode == 10 + number


def test_a_terminals_ctrl_c_reaches_the_command_once():
    keyboard, terminal = pty.openpty()
    command = ["setsid", "--wait", "--ctty", COF, "run", "--", *PYTHON, COUNTS_SIGNALS]
    with subprocess.Popen(command, stdin=terminal) as launcher:
        wait_until(Path("ready").exists)
        os.write(keyboard, b"\x03")
    os.close(keyboard)
    os.close(terminal)
    assert launcher.returncode == 10 + signal.SIGINT


@pytest.mark.parametrize("status", [0, 7])
@pytest.mark.parametrize("redirection", ["", "2>&-", "2>/dev/full", "<&- >&- 2>&-"])
def test_a_broken_or_closed_stderr_changes_neither_the_exit_status_nor_the_output(redirection, status):
    reader, writer = os.pipe()
    os.close(reader)
    command = [
        "sh",
        "-c",
        f'exec "$@" {redirection}',
        "sh",
        COF,
        "run",
        "-o",
        "out",
        "--",
        "sh",
        "-c",
        f"exit {status}",
    ]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=writer, check=False)
    os.close(writer)
    assert (done.returncode, done.stdout) == (status, b"")
    assert load_run("out").summary["launcher"]["exit_code"] == status


def test_when_disabled_the_command_runs_as_if_typed_alone():
    command = ["sh", "-c", "cat; grep SigIgn /proc/self/status; echo $COF_RUN_DIR $COF_PROVIDERS $PYTHONPATH; exit 7"]
    options = {"status": 7, "input": "hello\n", "env": {"COF_DISABLE": "1"}}
    done = cof("run", "-p", "nsys,time", "--", *command, **options)
    assert (done.stdout, done.stderr) == (run(*command, **options).stdout, "")
    assert list(Path().iterdir()) == []


def test_a_command_that_a_signal_ended_and_its_rerun():
    cof("run", "-o", "out", "--", "sh", "-c", "kill -TERM $$", status=143)
    assert "cof read out --segment 2" in cof("run", "-o", "out", "--", "true").stderr
    assert [load_run("out", segment).summary["status"] for segment in (1, 2)] == ["interrupted", "completed"]


def test_the_users_own_sitecustomize_still_runs_and_ours_imports_nothing():
    Path("mine").mkdir()
    Path("mine/sitecustomize.py").write_text("print('mine')")
    code = "import sys; print('cofcallbacks' in sys.modules)"
    assert cof("run", "--", *PYTHON, code, env={"PYTHONPATH": "mine"}).stdout.split()[-2:] == ["mine", "False"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("-p tiem -- touch started", "Did you mean 'time'?"),
        ("-p massif,memcheck -- touch started", "Run it once for each"),
        ("-p nsys -p profile -- touch started", "one tracing interface"),
        ("-p nsys-ranges,profile -- touch started", "one tracing interface"),
        ("-o /dev/null/x -- touch started", "Choose another folder"),
        ("-- train.py", "cof run -- python train.py"),
    ],
)
def test_what_cannot_work_is_refused_before_it_starts(arguments, cause):
    assert cause in refused(COF, "run", *arguments.split())
    assert list(Path().iterdir()) == []


def test_a_missing_tool_is_listed_and_refused_with_the_remedy(nvml):
    env = NO_TOOLS | {"LD_LIBRARY_PATH": str(nvml.folder), "NVML_STAND_IN_gpus": "0"}
    states = dict(line.split(maxsplit=1) for line in cof("list", env=env).stdout.splitlines() if line[0] != " ")
    assert [name for name, state in states.items() if state.startswith("works")] == [
        *("time", "mem", "stacks", "profile", "comm", "links")
    ]
    assert "Install NVIDIA Nsight Systems" in states["nsys"]
    assert "works: joules" in cof("list", env=env | {"NVML_STAND_IN_gpus": "1"}).stdout
    assert "apt-get install valgrind" in cof("run", "-p", "massif", "--", *PYTHON, "", status=2, env=env).stderr


def nsys_stand_in(options="--trace --discard-environment", writes=(".nsys-rep",)):
    """Like the real one, it stores the environment unless it is told not to."""
    Path("bin").mkdir()
    Path("bin/nsys").write_text(f"""#!{sys.executable}
import itertools, os, subprocess, sys
options = list(itertools.takewhile(lambda word: word.startswith("--"), sys.argv[2:]))
if "--help" in options:
    sys.exit(print({options!r}))
output = next(option.partition("=")[2] for option in options if option.startswith("--output="))
for suffix in {writes!r}:
    with open(output + suffix, "w") as report:
        print(options, {{}} if "--discard-environment=true" in options else os.environ, file=report)
sys.exit(subprocess.call(sys.argv[2 + len(options):]))
""")
    Path("bin/nsys").chmod(0o755)
    return {"PATH": f"{Path('bin').absolute()}:{os.environ['PATH']}", "HF_TOKEN": "hf_sesame"}


def test_nsys_wraps_the_command_and_its_report_holds_no_secret():
    env = nsys_stand_in()
    cof("run", "-p", "nsys", "-o", "out", "--", "sh", "-c", "exit 3", status=3, env=env)
    assert "--trace=cuda,nvtx" in Path("out/segment-1/launcher/report.nsys-rep").read_text()
    assert "holds a credential" in cof("run", "-p", "nsys", "echo", "--token=abc", status=2, env=env).stderr
    assert "holds a credential" in cof("run", "-p", "nsys", "echo", env["HF_TOKEN"], status=2, env=env).stderr
    Path("grid.json").write_text('{"command": ["true", "${args}"], "parameters": {"a": 1}}')
    cof("sweep", "grid.json", "--nsys", "-o", "out/sweep", env=env)
    assert len(list(Path("out/sweep").rglob("report.nsys-rep"))) == 1
    assert files_holding("out", "sesame") == []


def test_nsys_ranges_waits_for_start_and_lets_the_command_go_on():
    env = nsys_stand_in(writes=(".1.nsys-rep", ".2.nsys-rep"))
    done = cof("run", "-p", "nsys-ranges", "-o", "out", "--", "sh", "-c", "echo $COF_PROVIDERS", env=env)
    assert done.stdout == "nsys-ranges,nsys\n"
    options = Path("out/segment-1/launcher/report.2.nsys-rep").read_text()
    assert "'--capture-range=cudaProfilerApi', '--capture-range-end=repeat'" in options
    assert "nsys" not in load_run("out").summary["unmeasured"]


@pytest.mark.parametrize(("providers", "warnings"), [("time,nsys", 1), ("nsys-ranges,nsys", 0), ("", 0)])
def test_a_start_that_bounds_nothing_says_so_once(providers, warnings, monkeypatch, caplog):
    from cofcallbacks.by_hand.nsys import CofNsys

    calls = []
    monkeypatch.setenv("COF_PROVIDERS", providers)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.profiler.start", lambda: calls.append("start"))
    monkeypatch.setattr("torch.cuda.profiler.stop", lambda: calls.append("stop"))
    marker = CofNsys()
    for _ in range(2):
        marker.start()
        marker.stop()
    assert calls == ["start", "stop"] * 2
    wait_until(lambda: caplog.text.count("use the provider nsys-ranges") == warnings, timeout_s=10)


@pytest.mark.parametrize(
    ("provider", "writes", "said"),
    [
        ("nsys", (".qdstrm",), "QdstrmImporter -i report.qdstrm"),
        ("nsys-ranges", (".1.nsys-rep", ".2.qdstrm"), "QdstrmImporter -i report.2.qdstrm"),
        ("nsys-ranges", (), "must call cofnsys.start()"),
    ],
)
def test_raw_data_or_nothing_does_not_pass_for_a_report(provider, writes, said):
    assert said in cof("run", "-p", provider, "-o", "out", "true", env=nsys_stand_in(writes=writes)).stderr
    assert said in load_run("out").summary["unmeasured"]["nsys"]
    assert len(list(Path("out").rglob("report*"))) == len(writes)


def test_an_nsys_that_would_store_the_environment_is_refused():
    assert "Upgrade Nsight" in cof("run", "-p", "nsys", "true", status=2, env=nsys_stand_in("--trace")).stderr


def test_phases_become_nvtx_ranges(monkeypatch):
    calls = []
    monkeypatch.setattr("torch.cuda.nvtx.range_start", lambda name: calls.append(name) or name)
    monkeypatch.setattr("torch.cuda.nvtx.range_end", calls.append)
    callback = type("Nvtx", (), {"probes": lambda self: [NvtxProbe()]})()
    Loop(callback, device=Gpu().device()).steps(1).finish()
    phases = ["startup", "data", "forward", "backward", "optimizer", "other"]
    assert calls[::2] == calls[1::2] == [f"cof/{phase}" for phase in phases]


def test_infiniband_counts_words_and_an_unreadable_port_is_left_out():
    for name, layer, count in (("ib0", "InfiniBand", 10), ("roce0", "Ethernet", 10), ("vf0", "", "N/A (no PMA)")):
        port = Path(f"sys/class/infiniband/{name}/ports/1")
        (port / "counters").mkdir(parents=True)
        (port / "link_layer").write_text(f"{layer}\n")
        for direction in ("xmit", "rcv"):
            (port / f"counters/port_{direction}_data").write_text(f"{count}\n")
    traffic = "cd sys/class/infiniband; echo 260 >ib0/ports/1/counters/port_xmit_data"
    traffic += "; echo 35 >roce0/ports/1/counters/port_rcv_data"
    cof("run", "-p", "links", "-o", "out", "--", "sh", "-c", traffic)
    links = load_run("out").table("links").query("kind != 'network'").sort_values("link")
    assert links[["link", "kind", "sent_bytes", "received_bytes"]].to_numpy().tolist() == [
        ["ib0/1", "infiniband", 1000, 0],
        ["roce0/1", "roce", 0, 100],
    ]


def test_nvlink_counts_kib_over_all_four_links(nvml):
    from cofcallbacks.devices.links import Links

    nvml.set(nvlink_kib=5)
    readings = [reading for reading in Links().read() if reading.kind == "nvlink"]
    assert [(reading.link, reading.sent_bytes) for reading in readings] == [("GPU-aaaa", 20480)]
