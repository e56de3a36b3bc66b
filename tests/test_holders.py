"""The look at what holds the memory: on objects, on a simulated GPU, and in scripts that really keep it."""

import functools
import gc
import inspect
import itertools
import sys
import threading
import weakref
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from support.commands import files_holding, run, wait_until
from support.records import Loop
from support.simulated import Gpu

from cofcallbacks import CofMem, load_run
from cofcallbacks.probes.holders import ledger as holders_ledger
from cofcallbacks.probes.holders import objects as holders_objects
from cofcallbacks.probes.holders.look import look
from cofcallbacks.probes.holders.names import name_of
from cofcallbacks.probes.holders.roots import Root, locals_of
from cofcallbacks.probes.holders.tensors import chain_of
from cofcallbacks.schema import GIB, MIB


class Net(torch.nn.Module):
    def __init__(self, kept):
        super().__init__()
        self.kept, self.still = kept, [torch.empty(MIB) for _ in range(50)]


def grown(net, change):
    """The MiB that each owner gains by `change`."""
    starts = [Root(1, "main", True, {"net": net})]
    before = look(starts, None, None)
    change(net)
    return {name_of(each.link).owner: sum(each.weight) / MIB for each in look(starts, before, None).grown}


def mib():
    return torch.empty(MIB, dtype=torch.uint8)


class Slotted:
    __slots__ = ("rows", "unset")

    def __init__(self):
        self.rows = []


@pytest.mark.parametrize(
    ("kept", "change"),
    [
        (list, lambda net: net.kept.extend(mib() for _ in range(8))),
        (deque, lambda net: net.kept.extend(np.empty(MIB, np.uint8) for _ in range(8))),
        (dict, lambda net: net.kept.update({at: {"out": mib().numpy()} for at in range(8)})),
        (set, lambda net: net.kept.update(bytes([at]) * MIB for at in range(8))),
        (lambda: {"a": [], "b": 1}, lambda net: net.kept["a"].extend(mib() for _ in range(8))),
        (mib, lambda net: setattr(net, "kept", torch.empty(9 * MIB, dtype=torch.uint8))),
        (tuple, lambda net: setattr(net, "kept", tuple(mib() for _ in range(8)))),
        (list, lambda net: net.kept.extend(torch.empty(8, MIB, dtype=torch.uint8))),
        (lambda: functools.lru_cache(None)(lambda at: mib()), lambda net: list(map(net.kept, range(8)))),
        (lambda: functools.lru_cache(99)(lambda at: mib()), lambda net: list(map(net.kept, range(8)))),
        (lambda: itertools.cycle(mib() for _ in range(99)), lambda net: [next(net.kept) for _ in range(8)]),
    ],
    ids=["list", "deque", "dict", "set", "nested", "cat", "tuple", "views", "cache", "bounded cache", "cycle"],
)
def test_what_grows_is_weighed_and_what_is_only_large_is_not(kept, change):
    assert grown(Net(kept()), change) == {"Net.kept": approx(8, rel=0.01)}


def test_the_users_innermost_attribute_gives_the_name():
    assert grown(Net([Slotted()]), lambda net: net.kept[0].rows.append(mib())) == {"Slotted.rows": approx(1, rel=0.01)}


def test_views_of_what_is_there_anyway_weigh_next_to_nothing():
    assert grown(Net([]), lambda net: net.kept.extend(each[:9] for each in net.still[:8]))["Net.kept"] < 0.01


@given(st.integers(0, 300), st.integers(1, 600), st.integers(1, 16))
def test_the_estimate_holds_where_rows_share_their_batch(old, batches, rows):
    def add(net):
        net.kept.extend(row for _ in range(batches) for row in np.empty((rows, 2**14), np.uint8))

    assert grown(Net([0] * old), add)["Net.kept"] == approx(batches * rows / 64, rel=0.6)


def test_millions_of_objects_are_not_visited(monkeypatch):
    visits, base_of = [], holders_objects.base_of
    monkeypatch.setattr(holders_objects, "base_of", lambda value: visits.append(1) or base_of(value))
    net = Net([b"%100d" % at for at in range(1_000_000)])
    gained = grown(net, lambda net: net.kept.extend(b"%100d" % at for at in range(1_000_000)))
    assert gained == {"Net.kept": approx((sys.getsizeof(net.kept[0]) + 8) * 1e6 / MIB, rel=0.01)}
    assert len(visits) < 2000


