"""CofProfiler's part: torch.profiler over a few steps, turned into tables and a trace, and then dropped."""

import bisect
import gc
import gzip
import json
import math
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import convert
from torch.profiler import ProfilerActivity, profile

from cofcallbacks.errors import InputError, Unavailable, give_up
from cofcallbacks.probes import torch_private
from cofcallbacks.probes.modules.probe import ModuleWatch
from cofcallbacks.recording.probe import Probe
from cofcallbacks.schema import BACKWARD, DATA, FORWARD_BACKWARD, SPAN_PHASES
from cofcallbacks.schema.facts import GpuActivity, ProfileFacts
from cofcallbacks.schema.tables import KernelRow, OpRow, TimedCollectiveRow
from cofcallbacks.store import paths
from cofcallbacks.store.writer import Place
from cofcallbacks.traces.file import Trace, read_trace
from cofcallbacks.traces.tables import collective_rows, gpu_activity, kernel_rows, op_rows

_USERS_OWN = "the script has a profiler of its own, and torch runs only one at a time"
_NOT_BY_DEFAULT = "a profiler can slow the rest of a GPU's run; for durations, pass CofComm(durations=True)"
_PHASE_TRACK = "cofcallbacks"


def _user_has_a_profiler() -> bool:
    # One on a schedule is off most of the time, but must not be interrupted in its warm-up either.
    return torch_private.profiler_is_on() or any(
        issubclass(type(thing), profile) and getattr(thing, "record_steps", False) for thing in gc.get_objects()
    )


