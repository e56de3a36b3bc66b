"""The tools placed by hand, and the environment report."""

import csv
import gc
import importlib.metadata
import json
import re
import sys
from pathlib import Path

import pytest
import torch
from pytest import approx
from support.commands import ROOT, cof, python, run, scalars
from support.planted import Plant, train
from support.records import Loop
from support.simulated import Clock, Gpu

import cofcallbacks
from cofcallbacks import CofMem, CofTimer, cofnsys, load_run
from cofcallbacks.by_hand.memory import CofMemory
from cofcallbacks.by_hand.timers import CofTimers
from cofcallbacks.by_hand.writers import Writers
from cofcallbacks.devices.cuda import Cuda
from cofcallbacks.errors import InputError
from cofcallbacks.schema import GIB, MIB


@pytest.fixture
def writers():
    writers = Writers()
    yield writers
    writers.tb.close()


@pytest.fixture
def cofcsv(writers):
    return writers.csv


@pytest.fixture
def coftb(writers):
    return writers.tb


@pytest.fixture
def coflogger(writers):
    return writers.logger


@pytest.fixture
def cofmem(writers):
    return CofMemory(writers)


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def coftimer(writers, clock):
    return CofTimers(writers, now_s=clock)


def rows(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_intervals_add_up_and_none_is_trimmed(clock, capsys, coftimer):
    timer, _ = coftimer("a"), coftimer("b")
    for seconds in (0.01, 0.01, 0.28):
        timer.start()
        clock.sleep(seconds)
        timer.stop()
    assert coftimer.log(normalizer=3) is None
    line = r"\[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{3}\]  \[Cof INFO\]: time \(ms\) \| a: 100\.00 \| b: 0\.00\n"
    assert re.fullmatch(line, capsys.readouterr().err)
    assert (coftimer.log(timedict=True), capsys.readouterr().err) == ({"a": 0, "b": 0}, "")


def test_timers_nest_recurse_decorate_and_survive_errors(clock, capsys, coftimer):
    @coftimer("outer")
    def countdown(count):
        with coftimer("inner", cuda_timer=not torch.cuda.is_available()):
            clock.sleep(1)
        clock.sleep(2)
        return countdown(count - 1) if count else 1 / 0

    with pytest.raises(ZeroDivisionError):
        countdown(1)
    coftimer("outer").stop()
    assert coftimer.log(timedict=True) == {"outer": 6000, "inner": 2000}
    assert "stopped, but not started" in capsys.readouterr().err


def test_a_cuda_timer_waits_only_when_it_is_read():
    gpu = Gpu()
    gpu.allocate(1)
    timer = gpu.timer("kernel")
    for _ in range(3):
        with timer:
            gpu.launch(0.05, 0.001)
    assert gpu.waits == 0
    assert (timer.take_s(), gpu.waits) == (approx(0.15), 1)


def test_a_cuda_timer_reuses_its_events_and_follows_a_change_of_stream():
    gpu = Gpu()
    gpu.allocate(1)
    timer, streams = gpu.timer("kernel"), [gpu.current_stream(), gpu.Stream()]
    for turn in range(100):
        with timer:
            gpu.set_stream(streams[turn % 2])
            gpu.launch(0.01)
        gpu.synchronize()
    assert (timer.take_s(), gpu.events_made) == (approx(1.0), 4)


def test_a_cuda_timer_inside_a_graph_capture_gives_no_number(writers):
    gpu = Gpu()
    gpu.allocate(1)
    coftimer = CofTimers(writers, [Cuda(gpu)])
    for capturing in (False, True, False):
        gpu.capturing = capturing
        with coftimer("kernel", cuda_timer=True):
            gpu.launch(0.01)
    assert coftimer.log(timedict=True) == {}


def test_a_cuda_timers_last_intervals_reach_the_record():
    gpu = Gpu()
    gpu.allocate(1)
    timer = gpu.timer("kernel")
    spans = Loop(device=gpu.device()).steps(4, forward=timer(lambda: gpu.launch(0.05))).finish().table("spans")
    timed = spans.query("kind == 'timer'")
    assert (sorted(timed["step"]), timed["duration_s"].tolist()) == ([1, 2, 3, 4], approx([0.05] * 4))


@pytest.mark.parametrize("fullgraph", [True, False])
def test_inside_compiled_code_there_is_no_number_and_no_error(fullgraph, writers, cofmem):
    coftimer = CofTimers(writers)
    torch._dynamo.reset()
    made_before, is_recent = coftimer("before"), torch.__version__ >= "2.13"

    @coftimer("decorated")
    @cofnsys.nvtx
    def double(x):
        return x * 2

    def model(x):
        made_before.start()
        if is_recent:
            coftimer("by name").start()
            coftimer("by name").stop()
        with coftimer("inside"):
            cofmem("inside")
            made_before.stop()
            if not fullgraph:
                torch._dynamo.graph_break()
            return double(x) + 1

    compiled_model = torch.compile(model, backend="eager", fullgraph=fullgraph)
    with coftimer("outside"):
        results = [compiled_model(torch.ones(1)).item() for _ in range(3)]
    times_ms = coftimer.log(timedict=True)
    assert results == [3, 3, 3]
    assert all(time_ms > 0 for time_ms in times_ms.values())
    assert not fullgraph or list(times_ms) == ["outside"]


@pytest.mark.trainer
def test_under_a_trainer_they_land_in_its_record_and_loggers(framework, clock, coftimer, cofmem):
    def attention(call):
        with coftimer("attention"):
            clock.sleep(0.004)
        cofmem("after encoder")

    train(framework, [CofTimer(device=clock.device()), CofMem()], Plant(actions={"forward": attention}), 3, 2)
    record = load_run(".")
    timed = record.table("spans").query("kind == 'timer'")
    assert (timed["step"].tolist(), set(timed["name"])) == ([1, 1, 2, 2, 3, 3], {"attention"})
    assert record.summary["wall_s"] == approx(timed["duration_s"].sum()) == approx(0.024)
    assert record.table("memory").query("label == 'after encoder'")["phase"].tolist() == ["forward"] * 6
    logged = scalars(".")
    assert list(logged["cof_timer/attention_ms"].values()) == approx([8])
    assert "cof_memory/after encoder/MA_gib" in logged


@pytest.mark.skipif(torch.cuda.is_available(), reason="there cofmem reads the GPU")
def test_cofmem_reads_the_host_and_keeps_out_of_the_timers_file(capsys, coftimer, cofmem, cofcsv):
    coftimer.set_writer("csv, TB", name="run")
    cofmem.set_writer("csv,tb,warn", name="run")
    gc.collect()  # Or the heap may lose earlier tests' garbage meanwhile.
    before = cofmem("before")
    tensor = torch.ones(64 * MIB)
    during = cofmem("during")
    del tensor
    after = cofmem("after")
    assert during["MA"] - before["MA"] == approx(256 * MIB / GIB, abs=0.01)
    assert after["MM"] == during["MA"] > after["MA"]
    assert f"WARNING]: after GPU Memory Report (GB): MA = {after['MA']:.2f} | MM = " in capsys.readouterr().err
    coftimer("a")
    coftimer.log()
    cofcsv.save()
    assert rows("run.csv") == [{"a": "0.0"}]
    assert [row["label"] for row in rows("run_memory.csv")] == ["before", "during", "after"]
    assert scalars("coftb/run")["MA"].keys() == {1, 2, 3}
    cofmem.set_writer(None)
    assert (cofmem("nothing"), capsys.readouterr().err) == (None, "")


def test_saves_with_different_keys_lose_no_row(cofcsv):
    cofcsv("t").write({"a": 1, "b": "größe"})
    cofcsv.save("out")
    cofcsv("t").write({"b": torch.tensor(2.5), "a": -3})
    cofcsv.save("out")
    cofcsv("t").write({"c": "=1+1"})
    cofcsv.save("out")
    cofcsv.save("out")
    assert rows("out/t.csv") == [
        {"a": "1", "b": "größe", "c": ""},
        {"a": "-3", "b": "2.5", "c": ""},
        {"a": "", "b": "", "c": "'=1+1"},
    ]


def test_a_file_that_a_spreadsheet_saved_is_added_to_and_a_foreign_one_is_left_alone(cofcsv):
    Path("t.csv").write_text("\ufeffa;b\r\n1;2\r\n;\r\n", encoding="utf-8")
    cofcsv("t").write({"b": 4})
    cofcsv.save()
    assert rows("t.csv") == [{"a": "1", "b": "2"}, {"a": "", "b": "4"}]
    Path("t.csv").write_bytes(foreign := "a,b\n1,2\n".encode("utf-16"))
    cofcsv("t").write({"b": 5})
    with pytest.raises(InputError, match="not UTF-8"):
        cofcsv.save()
    cofcsv.save("elsewhere")
    assert (Path("t.csv").read_bytes(), rows("elsewhere/t.csv")) == (foreign, [{"b": "5"}])


def test_each_key_counts_its_own_steps(coftb):
    coftb("run")
    for values in ({"a": 10}, {"a": 20, "b": 1}, {"b": torch.tensor(2)}):
        coftb.write(values)
    assert scalars("coftb/run") == {"a": {1: 10, 2: 20}, "b": {1: 1, 2: 2}}


def test_another_rank_is_silent_and_has_files_of_its_own(monkeypatch, capsys, cofcsv, coftb, coflogger):
    monkeypatch.setenv("RANK", "3")
    coflogger.error("hidden")
    cofcsv("t").write({"a": 1})
    cofcsv.save()
    coftb("t").write({"a": 1})
    assert capsys.readouterr().err == ""
    assert (rows("t.rank3.csv"), scalars("coftb/t/rank3")) == ([{"a": "1"}], {"a": {1: 1}})
    assert not Path("t.csv").exists()


@pytest.mark.parametrize(("level", "shown"), [("", "IWE"), ("debug", "DIWE"), ("WARN", "WE"), ("loud", "WIWE")])
def test_the_loggers_level(monkeypatch, capsys, level, shown, coflogger):
    monkeypatch.setenv("COF_DEBUG", level)
    for write in (coflogger.debug, coflogger.info, coflogger.warn, coflogger.error):
        write({"any": object})
    assert "".join(re.findall(r"\[Cof (.)", capsys.readouterr().err)) == shown


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cofcallbacks.coftimer.set_writer("csv,tensorbored"), "no writer 'tensorbored'"),
        (lambda: cofcallbacks.coftimer.log(normalizer=0), "positive"),
        (lambda: cofcallbacks.coftimer(print), "must be text"),
        (lambda: cofcallbacks.cofcsv("../up"), "cannot name a file"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


EXAMPLES = [
    pytest.param(code, id=f"{page}-{number}")
    for page in ("by-hand.md", "environment.md", "energy.md")
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_each_example_in_the_docs_runs_and_says_what_the_docs_say(
    code, capsys, monkeypatch, coftimer, cofmem, cofcsv, coftb
):
    for name, tool in {"coftimer": coftimer, "cofmem": cofmem, "cofcsv": cofcsv, "coftb": coftb}.items():
        monkeypatch.setattr(cofcallbacks, name, tool)  # As in a new process.
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    exec(code, {"__name__": "__main__"})
    said = "".join(capsys.readouterr())
    written = [str(path) for path in Path().rglob("*")]
    promises = re.findall(r"# (prints|writes) (.+)", code)
    assert promises
    for kind, promise in promises:
        pattern = ".*".join(map(re.escape, promise.split("...")))
        assert re.search(pattern, said) if kind == "prints" else promise in written


def test_cof_env():
    env = {"NCCL_DEBUG": "INFO", "NCCL_SECRET": "hunter22", "HF_TOKEN": "hf_abcdef", "WORLD_SIZE": "8"}
    text = cof("env", "--json", env=env | {"LOCAL_WORLD_SIZE": "4"}, cwd=ROOT).stdout
    facts = json.loads(text)
    assert (facts["packages"]["torch"], facts["node_world_size"]) == (importlib.metadata.version("torch"), 2)
    assert (facts["variables"]["NCCL_DEBUG"], facts["variables"]["NCCL_SECRET"]) == ("INFO", "***")
    assert facts["git_commit"] == (run("git", "rev-parse", "HEAD", cwd=ROOT, status=None).stdout.strip() or None)
    assert "PyTorch version" in facts["torch_report"]
    assert "hf_abcdef" not in text


def test_the_hook_chains_leaves_ctrl_c_alone_and_works_in_ipython():
    done = python(
        """
from cofcallbacks import configure_excepthook, disable_env_report, enable_env_report
from cofcallbacks.env_report import after_error
assert sys.excepthook is sys.__excepthook__
after_error.print_env = lambda file: print("report")
sys.excepthook = lambda kind, *rest: print("earlier", kind.__name__)
configure_excepthook()
configure_excepthook()
sys.excepthook(KeyboardInterrupt, KeyboardInterrupt(), None)
disable_env_report()
sys.excepthook(KeyError, KeyError(), None)
enable_env_report()

from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
shell.user_ns["hook"] = after_error.ErrorHook()
shell.showtraceback = lambda *args, **kwargs: print("cell failed")
for cell in ("hook.install()", "1 / 0", "raise KeyboardInterrupt"):
    shell.run_cell(cell)
raise OSError
""",
        status=1,
        env={"IPYTHONDIR": "ipython"},
    )
    assert done.stdout.splitlines() == [
        "earlier KeyboardInterrupt",
        "earlier KeyError",
        *("cell failed", "report", "cell failed"),
        *("earlier OSError", "report"),
    ]