def test_none_of_the_users_code_runs():
    calls = []
    names = ("__getattribute__", "__getattr__", "__len__", "__iter__", "__reversed__", "__getitem__", "__sizeof__")
    names += ("__eq__", "__hash__", "__bool__", "items", "values")
    traps = {name: lambda *args, name=name: calls.append(name) for name in names}
    meta = type("Meta", (type,), {name: traps[name] for name in ("__eq__", "__getattr__", "__len__")})
    traps |= {name: property(lambda self, name=name: calls.append(name)) for name in ("__class__", "grad_fn", "base")}

    class Tensor(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args):
            calls.append("__torch_function__")

    def trapped():
        things = [meta("Trap", (base,), traps)() for base in (object, list, dict, set, deque, tuple, str)]
        return [*things, mib().as_subclass(Tensor), np.empty(MIB, np.uint8).view(type("Array", (np.ndarray,), traps))]

    net, more = Net(trapped()), trapped()
    calls.clear()
    gained = grown(net, lambda net: list.extend(list.__getitem__(net.kept, 1), more))
    assert (calls, gained) == ([], {"Net.kept": approx(2, rel=0.01)})


def test_a_local_dies_when_it_would_have():
    def step():  # pytest's own assertions call locals().
        batch = mib()
        alive, was_found = weakref.ref(batch), dict(locals_of(inspect.currentframe()))["batch"] is batch
        del batch
        return was_found, alive()

    assert step() == (True, None)


@pytest.mark.parametrize("call", ["locals()", "vars()"])
def test_a_functions_own_copy_of_its_locals_does_not_change(call):
    space = {"locals_of": locals_of, "inspect": inspect}
    exec(f"def main(lr):\n own = {call}\n later = 1\n locals_of(inspect.currentframe())\n return own", space)
    assert space["main"](0.1) == {"lr": 0.1}


def test_vars_of_an_object_hides_no_local():
    def main():
        kept = [vars(inspect)]
        return dict(locals_of(inspect.currentframe())), kept

    found, kept = main()
    assert found["kept"] is kept


def test_a_sum_of_losses_is_a_chain_back_to_its_first():
    """This also fails when autograd's private numbers move."""
    weight, total, chains = torch.ones(1, requires_grad=True), 0, []
    for _ in range(3):
        total = total + weight * 2
        chains.append(chain_of(total.grad_fn))
    assert [chain.nodes for chain in chains] == [2, 3, 4]
    assert len({chain.oldest for chain in chains}) == 1


@pytest.fixture
def card(monkeypatch):
    """The host stands still, and the tensors count as the device's."""
    monkeypatch.setattr("psutil.Process.memory_info", lambda self: type("Info", (), {"rss": GIB}))
    # In a worker that has run many tests, one garbage collection takes longer than a look may.
    monkeypatch.setattr("cofcallbacks.probes.holders.look._WALK_S", 5.0)
    monkeypatch.setattr("cofcallbacks.probes.holders.look._WEIGH_S", 5.0)
    return Gpu(total_bytes=10 * GIB)


def keep(card, container):
    container.append(torch.empty(8 * MIB, dtype=torch.uint8))
    card.allocate(8 * MIB)


def test_a_leak_on_the_device_has_its_owner_and_phase_and_no_key_is_stored(card):
    net = Net({"hunter2": []})
    loop = Loop(CofMem(), device=card.device(), model=weakref.ref(net))
    summary = loop.steps(60, forward=0.01, backward=functools.partial(keep, card, net.kept["hunter2"])).finish().summary
    (finding,) = summary["findings"]
    assert (finding["kind"], finding["owner"], finding["figures"]["grows_in"]) == (
        "memory_leak",
        "Net.kept",
        "backward",
    )
    assert (finding["figures"]["step_mib"], card.waits <= 1, files_holding("cof", "hunter2")) == (8, True, [])
    assert ".cpu()" in finding["advice"]


