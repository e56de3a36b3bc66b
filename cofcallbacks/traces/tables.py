"""The `ops`, `kernels` and `collectives` rows of a trace, and how busy the GPU was."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from cofcallbacks.traces.collectives import bus_share, op_name, payload
from cofcallbacks.traces.file import Event, Trace

Row = dict[str, Any]

DEVICE_WORK = ("kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset")
LAUNCHES = ("cuda_runtime", "cuda_driver")
_OPERATORS = ("cpu_op", "operator")
# Times are printed to the nanosecond, and a float holds a trace's microseconds less exactly than that.
_ROUNDING_US = 0.002


def is_comm(kernel: Event) -> bool:
    return bool(kernel["name"].lower().startswith("nccl"))


def argument(event: Event, name: str) -> Any:
    return event.get("args", {}).get(name)


def nested(events: Iterable[Event]) -> Iterator[tuple[Event, Event | None]]:
    """In the order of their starts, each with the innermost one around it on its thread."""
    stacks: dict[Any, list[Event]] = defaultdict(list)
    for event in sorted(events, key=lambda event: (event["ts"], -event["dur"])):
        stack = stacks[event.get("pid"), event.get("tid")]
        while stack and event["ts"] + event["dur"] > stack[-1]["ts"] + stack[-1]["dur"] + _ROUNDING_US:
            stack.pop()
        yield event, stack[-1] if stack else None
        stack.append(event)


def op_rows(trace: Trace) -> list[Row]:
    """Self time as torch's `key_averages` has it. Labels and CUDA calls take their time out, but get no row."""
    device_us: dict[Any, float] = defaultdict(float)
    for work in trace.events(*DEVICE_WORK):
        device_us[argument(work, "External id")] += work["dur"]
    operators = trace.events(*_OPERATORS)
    children: dict[int, list[Event]] = defaultdict(list)
    for event, parent in nested([*operators, *trace.events("user_annotation", *LAUNCHES)]):
        if parent:
            children[id(parent)].append(event)

    totals: dict[str, Row] = defaultdict(lambda: defaultdict(float))
    for operator in operators:
        inner, total = children[id(operator)], totals[operator["name"]]
        # An operator that only redispatches to its namesake is one call, not two.
        if len(inner) == 1 and inner[0]["name"] == operator["name"]:
            total["calls"] -= 1
            total["total_us"] -= inner[0]["dur"]
        total["calls"] += 1
        total["total_us"] += operator["dur"]
        total["self_us"] += max(0.0, operator["dur"] - sum(child["dur"] for child in inner))
        if (link := argument(operator, "External id")) is not None:
            total["device_us"] += device_us.get(link, 0.0)
    return [
        {
            "name": name,
            "calls": int(total["calls"]),
            "self_cpu_s": total["self_us"] / 1e6,
            "total_cpu_s": total["total_us"] / 1e6,
            "self_device_s": total["device_us"] / 1e6 if device_us else None,
        }
        for name, total in totals.items()
        if not name.startswith("ProfilerStep#")
    ]


def kernel_rows(trace: Trace) -> list[Row]:
    return [
        {
            "name": kernel["name"],
            "kind": "comm" if is_comm(kernel) else "compute",
            "start_s": trace.epoch_s(kernel),
            "duration_s": kernel["dur"] / 1e6,
        }
        for kernel in trace.events("kernel")
    ]


def _collective(op: str, start_s: float, event: Event, dtype: str | None, elements: int | None) -> Row:
    dtype, size_bytes = payload(dtype, elements)
    ranks, duration_s = argument(event, "Group size"), event["dur"] / 1e6
    share = bus_share(op, ranks)
    return {
        "start_s": start_s,
        "op": op,
        "dtype": dtype,
        "group": argument(event, "Process Group Name"),
        "bytes": size_bytes,
        "group_size": ranks,
        "duration_s": duration_s,
        "bus_share": share,
        "bus_bytes_per_s": size_bytes * share / duration_s if size_bytes and share and duration_s else None,
    }


def collective_rows(trace: Trace) -> list[Row]:
    """`start_s` is when the host asked for it, where the trace says so. Old traces lack the sizes."""
    launches = {argument(call, "correlation"): call for call in trace.events(*LAUNCHES)}
    launches.pop(None, None)
    rows = []
    for kernel in filter(is_comm, trace.events("kernel")):
        op = op_name(argument(kernel, "Collective name") or kernel["name"])
        start_s = trace.epoch_s(launches.get(argument(kernel, "correlation"), kernel))
        rows.append(_collective(op, start_s, kernel, argument(kernel, "dtype"), argument(kernel, "In msg nelems")))
    for label in trace.events("user_annotation"):
        if label["name"].startswith("gloo:"):
            shapes, dtypes = argument(label, "Input Dims"), argument(label, "Input type")
            elements = sum(math.prod(shape) for shape in shapes) if shapes else None
            dtype = dtypes[0] if dtypes else None
            rows.append(_collective(op_name(label["name"]), trace.epoch_s(label), label, dtype, elements))
    return sorted(rows, key=lambda row: row["start_s"])


def _union_us(events: Iterable[Event], origin_us: float) -> float:
    total_us, reached_us = 0.0, 0.0
    for start_us, duration_us in sorted((event["ts"] - origin_us, event["dur"]) for event in events):
        total_us += max(0.0, start_us + duration_us - max(start_us, reached_us))
        reached_us = max(reached_us, start_us + duration_us)
    return total_us


def gpu_activity(trace: Trace) -> Row | None:
    work, kernels = trace.events(*DEVICE_WORK), trace.events("kernel")
    if not kernels:
        return None
    origin_us = min(event["ts"] for event in work)
    span_us = max(event["ts"] - origin_us + event["dur"] for event in work)
    comm_us = _union_us(filter(is_comm, kernels), origin_us)
    compute_us = _union_us((kernel for kernel in kernels if not is_comm(kernel)), origin_us)
    both_us = comm_us + compute_us - _union_us(kernels, origin_us)
    return {
        "span_s": span_us / 1e6,
        "idle_s": (span_us - _union_us(work, origin_us)) / 1e6,
        "compute_s": compute_us / 1e6,
        "comm_s": comm_us / 1e6,
        "overlap": min(1.0, max(0.0, both_us / comm_us)) if comm_us else None,
    }
