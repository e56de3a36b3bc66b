"""Comes with CofTimer and CofMem: a thread that writes the table `host`, in windows that grow with the run."""

import platform
import sys
import threading
import time
from collections.abc import Collection, Sequence
from typing import Any

from cofcallbacks.devices import workers
from cofcallbacks.devices.cgroup import Quota, tightest_quota
from cofcallbacks.devices.cpus import CpuReading, family, read_cpus, use_between
from cofcallbacks.devices.sensor import Shared
from cofcallbacks.errors import Unavailable
from cofcallbacks.recording.probe import Probe
from cofcallbacks.schema.host import HostFacts, HostRow

_FIRST_WINDOW_S, _LONGEST_WINDOW_S = 0.25, 5.0
# Between the two, a window is this share of the run so far.
_WINDOW_SHARE = 0.05
# Of one CPU. Where a reading costs more, as for workers that map many gigabytes, the window is longer.
_COST_SHARE_MOST = 0.005
# On top, so that a short run is measured in full.
_COST_ADVANCE_S = 0.2
_LAST_WINDOW_WAIT_S = 2.0


class HostProbe(Probe):
    """One thread serves a loop of quick calls. It writes a window only where one call lasted from end to end."""

    name = "host"

    def __init__(self) -> None:
        # Stands for the call under way.
        self._call: object | None = None
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._stop = threading.Event()
        self._error: Exception | None = None
        self._quota: Quota | None = None
        self._gpus: Sequence[Shared] = ()
        self._gpus_opened = 0

    def start(self) -> None:
        if sys.platform != "linux":
            self.context.out.lack(self.name, "the CPUs and the loader's workers are read from Linux's /proc")
            return
        self._thread_id, self._call_started_s = threading.get_native_id(), time.perf_counter()
        with self._lock:
            self._call = object()
            if self._thread is None:
                self._stop = threading.Event()
                self._thread = threading.Thread(target=self._run, args=(self._stop,), name="cof-host", daemon=True)
                self._thread.start()

    def finish(self, status: str) -> None:
        thread = self._thread
        if thread and (self.context.is_first_call or time.perf_counter() - self._call_started_s >= _FIRST_WINDOW_S):
            self._stop.set()
            thread.join(_LAST_WINDOW_WAIT_S)
            self._thread = None
        if self._error:
            raise self._error

    def release(self) -> None:
        self._call = None
        if self._thread and self.context.is_first_call:
            self._stop.set()

    def _run(self, stop: threading.Event) -> None:
        try:
            self._quota = tightest_quota()
            self._follow(stop)
        except Exception as error:
            self._error = error

    def _follow(self, stop: threading.Event) -> None:
        call, first = self._call, self._read(family(self._thread_id))
        started_s, is_last = first.time_s, False
        while not is_last:
            elapsed_s = time.perf_counter() - started_s
            affordable_s = (time.thread_time() - _COST_ADVANCE_S) / _COST_SHARE_MOST - elapsed_s
            window_s = min(max(_FIRST_WINDOW_S, _WINDOW_SHARE * elapsed_s), _LONGEST_WINDOW_S)
            is_last = stop.wait(max(window_s, affordable_s))
            with self._lock:
                if self._call is None:
                    self._thread = None
                    return
            is_same_call, call = call is self._call, self._call
            pids = family(self._thread_id)
            last = self._read(pids)
            if is_same_call:
                self._write(first, last, pids)
            else:
                started_s = last.time_s
            first = last

    def _read(self, pids: Collection[int]) -> CpuReading:
        reading = read_cpus(self._thread_id, pids, self._quota)
        self._publish(reading)
        return reading

    def _publish(self, reading: CpuReading) -> None:
        quota_cpus, cpus = self._quota.cpus if self._quota else None, tuple(sorted(reading.cpus))
        self.context.out.publish(
            HostFacts(
                name=platform.node(),
                usable_cpus=min(len(cpus), quota_cpus or len(cpus)),
                cpus=cpus,
                quota_cpus=quota_cpus,
                gpus=tuple(gpu.device for gpu in self._gpus),
                shares_clock=self.context.job.device.now_s is time.perf_counter,
            )
        )

    def _write(self, first: CpuReading, last: CpuReading, pids: Collection[int]) -> None:
        start_s = time.time() - (time.perf_counter() - first.time_s)
        step, duration_s = self.context.at.step_number, round(last.time_s - first.time_s, 6)
        columns: dict[str, Any] = use_between(first, last, self._quota) | self._workers() | self._neighbours(pids)
        self._publish(last)
        self.context.out.add_row(HostRow(step, round(start_s, 6), duration_s, **columns))
        if last.waited_s is None:
            self.context.out.lack("host.cpu_wait_share", "this kernel does not count a thread's wait for a CPU")

    def _workers(self) -> dict[str, int | None]:
        if workers.started_processes() and (reason := workers.why_workers_are_unknown()):
            self.context.out.lack("host.workers", reason)
            return {}
        sizes = [workers.private_bytes(pid) for pid in workers.loader_workers()]
        # One that ends just now has no size, and the others' would pass for that of all.
        return {"workers": len(sizes), "workers_bytes": None if None in sizes else sum(filter(None, sizes))}

    def _neighbours(self, pids: Collection[int]) -> dict[str, float | None]:
        device = self.context.job.device
        try:
            if len(device.names) > self._gpus_opened:  # Lightning places its model after `setup`.
                self._gpus_opened, self._gpus = len(device.names), ()
                self._gpus = device.shared()
            found = [gpu.neighbours(pids) for gpu in self._gpus]
        except Unavailable as error:
            self._gpus, found = (), []
            self.context.out.lack("host.gpu_processes", str(error))
        if not found:
            return {}
        # The GPU that is shared most holds up the others.
        worst = max(found, key=lambda each: (each.share or 0, each.busy_processes or 0, each.processes or 0))
        return dict(zip(("gpu_processes", "gpu_busy_processes", "gpu_others_share"), worst, strict=True))
