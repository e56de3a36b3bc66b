"""Starts one recording for all the callbacks of ours that a trainer has."""

import os
from collections.abc import Callable, Hashable, Sequence
from typing import Protocol

from cofcallbacks.devices.base import Device
from cofcallbacks.errors import give_up
from cofcallbacks.recording.bystanders import bystanders
from cofcallbacks.recording.job import Job
from cofcallbacks.recording.probe import Probe
from cofcallbacks.recording.recording import Recording
from cofcallbacks.schema import STARTUP

# As for an ensemble, whose models take turns to predict.
_KEPT_MOST = 16

# Since the last training: each kind of evaluation's recording, which the next call of that kind goes on with.
Kept = dict[Hashable, Recording]


class Source(Protocol):
    """One of our callbacks."""

    @property
    def device(self) -> Device | None: ...
    def probes(self) -> list[Probe]: ...


def start(
    describe_job: Callable[[], Job], sources: Sequence[Source], kept: Kept, first: str = STARTUP, earlier_s: float = 0.0
) -> Recording | None:
    """None after a fault of ours. A script may call predict() for every sample, so such calls share one segment."""
    try:
        job = describe_job()
        if bystanders:
            before_s = bystanders[-1].make_way(job)
            earlier_s = before_s if first == STARTUP else earlier_s
        recording = _start(job, sources, kept, first, earlier_s)
        if bystanders:
            bystanders[-1].follow(recording)
        return recording
    except Exception as error:
        give_up("recording", error)
        return None


def _start(job: Job, sources: Sequence[Source], kept: Kept, first: str, earlier_s: float) -> Recording:
    if job.stage == "fit":
        kept.clear()
        return Recording(job, probes_of(sources, job), first, earlier_s)
    key = _kind_of_call(job, sources)
    previous = kept.pop(key, None)
    if previous and previous.record.status.status == "completed":
        job.device = previous.job.device
        kept[key] = Recording(job, (), first, earlier_s, previous)
    else:
        kept[key] = Recording(job, probes_of(sources, job), first, earlier_s)
    if len(kept) > _KEPT_MOST:
        del kept[next(iter(kept))]
    return kept[key]


def probes_of(sources: Sequence[Source], job: Job) -> list[Probe]:
    """Also gives the job the device that a callback names."""
    probes: dict[str, Probe] = {}
    for source in sources:
        job.device = source.device or job.device
        for probe in source.probes():
            if probe.name not in probes or probes[probe.name].implied:
                probes[probe.name] = probe
    job.device.include(job.gpu_indices)
    return list(probes.values())


def _kind_of_call(job: Job, sources: Sequence[Source]) -> Hashable:
    # Only rank 0 knows the folder, and all ranks must decide alike.
    where = (os.environ.get("COF_RUN_DIR") or job.default_record, job.device.names) if job.ranks == 1 else ()
    return job.stage, job.settings["model"], job.device.kind, job.ranks, where, *map(type, sources)
