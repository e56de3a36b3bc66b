"""Ranks agree on the record and the segment through the process group's store.

A collective would hang a job in which only some ranks carry our callbacks. The store cannot, and it is asked from the
writer's thread, so no rank's training waits for rank 0.
"""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

import torch.distributed as dist

from cofcallbacks.recording.job import Job
from cofcallbacks.store.paths import claim_segment, timed_record
from cofcallbacks.store.writer import Place

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store


def _default_store() -> "Store":
    return dist.distributed_c10d._get_default_store()  # Private: torch has no public way to the group's store.


class Rendezvous:
    def __init__(self, job: Job) -> None:
        wanted = os.environ.get("COF_RUN_DIR") or job.default_record
        # Rows are appended, which an object store cannot do.
        self._record = (timed_record() if "://" in wanted else Path(wanted)).absolute()
        self._rank = job.rank
        self._segment: int | None = None
        self._store = _default_store() if job.ranks > 1 else None
        self._prefix = f"cofcallbacks/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{job.framework}"
        self._key = ""

    def locate(self) -> Place | None:
        """None while rank 0 has not named the place."""
        store = self._store
        if store and not self._key:
            # Each rank counts its own recordings, and so finds the one of rank 0 that goes with this one.
            self._key = f"{self._prefix}/{store.add(f'{self._prefix}/rank-{self._rank}', 1)}"
        if self._rank == 0:
            self._segment = self._segment or claim_segment(self._record)
            if store:
                store.set(self._key, json.dumps([str(self._record), self._segment]))
        # Not `wait`, which would hold the connection that the training thread needs too.
        elif store and store.check([self._key]):
            record, self._segment = json.loads(store.get(self._key))
            self._record = Path(record)
        if self._segment is None:
            return None
        self._store = None  # Holding it would keep its port open after the group is destroyed.
        return Place(self._record, self._segment, self._rank)
