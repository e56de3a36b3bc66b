"""Segments written by hand that are still going: their ranks are this process, and write seldom."""

import time
from pathlib import Path

import msgspec

from cofcallbacks.devices.process import this_process
from cofcallbacks.store import paths

PHASE_S = {"data": 0.01, "forward": 0.03, "backward": 0.06}
PACE = {"steps_done": 20, "total_steps": 80, "eta_s": 3725.0, "step_s": 0.1, "samples_per_s": 40.0, "loss": 0.5}


def beat(segment, ranks=None, pace=None, is_gone=False, idle_s=0.0, **status):
    """Over 30 s of `idle_s` make a rank stuck."""
    process = msgspec.to_builtins(this_process()) | ({"start_ticks": -1} if is_gone else {})
    for part in [paths.rank_dir(segment, rank) for rank in ranks] if ranks else Path(segment).glob("rank-*"):
        heart = {"process": process, "since_s": idle_s, "idle_s": idle_s, "limit_s": 30.0, "inode": part.stat().st_ino}
        heart |= {"wait": 1, "doing": "own_work"} if idle_s > 30 else {}
        now = {"status": "unfinished", "time_s": time.time(), "flush_interval_s": 1000.0, "beat": heart}
        now["pace"] = PACE | {"phase_s": PHASE_S} | (pace or {})
        paths.write_json(part / paths.STATUS, paths.read_json(part / paths.STATUS) | now | status)
    return segment
