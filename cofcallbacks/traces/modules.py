"""Each module's forward and backward time, from a trace in which its calls have labels."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from cofcallbacks.traces.file import Event, Trace
from cofcallbacks.traces.tables import DEVICE_WORK, LAUNCHES, argument, is_comm, nested

# Around our own work inside a module's call, which counts for no module.
OWN_LABEL = "cof_counting"
_NODE = "autograd::engine::evaluate_function"

# A row's name and type.
Key = tuple[str, str]


class ModuleTimes(NamedTuple):
    calls: Counter[Key]
    forward_s: dict[Key, float] | None
    backward_s: dict[Key, float] | None


@dataclass(frozen=True)
class _Charge:
    """Who pays for an event: a module, and all that it was called from."""

    rows: frozenset[Key] = frozenset()
    is_backward: bool = False


def _thread(event: Event) -> tuple[Any, Any]:
    return event.get("pid"), event.get("tid")


class _Charges:
    """Takes the events in the order of their starts, so a node's operator has come before the node."""

    def __init__(self, rows: Mapping[str, Key]) -> None:
        self.calls: Counter[Key] = Counter()
        self.building_threads: set[int] = set()
        self._rows = rows
        self._callers: dict[str, frozenset[Key]] = {}
        self._forward_thread: Any = None
        # By thread: each operator's sequence number, which only rises, and its modules.
        self._operators: dict[Any, list[tuple[int, frozenset[Key]]]] = defaultdict(list)

    def of(self, event: Event, around: _Charge) -> _Charge:
        name, number = event["name"], argument(event, "Sequence number")
        if name == OWN_LABEL:
            return _Charge()
        if name in self._rows and around.is_backward:
            # A checkpoint's second pass. Whichever node set it off, it is the cost of the modules that run again.
            return _Charge(self._callers.get(name, around.rows), is_backward=True)
        if name in self._rows:
            self.calls[self._rows[name]] += 1
            self._forward_thread = self._forward_thread or _thread(event)
            self._callers[name] = around.rows | {self._rows[name]}
            return _Charge(self._callers[name])
        if name.startswith(_NODE):
            return _Charge(self._of_node(event, number, around), is_backward=True)
        if number is not None and not argument(event, "Fwd thread id"):
            self._operators[_thread(event)].append((number, around.rows))
        return around

    def _of_node(self, event: Event, number: int | None, around: _Charge) -> frozenset[Key]:
        if number is None:  # It adds to a parameter's gradient, and runs DDP's hooks.
            return frozenset()
        if not around.is_backward:
            self.building_threads.add(argument(event, "Fwd thread id"))
        # A reentrant checkpoint builds a graph within backward, on the thread that then runs it.
        operators = self._operators[_thread(event) if around.is_backward else self._forward_thread]
        # An operator has the number that the next node will get, so the last one to have it made the node.
        index = bisect_right(operators, number, key=lambda operator: operator[0])
        return operators[index - 1][1] if index else frozenset()


def module_times(trace: Trace, rows: Mapping[str, Key], on_device: bool) -> ModuleTimes:
    """`rows` has each label's row. On a device, the time is that of the kernels and copies which a module launched."""
    device_us: dict[Any, float] = defaultdict(float)
    for work in trace.events(*DEVICE_WORK):
        device_us[argument(work, "correlation")] += 0.0 if is_comm(work) else work["dur"]
    device_us.pop(None, None)
    charges, charge_of = _Charges(rows), dict[int, _Charge]()
    spent_us: dict[_Charge, float] = defaultdict(float)
    for event, parent in nested(trace.events("cpu_op", "user_annotation", *LAUNCHES)):
        around = charge_of[id(parent)] if parent else _Charge()
        charge = charge_of[id(event)] = charges.of(event, around)
        if on_device:
            spent_us[charge] += device_us.pop(argument(event, "correlation"), 0.0)
        elif charge is not around:
            spent_us[charge] += event["dur"]
            spent_us[around] -= event["dur"]
    forward_s, backward_s = dict.fromkeys(rows.values(), 0.0), dict.fromkeys(rows.values(), 0.0)
    for charge, time_us in spent_us.items():
        for row in charge.rows:
            (backward_s if charge.is_backward else forward_s)[row] += max(0.0, time_us) / 1e6
    if on_device and not trace.events("kernel"):
        return ModuleTimes(charges.calls, None, None)
    return ModuleTimes(charges.calls, forward_s, backward_s if len(charges.building_threads) < 2 else None)
