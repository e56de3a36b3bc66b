"""Glances at what a script does before its recording begins, so that a slow start-up has its line."""

import threading
import time
from collections import defaultdict

from cofcallbacks.sampling.frame import Stack, glance

_INTERVAL_S = 0.1
# The process may never train: it may be a launcher, or prepare data.
_LONGEST_S = 900
_STACKS_MOST = 2000

# Each stack's samples, as the seconds that each stands for.
seen: dict[Stack, list[float]] = defaultdict(list)
stop = threading.Event()


def begin() -> None:
    threading.Thread(target=_watch, args=(threading.get_ident(),), name="cof-start-up", daemon=True).start()


def _watch(thread: int) -> None:
    started_s = last_s = time.perf_counter()
    while not stop.wait(_INTERVAL_S) and last_s - started_s < _LONGEST_S and len(seen) < _STACKS_MOST:
        now_s = time.perf_counter()
        seen[glance(thread)].append(now_s - last_s)
        last_s = now_s
