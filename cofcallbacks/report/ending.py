"""The table that ends a run, on rank 0."""

import io
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from cofcallbacks.analysis.run import Run
from cofcallbacks.report.board import Board, post_findings
from cofcallbacks.report.terminal import console, print_summary
from cofcallbacks.schema import MIB
from cofcallbacks.store import curve_folder
from cofcallbacks.store.reader import Segment, read_segment

_WIDTH_MOST = 100
_RANKS_WAIT_S = 3.0
# Each look reads every rank's status from the shared disk.
_PAUSE_A_RANK_S = 0.01
# The training process still holds its model, and has work left to do, such as saving it.
_READ_BYTES_MOST = 256 * MIB


def _late_ranks(segment: Segment) -> list[int]:
    running = [rank for rank, status in segment.statuses.items() if status.status == "unfinished"]
    return sorted([*segment.missing_ranks, *running])


def ending(record: Path, number: int, boards: Sequence[Board] | None = None) -> str:
    """As text, with the colours and the width that suit stderr.

    The findings also go to `boards`, by default to the record's own TensorBoard folder.
    """
    deadline_s = time.monotonic() + _RANKS_WAIT_S
    while (late := _late_ranks(segment := read_segment(record, number))) and time.monotonic() < deadline_s:
        time.sleep(min(_RANKS_WAIT_S / 2, _PAUSE_A_RANK_S * (len(segment.statuses) + len(late))))
    if sum(file.stat().st_size for _, file in segment.files("steps")) > _READ_BYTES_MOST:
        return f"\ncofcallbacks: the record is too long to summarise here. Open it with: cof read {record}\n"
    summary = Run(record, number).summary
    boards = [partial(curve_folder.write_text, record, number)] if boards is None else boards
    post_findings(summary, boards, (summary["job"] and summary["job"]["steps"]) or summary["steps"])
    out = console(stderr=True)
    out.width = min(out.width, _WIDTH_MOST)
    # rich answers a broken pipe by pointing stdout at /dev/null and exiting, so it never gets the real stream.
    out.file = text = io.StringIO()
    out.print()
    print_summary(out, summary, record, short=True)
    if late:
        out.print(f"Without an ending, and so not whole above: rank {', '.join(map(str, late))}.", style="yellow")
    return text.getvalue()
