"""torchrun knows which rank a signal killed. It ends the others so soon after that their heartbeats do not tell."""

import os
import signal
import time
from pathlib import Path
from typing import Any

from msgspec import to_builtins

from cofcallbacks.devices.process import this_process
from cofcallbacks.schema.status import Failure
from cofcallbacks.store import paths
from cofcallbacks.store.reader import read_segment


def note_killed_rank(error: Any) -> None:
    """In torchrun's own process, with the error that ends it. The rank is dead, so its status has no other writer."""
    if type(error).__name__ != "ChildFailedError" or not (record := os.environ.get("COF_RUN_DIR")):
        return
    first = error.get_first_failure()[1]
    if first.exitcode >= 0 or not (numbers := paths.segment_numbers(Path(record))):
        return
    segment = read_segment(Path(record), numbers[-1])
    for rank, status in segment.statuses.items():
        process = status.beat.process if status.beat else None
        if (
            process
            and (process.host, process.pid) == (this_process().host, first.pid)
            and status.status == "unfinished"
        ):
            number = -first.exitcode
            text = f"Rank {rank} was ended by signal {number} ({signal.strsignal(number)})"
            status.failure = Failure(status.step, status.phase, text, None, status.time_s or time.time())
            file = paths.rank_dir(segment.path, rank) / paths.STATUS
            paths.write_json(file, to_builtins(status))
            os.utime(file, (segment.written_s[rank],) * 2)  # Readers take it for that of the last heartbeat.