def test_nothing_stays_alive_after_a_look(card):
    net = Net([])
    loop = Loop(CofMem(), device=card.device(), model=weakref.ref(net))
    gc.disable()
    try:
        loop.steps(20, forward=functools.partial(keep, card, net.kept))
        alive = [weakref.ref(each) for each in (net, *net.kept)]
        del net
        assert [each for each in alive if each() is not None] == []
    finally:
        gc.enable()
        loop.recording.close()
    assert loop.recording.record.status.facts["holders"].looks == 3


def test_growth_within_an_evaluation_is_seen_from_another_thread(card):
    net = Net([])
    card.allocate(MIB)
    loop = Loop(CofMem(), device=card.device(), model=weakref.ref(net)).steps(5, forward=0.01)
    facts = loop.recording.record.status.facts

    def evaluate():
        wait_until(lambda: keep(card, net.kept) or ("holders" in facts and facts["holders"].looks >= 3))
        while len(net.kept) < 20:
            keep(card, net.kept)
        card.allocate(-8 * MIB * len(net.kept))
        net.kept.clear()

    loop.span("validation", evaluate)
    assert "cof-holders" not in [thread.name for thread in threading.enumerate()]
    finding = loop.finish().summary["findings"][0]
    assert (finding["kind"], finding["owner"], finding["figures"]["phase"]) == (
        "memory_pressure",
        "Net.kept",
        "validation",
    )


def test_a_steady_run_gets_no_look(card, monkeypatch):
    looks = []
    monkeypatch.setattr(holders_ledger, "look", lambda *args: looks.append(args))
    monkeypatch.setattr("cofcallbacks.devices.workers.started_processes", list)
    assert (Loop(CofMem(), device=card.device()).steps(60, forward=0.01).finish().summary["findings"], looks) == (
        [],
        [],
    )


def test_a_fault_in_the_look_leaves_the_leak_without_an_owner(card, monkeypatch, lenient):
    monkeypatch.setattr(holders_ledger, "look", lambda *args: 1 / 0)
    summary = (
        Loop(CofMem(), device=card.device())
        .steps(60, backward=0.01, forward=lambda: card.allocate(8 * MIB))
        .finish()
        .summary
    )
    assert [(each["kind"], each["owner"]) for each in summary["findings"]] == [("memory_leak", None)]
    assert "ZeroDivisionError" in summary["unmeasured"]["memory.holders"]


def on_memory(*arguments):
    run(sys.executable, Path(__file__).parent / "support/keeping.py", *arguments, status=None)
    summary = load_run(".").summary
    return summary, [each for each in summary["findings"] if each["kind"].startswith("memory")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("way", "status", "kind", "owner", "words"),
    [
        ("late", "completed", "memory_leak", "main.losses", "grows by 4 MiB a step"),
        ("epoch", "completed", "memory_pressure", "main.losses", "freed at its end"),
        ("graph", "completed", "memory_leak", "main.total", ".detach()"),
        ("objects", "completed", "memory_leak", "keeping.HISTORY", "in the other phase"),
        ("runs_out", "oom", "memory_pressure", "main.losses", "had grown by 32 MiB a step"),
        ("killed", "unfinished", "memory_leak", "main.losses", "grows by 4 MiB a step"),
        ("workers", "completed", "memory_leak", "Notes.texts", "copy-on-write"),
        ("metric", "completed", "memory_leak", "Net.precision", "`preds`, `target`"),
        ("validation", "completed", "memory_pressure", "Net.outputs", "Validation set the peak"),
        ("each_validation", "completed", "memory_leak", "Net.outputs", "grows by 1.5 MiB a step"),
        ("logits_run_out", "oom", "memory_pressure", None, "preprocess_logits_for_metrics"),
    ],
)
def test_a_script_that_keeps_memory(way, status, kind, owner, words):
    if way == "workers" and torch.__version__ < "2.5":
        pytest.skip("this torch does not name its loader's workers")
    summary, (finding,) = on_memory(way)
    assert (summary["status"], finding["kind"], finding["owner"]) == (status, kind, owner)
    assert words in f"{finding['evidence']} {finding['advice']}"


@pytest.mark.slow
@pytest.mark.parametrize("way", ["graph fixed", "workers fixed", "logits_run_out fixed", "fills_once"])
def test_a_script_that_keeps_no_more(way):
    summary, findings = on_memory(*way.split())
    assert (summary["status"], findings) == ("completed", [])
