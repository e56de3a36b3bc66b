"""CofStacks's part: starts and ends the thread that samples stacks."""

import os
import sys
import threading
from functools import partial

import torch

from cofcallbacks.devices.cgroup import tightest_quota
from cofcallbacks.errors import Unavailable, give_up
from cofcallbacks.probes.stacks.rows import Sample, StackRows
from cofcallbacks.probes.stacks.sampler import NAME, Sampler
from cofcallbacks.recording.job import Job
from cofcallbacks.recording.probe import Probe
from cofcallbacks.sampling import early, leave
from cofcallbacks.sampling.marker import Marker
from cofcallbacks.sampling.places import Reader
from cofcallbacks.sampling.spawner import Spawner
from cofcallbacks.sampling.spy import NewSpy, Spy, find_program
from cofcallbacks.schema import STARTUP
from cofcallbacks.schema.code import MAIN

_END_WAIT_S = 5.0


class StackProbe(Probe):
    name = NAME

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._stop, self._keeps = threading.Event(), threading.Event()
        self._marker: Marker | None = None
        self._spawner: Spawner | None = None
        self._gave_leave = False

    def prepare(self, job: Job) -> None:
        # Before our other threads start: py-spy reads the threads from the newest to the oldest, which trains.
        if not self._stop.is_set():
            self._marker = Marker()

    def start(self) -> None:
        if not self.context.is_first_call or self._marker is None:  # A script may predict for every sample.
            return
        job = self.context.job
        rows = StackRows(self.context.out, Reader(job.own_modules, on_device=job.device.kind != "cpu"))
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE", job.ranks))
        cpus = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 0
        cpus = min(cpus, int(quota.cpus)) if cpus and (quota := tightest_quota()) else cpus
        spare_cpus = cpus // ranks - (torch.get_num_threads() if job.device.kind == "cpu" else 1)
        sampler = Sampler(self.context, rows, self._marker, spare_cpus)
        new_spy: NewSpy | None = None
        try:
            program = find_program()
            self._spawner = Spawner()
            self._gave_leave = leave.give(self._spawner)
            new_spy = partial(Spy, self._spawner, program)
        except Unavailable as reason:
            sampler.go_without(reason)
        early.stop.set()
        self._thread = threading.Thread(target=self._run, args=(sampler, rows, new_spy), name="cof-stacks", daemon=True)
        self._thread.start()

    def finish(self, status: str) -> None:
        self._keeps.set()
        self.release()
        early.seen.clear()

    def release(self) -> None:
        self._stop.set()
        thread, self._thread = self._thread, None
        if thread:
            thread.join(_END_WAIT_S)
        if self._spawner:
            self._spawner.close()
        if self._marker:
            self._marker.remove()
        if self._gave_leave:
            self._gave_leave = False
            leave.take_back()

    def _run(self, sampler: Sampler, rows: StackRows, new_spy: NewSpy | None) -> None:
        try:
            before = list(early.seen.items())
            rows.write(MAIN, (Sample(stack, time_s, STARTUP, 0) for stack, times_s in before for time_s in times_s))
            sampler.run(self._stop, self._keeps, new_spy)
        except Exception as error:
            self.context.out.lack(self.name, give_up(self.name, error))
