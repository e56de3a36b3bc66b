"""torch's Flight Recorder, a ring of each rank's last collectives. Private: a test fails when it moves."""

import math
import pickle
from collections import defaultdict
from itertools import pairwise
from typing import Any

import torch

from cofcallbacks.schema.live import LastCollectiveRow
from cofcallbacks.traces.collectives import op_name, payload

Record = dict[str, Any]


def flight_records() -> dict[str, list[Record]]:
    """By ring: NCCL keeps one of its own. Stack traces are left out, as they take seconds."""
    c10d = getattr(torch._C, "_distributed_c10d", None)
    dumps = {name: getattr(c10d, name, None) for name in ("_dump_fr_trace", "_dump_nccl_trace")}
    return {name: pickle.loads(dump(True, False, False)).get("entries", []) for name, dump in dumps.items() if dump}


def payload_of(record: Record) -> tuple[str | None, int | None]:
    """The dtype of its first input, and the bytes of all."""
    inputs = [payload(t, math.prod(s)) for t, s in zip(record["input_dtypes"], record["input_sizes"], strict=False)]
    counts = [count for _, count in inputs if count is not None]
    return inputs[0][0] if inputs else None, sum(counts) if len(counts) == len(inputs) else None


def _is_done(record: Record) -> bool:
    return bool(record["retired"] or record["state"] == "completed")


def last_collectives(wait: int) -> list[LastCollectiveRow]:
    groups: dict[str, list[Record]] = defaultdict(list)
    for records in flight_records().values():
        for record in records:
            groups[record["process_group"][0]].append(record)
    rows = []
    for group, records in groups.items():
        # Some never retire, such as a batch of sends. Only what follows the last that did is still under way.
        at = min(len(records) - 1, 1 + max((n for n, each in enumerate(records) if _is_done(each)), default=-1))
        kinds = [(op_name(each["profiling_name"]), payload_of(each)[1]) for each in records[: at + 1]]
        (op, size_bytes), turns = kinds[-1], list(pairwise(kinds))
        number, is_done = records[at]["collective_seq_id"], _is_done(records[at])
        seen = kinds[:-1].count(kinds[-1]), turns[:-1].count(turns[-1]) if turns else 0
        rows.append(LastCollectiveRow(wait, group, number, op, is_done, *seen, size_bytes))
    return rows
