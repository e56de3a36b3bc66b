"""Ranks agree on the record and the segment through the process group's store.

A collective would hang a job in which only some ranks carry our callbacks. The store cannot.
"""

import itertools
import json
import os
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from cofcallbacks.recording.job import Job
from cofcallbacks.store.paths import claim_segment, timed_record

_WAIT = timedelta(seconds=60)
_calls = itertools.count()


def _default_store() -> Any:
    return dist.distributed_c10d._get_default_store()  # Private: torch has no public way to the group's store.


def _claim(job: Job) -> tuple[Path, int]:
    place = os.environ.get("COF_RUN_DIR") or job.default_record
    # Rows are appended, which an object store cannot do.
    record = (timed_record() if "://" in place else Path(place)).absolute()
    return record, claim_segment(record)


def agree_on_segment(job: Job) -> tuple[Path, int] | None:
    """None on the other ranks where rank 0 could not make the folder, and has said so."""
    if job.ranks == 1:
        return _claim(job)
    store = _default_store()
    key = f"cofcallbacks/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_calls)}"
    if job.rank != 0:
        store.wait([key], _WAIT)
        answer = json.loads(store.get(key))
        return (Path(answer[0]), answer[1]) if answer else None
    claimed = None
    try:
        claimed = _claim(job)
    finally:
        store.set(key, json.dumps(claimed, default=str))
    return claimed