class ProfileProbe(Probe):
    name = "profile"
    wake_step: float = 0
    on_host_only = False

    def __init__(self, skip_steps: int, steps: int) -> None:
        self._skip_steps = skip_steps
        self._steps = steps
        self._facts = ProfileFacts()
        self._first_step: int | None = None
        self._profiler: profile | None = None
        self._modules: ModuleWatch | None = None
        self._stop_yielding: Callable[[], None] | None = None
        # When each phase began, in epoch seconds, and in which step.
        self._marks: list[tuple[float, int, str]] = []

    def start(self) -> None:
        is_fit = self.context.job.stage == "fit"
        if self.on_host_only and self.context.job.device.profiler_activity:
            self.wake_step = math.inf
            self.context.out.lack(self.name, _NOT_BY_DEFAULT)
            return
        is_in_the_script = not self.implied and self.name not in os.environ.get("COF_PROVIDERS", "").split(",")
        remedy = "lower CofProfiler(skip_steps=...)" if is_in_the_script else "train for more steps"
        too_short = f"no step after the first {self._skip_steps} was recorded; {remedy}"
        self.context.out.lack(self.name, too_short if is_fit else "only training steps are profiled")

    def wake(self, step: int) -> None:
        if self._first_step is None:
            self._first_step = step + self._skip_steps
        if step < self._first_step:
            self.wake_step = max(step + 1, self._first_step - 1)
            if step == self._first_step - 1:
                self._stand_by()
            return
        if step > self._first_step and self._profiler is None:
            self.wake_step, self.watching = math.inf, False
            self.release()
            return
        # The step in which the profiler stops carries the cost of the export, so it is marked too.
        self.context.at.entry.notes["profiled"] = True
        self.wake_step = step + 1
        if self._modules:
            self._modules.end_pass()
        if step == self._first_step:
            self._begin(step)
        elif step == self._first_step + self._steps:
            self._end()

    def boundary(self, ended: str, entering: str) -> None:
        if self._profiler is None:
            return
        at = self.context.at
        if self._modules and ended in (BACKWARD, FORWARD_BACKWARD):
            self._modules.end_pass()
        if at.step:  # In a loop, the step that woke this may have turned out to be none.
            at.step.notes["profiled"] = True
        if entering in SPAN_PHASES and at.step is None and self._first_step == at.steps_done + 1:
            self._first_step += 1
            self.release()
            self._stand_by()
        elif entering in SPAN_PHASES:
            self._end()  # A validation's operators would drown the steps', and could fill the memory.
        else:
            self._marks.append((time.time(), at.step_entered(entering), entering))

    def loops_ended(self) -> None:
        self._end()

    def finish(self, status: str) -> None:
        if self._profiler is not None:
            self.context.out.lack(self.name, "the run stopped while it was being profiled")

    def release(self) -> None:
        modules, self._modules = self._modules, None
        if modules:
            modules.stop()
        if self._stop_yielding:
            self._stop_yielding()
            self._stop_yielding = None
        profiler, self._profiler = self._profiler, None
        if profiler is not None:
            profiler.stop()

    def _stand_by(self) -> None:
        if not self.implied:
            self._modules = self._modules or ModuleWatch(self.context)
            self._modules.stand_by()

    def _begin(self, step: int) -> None:
        if _user_has_a_profiler():
            raise Unavailable(_USERS_OWN)
        names = filter(None, ("CPU", self.context.job.device.profiler_activity))
        activities = [getattr(ProfilerActivity, name) for name in names]
        # Shapes are what gives a gloo collective its size.
        profiler = profile(activities=activities, record_shapes="comm" in self.context.beside)
        if not self.implied:
            self._modules = self._modules or ModuleWatch(self.context)
            self._modules.start()
        profiler.start()
        self._profiler, self.watching = profiler, True
        self._stop_yielding = torch_private.before_any_profiler(self._make_way)
        self._marks = [(time.time(), step, DATA)]

    def _make_way(self) -> None:
        self.context.out.lack(self.name, _USERS_OWN)
        try:
            self.release()
        except Exception as error:  # This runs inside the user's own call.
            give_up(self.name, error)

    def _end(self) -> None:
        profiler, modules, out = self._profiler, self._modules, self.context.out
        if profiler is None:
            return
        ended_s = time.time()
        self.release()
        with tempfile.TemporaryDirectory() as folder:
            exported = Path(folder) / "trace.json"
            profiler.export_chrome_trace(str(exported))
            # Its events refer weakly to the parameters, which makes Module.to() fail on FSDP's. It is in a cycle.
            del profiler
            gc.collect()
            try:
                trace = read_trace(exported)
            except InputError as error:
                raise Unavailable(str(error).replace(str(exported), "the trace")) from None
        self._write_tables(trace)
        if modules:
            modules.write(trace)
        trace.document["traceEvents"] += self._phase_events(trace, ended_s)
        out.save(partial(self._save, json.dumps(trace.document).encode()))
        out.lack(self.name, None)

    def _save(self, document: bytes, place: Place) -> None:
        name = f"{paths.TRACES}/segment-{place.segment}-rank-{place.rank}.json.gz"
        (place.record / name).parent.mkdir(exist_ok=True)
        (place.record / name).write_bytes(gzip.compress(document, compresslevel=3))
        self._facts.trace = name

    def _write_tables(self, trace: Trace) -> None:
        out = self.context.out
        for row in (*convert(op_rows(trace), list[OpRow]), *convert(kernel_rows(trace), list[KernelRow])):
            out.add_row(row)
        for timed in collective_rows(trace):
            index = max(0, bisect.bisect(self._marks, timed["start_s"], key=lambda mark: mark[0]) - 1)
            out.add_row(TimedCollectiveRow(step=self._marks[index][1], **timed))
        activity = gpu_activity(trace)
        self._facts.gpu = GpuActivity(**activity) if activity else None
        out.publish(self._facts)

    def _phase_events(self, trace: Trace, ended_s: float) -> list[dict[str, Any]]:
        """On a track of their own. Phases begin and end inside torch's ranges, and viewers drop what does not nest."""
        pid = next(iter(trace.events("cpu_op")), {}).get("pid", 0)
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": "thread_name", "pid": pid, "tid": 1, "args": {"name": _PHASE_TRACK}}
        ]
        edges_us = [round(start_s * 1e6 - trace.base_us) for start_s in (*(mark[0] for mark in self._marks), ended_s)]
        for (_, step, phase), start_us, end_us in zip(self._marks, edges_us, edges_us[1:], strict=False):
            event = {"ph": "X", "cat": "cof_phase", "name": phase, "pid": pid, "tid": 1, "args": {"step": step}}
            events.append(event | {"ts": start_us, "dur": max(0, end_us - start_us)})
        return events
