"""Records whatever trains in a process that `cof run` or `cof-sweep` has started, from its import of torch on."""

import atexit
import os
import sys

from cofcallbacks.adapters.loop.watch import Watch
from cofcallbacks.callbacks.attach import Attacher
from cofcallbacks.callbacks.provided import is_wanted, provided
from cofcallbacks.capture.killed_ranks import note_killed_rank
from cofcallbacks.errors import ends_the_process, give_up
from cofcallbacks.patching import Patches
from cofcallbacks.sampling import early


def attach(process_started_s: float) -> None:
    if not provided():
        return
    Attacher(provided, Patches())
    # A sweep compares trainings, and the time that imports take would only blur them.
    started_s = process_started_s if os.environ.get("COF_FROM_START") else None
    # Most spawned processes are a loader's workers.
    if started_s and is_wanted("stacks") and "--multiprocessing-fork" not in sys.orig_argv:
        early.begin()
    watch = Watch(provided, started_s, settings={"automatic": True})
    watch.begin()
    atexit.register(_end, watch)


def _end(watch: Watch) -> None:
    error = getattr(sys, "last_value", None)
    watch.record_use_of_a_gpu()
    watch.end(error if error and ends_the_process(error) else None)
    try:
        note_killed_rank(error)
    except Exception as own_error:
        give_up("naming the rank that was killed", own_error)
