"""The table that ends a run, on rank 0."""

import time
from pathlib import Path

from cofcallbacks.analysis.run import Run
from cofcallbacks.report.terminal import console, print_summary
from cofcallbacks.schema import MIB
from cofcallbacks.store.reader import Segment, read_segment

_RANKS_WAIT_S = 3.0
# The training process still holds its model, and has work left to do, such as saving it.
_READ_BYTES_MOST = 256 * MIB


def _late_ranks(segment: Segment) -> list[int]:
    running = [rank for rank, status in segment.statuses.items() if status["status"] == "unfinished"]
    return sorted([*segment.missing_ranks, *running])


def print_ending(record: Path, number: int) -> None:
    deadline_s = time.monotonic() + _RANKS_WAIT_S
    while (late := _late_ranks(segment := read_segment(record, number))) and time.monotonic() < deadline_s:
        time.sleep(0.05)
    out = console(stderr=True)
    out.print()
    if sum(file.stat().st_size for _, file in segment.files("steps")) > _READ_BYTES_MOST:
        out.print(f"cofcallbacks: the record is too long to summarise here. Open it with: cof read {record}")
        return
    print_summary(out, Run(record, number).summary, record, short=True)
    if late:
        out.print(f"Not yet finished, and so not whole above: rank {', '.join(map(str, late))}.", style="yellow")
