"""A quick form of benchmarks/endurance.py. Its kill trial is in test_failures.py."""

import gc
from pathlib import Path

import psutil
from benchmarks.endurance import long_recording

from cofcallbacks import load_run
from cofcallbacks.recording.entry import Entry
from cofcallbacks.schema import MIB


def test_memory_and_open_files_stay_flat():
    files_before = psutil.Process().num_fds()
    (_, (early_bytes, early_files, _), *_, (late_bytes, late_files, _)) = long_recording(Path("cof"), 100_000, parts=5)
    assert late_bytes - early_bytes < 8 * MIB
    assert late_files <= early_files + 1  # The writer may be in the middle of its status file.
    gc.collect()
    assert sum(type(thing) is Entry for thing in gc.get_objects()) < 1000
    assert psutil.Process().num_fds() <= files_before
    assert load_run("cof").summary["steps"] == 100_000
