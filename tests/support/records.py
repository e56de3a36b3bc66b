"""Drives a recording without a trainer, as an adapter would."""

import time

from cofcallbacks import load_run
from cofcallbacks.recording.job import Job
from cofcallbacks.recording.recording import Recording
from cofcallbacks.recording.scalars import Sink
from support.simulated import Clock

PHASES = ("data", "forward", "backward", "optimizer", "other")


class Loop:
    def __init__(self, *callbacks, device=None, record="cof", framework="lightning", **job):
        self.clock = device.now_s if device else Clock()
        self.record, self.points = record, []
        sinks = [Sink("list", lambda scalars, step: self.points.append((step, scalars)), is_tensorboard=True)]
        job = Job(framework, "fit", device or self.clock.device(), str(record), **{"sinks": sinks} | job)
        self.recording = Recording(job, [probe for callback in callbacks for probe in callback.probes()])
        self.timeline = self.recording.timeline

    def step(self, counts=(4, None, None), **work):
        """`work` has, by phase, seconds to pass on the host, or a function to call."""
        for phase in PHASES:
            self.timeline.work(phase)
            self._do(work.get(phase, 0.0))
        self.timeline.add_batch(counts)
        self.timeline.complete_step(self.timeline.step_number)

    def steps(self, count, **work):
        for _ in range(count):
            self.step(**work)
        return self

    def span(self, name, work):
        self.timeline.begin_span(name)
        self._do(work)
        self.timeline.end_span()

    def finish(self, error=None):
        self.recording.close(error)
        return load_run(self.record)

    def _do(self, work):
        if callable(work):
            work()
        elif work:
            getattr(self.clock, "sleep", time.sleep)(work)
