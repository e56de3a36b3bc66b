"""One window of torch.profiler, turned into tables and a trace, and then dropped."""

import bisect
import gc
import gzip
import json
import math
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from msgspec import convert
from torch.profiler import ProfilerActivity, profile

from cofcallbacks.errors import InputError, Unavailable, give_up
from cofcallbacks.probes import torch_private
from cofcallbacks.probes.modules.probe import ModuleWatch
from cofcallbacks.recording.probe import Context
from cofcallbacks.schema import BACKWARD, DATA, FORWARD_BACKWARD, SPAN_PHASES, VALIDATION
from cofcallbacks.schema.facts import GpuActivity, ProfileFacts
from cofcallbacks.schema.tables import KernelRow, OpRow, TimedCollectiveRow
from cofcallbacks.store import paths
from cofcallbacks.store.writer import Place
from cofcallbacks.traces.file import Trace, read_trace
from cofcallbacks.traces.tables import collective_rows, gpu_activity, kernel_rows, op_rows

_USERS_OWN = "the script has a profiler of its own, and torch runs only one at a time"
_PHASE_TRACK = "cofcallbacks"


def _user_has_a_profiler() -> bool:
    # One on a schedule is off most of the time, but must not be interrupted in its warm-up either.
    return torch_private.profiler_is_on() or any(
        issubclass(type(thing), profile) and getattr(thing, "record_steps", False) for thing in gc.get_objects()
    )


class ProfileWindow:
    """Its probe passes on `wake` and `boundary`. It begins late where another window of ours is open."""

    _open: ClassVar["ProfileWindow | None"] = None

    def __init__(
        self, context: Context, first_step: int, steps: int, request: int | None = None, has_modules: bool = True
    ) -> None:
        self._first_step = self._last_step = first_step
        self.request = request
        # Called on the writer's thread once the trace is written, with its name and its first and last step.
        self.on_saved: Callable[[str, int, int], None] = lambda *saved: None
        # Set where the script's profiler has taken over.
        self.why_lost: str | None = None
        self.has_rows = False
        self._context, self._steps, self._has_modules = context, steps, has_modules
        # Whoever asks a running job cannot know when its next validation comes.
        self._has_begun, self._may_start_again = False, request is not None
        self._profiler: profile | None = None
        self._modules: ModuleWatch | None = None
        self._stop_yielding: Callable[[], None] | None = None
        # When each phase began, in epoch seconds, and in which step.
        self._marks: list[tuple[float, int, str]] = []

    @property
    def is_on(self) -> bool:
        return self._profiler is not None

    def wake(self, step: int) -> float:
        """The step at which to call this again. Infinite once the window is over."""
        if not self._has_begun:
            if step < self._first_step - 1:
                return self._first_step - 1
            if ProfileWindow._open not in (None, self):
                self._first_step = step + 2
                return step + 1
            ProfileWindow._open = self
            if step < self._first_step:
                self._stand_by()
                return step + 1
        elif not self.is_on:
            self.release()
            return math.inf
        # The step in which the profiler stops carries the cost of the export, so it is marked too.
        self._context.at.entry.notes["profiled"] = True
        if self._modules:
            self._modules.end_pass()
        if not self._has_begun:
            self._begin(step)
        elif step >= self._first_step + self._steps:
            self.end()
        return step + 1

    def boundary(self, ended: str, entering: str) -> None:
        if not self.is_on:
            return
        at = self._context.at
        if self._modules and ended in (BACKWARD, FORWARD_BACKWARD):
            self._modules.end_pass()
        if at.step:  # In a loop, the step that woke this may have turned out to be none.
            at.step.notes["profiled"] = True
        if entering in SPAN_PHASES and at.step is None and self._first_step == at.steps_done + 1:
            self.release()
            self._first_step, self._has_begun, ProfileWindow._open = self._first_step + 1, False, self
            self._stand_by()
        elif entering == VALIDATION and self._would_gain_by_a_new_start():
            self.release()
            self._first_step, self._has_begun, self._may_start_again = at.step_number + 2, False, False
        elif entering in SPAN_PHASES:
            self.end()  # A validation's operators would drown the steps', and could fill the memory.
        else:
            self._marks.append((time.time(), at.step_entered(entering), entering))

    def release(self) -> None:
        if ProfileWindow._open is self:
            ProfileWindow._open = None
        modules, self._modules = self._modules, None
        if modules:
            modules.stop()
        if self._stop_yielding:
            self._stop_yielding()
            self._stop_yielding = None
        profiler, self._profiler = self._profiler, None
        if profiler is not None:
            profiler.stop()

    def _would_gain_by_a_new_start(self) -> bool:
        step, total = self._context.at.step_number, self._context.job.plan.total_steps
        is_short = step < self._first_step + self._steps - 1
        return self._may_start_again and is_short and (total is None or step + self._steps < total)

    def _stand_by(self) -> None:
        if self._has_modules:
            self._modules = self._modules or ModuleWatch(self._context)
            self._modules.stand_by()

    def _begin(self, step: int) -> None:
        self._first_step, self._has_begun = step, True
        if _user_has_a_profiler():
            raise Unavailable(_USERS_OWN)
        names = filter(None, ("CPU", self._context.job.device.profiler_activity))
        activities = [getattr(ProfilerActivity, name) for name in names]
        # Shapes are what gives a gloo collective its size.
        profiler = profile(activities=activities, record_shapes="comm" in self._context.beside)
        if self._has_modules:
            self._modules = self._modules or ModuleWatch(self._context)
            self._modules.start()
        profiler.start()
        self._profiler = profiler
        self._stop_yielding = torch_private.before_any_profiler(self._make_way)
        self._marks = [(time.time(), step, DATA)]

    def _make_way(self) -> None:
        self.why_lost = _USERS_OWN
        try:
            self.release()
        except Exception as error:  # This runs inside the user's own call.
            give_up("profile", error)

    def end(self) -> None:
        profiler, modules = self._profiler, self._modules
        if profiler is None:
            return
        ended_s, self._last_step = time.time(), max(self._first_step, self._context.at.steps_done)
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
        facts = self._write_tables(trace)
        if modules:
            modules.write(trace, self.request)
        trace.document["traceEvents"] += self._phase_events(trace, ended_s)
        self._context.out.save(partial(self._save, json.dumps(trace.document).encode(), facts))
        self.has_rows = True

    def _save(self, document: bytes, facts: ProfileFacts, place: Place) -> None:
        request = f"-request-{self.request}" if self.request else ""
        name = f"{paths.TRACES}/segment-{place.segment}-rank-{place.rank}{request}.json.gz"
        (place.record / name).parent.mkdir(exist_ok=True)
        (place.record / name).write_bytes(gzip.compress(document, compresslevel=3))
        facts.trace = name
        self.on_saved(name, self._first_step, self._last_step)

    def _write_tables(self, trace: Trace) -> ProfileFacts:
        out = self._context.out
        ops, kernels = convert(op_rows(trace), list[OpRow]), convert(kernel_rows(trace), list[KernelRow])
        rows: list[OpRow | KernelRow] = [*ops, *kernels]
        for row in rows:
            row.request = self.request
            out.add_row(row)
        for timed in collective_rows(trace):
            index = max(0, bisect.bisect(self._marks, timed["start_s"], key=lambda mark: mark[0]) - 1)
            out.add_row(TimedCollectiveRow(step=self._marks[index][1], **timed))
        activity = gpu_activity(trace)
        facts = ProfileFacts(gpu=GpuActivity(**activity) if activity else None)
        out.publish(facts)
        return facts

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
