"""CofComm's part: copies collectives out of torch's Flight Recorder before its ring overwrites them."""

import bisect
import os
import time
from typing import Any

import torch.distributed as dist

from cofcallbacks.errors import Unavailable
from cofcallbacks.probes import torch_private
from cofcallbacks.recording.flight_recorder import flight_records, payload_of
from cofcallbacks.recording.probe import Probe
from cofcallbacks.schema.facts import CommFacts
from cofcallbacks.schema.tables import CollectiveRow
from cofcallbacks.traces.collectives import bus_share, op_name

# A dump costs 30 ms however little is new, so the ring may fill to a third before the next.
_RING_SHARE_PER_DUMP = 1 / 3
_DEFAULT_RING_SIZE = 2000
_STEPS_PER_DUMP_MOST = 500


def _ring_size() -> int:
    """The second name is the older one, which torch still takes where the first is not set."""
    sizes = (os.environ.get(name, "") for name in ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"))
    return next((int(size) for size in sizes if size.isdecimal()), _DEFAULT_RING_SIZE)


def _duration_s(record: dict[str, Any]) -> float | None:
    duration_ms = record.get("duration_ms")
    return None if duration_ms is None else duration_ms / 1000


class CommProbe(Probe):
    name = "comm"
    wake_step: float = 0
    watching = True

    def __init__(self) -> None:
        self._next_ids: dict[str, int] = {}
        self._marks: list[tuple[int, int, str]] = []
        # Rows whose duration may still come, by ring and id. Each waits for one more dump, since some never retire.
        self._held: dict[tuple[str, int], CollectiveRow] = {}
        self._dumped_step: int | None = None
        self._interval_steps = 1
        self._seen = self._overflowed = 0

    def start(self) -> None:
        if not dist.is_available() or not dist.is_initialized():
            raise Unavailable("the run has no process group, and so no collectives")
        if not _ring_size():
            raise Unavailable("torch's Flight Recorder is switched off; set TORCH_FR_BUFFER_SIZE=2000")
        for ring, records in flight_records().items():
            self._next_ids[ring] = records[-1]["record_id"] + 1 if records else 0
        at = self.context.at
        self._marks = [(0, at.step_number, at.phase)]

    def boundary(self, ended: str, entering: str) -> None:
        self._marks.append((time.time_ns(), self.context.at.step_entered(entering), entering))

    def wake(self, step: int) -> None:
        new = self._drain(final=False)
        if self._dumped_step is not None:
            room = _RING_SHARE_PER_DUMP * _ring_size()
            fitting_steps = int(room * (step - self._dumped_step) / max(1, new))
            # Growing by steps, since the first steps need not be like the rest.
            self._interval_steps = max(1, min(fitting_steps, 8 * self._interval_steps, _STEPS_PER_DUMP_MOST))
        self._dumped_step, self.wake_step = step, step + self._interval_steps

    def finish(self, status: str) -> None:
        self._drain(final=True)
        if not self._seen and self.context.job.stage == "fit":
            raise Unavailable("torch's Flight Recorder held nothing; upgrade torch, or set TORCH_FR_BUFFER_SIZE=2000")

    def _drain(self, final: bool) -> int:
        """Write what is new, and say how much that was."""
        before, dumped_ns = self._seen + self._overflowed, time.time_ns()
        sizes: dict[str, int | None] = {}
        earlier, self._held = self._held, {}
        for ring, records in flight_records().items():
            for record in records:
                key = (ring, record["record_id"])
                if key in earlier:
                    earlier[key].duration_s = _duration_s(record)
                if record["record_id"] < self._next_ids[ring]:
                    continue
                self._seen += 1
                self._overflowed += record["record_id"] - self._next_ids[ring]
                self._next_ids[ring] = record["record_id"] + 1
                (earlier if record["retired"] or final else self._held)[key] = self._row(record, sizes)
        for row in earlier.values():
            self.context.out.add_row(row)
        del self._marks[: self._mark_at(dumped_ns)]
        if self._overflowed:
            self.context.out.publish(CommFacts(self._overflowed))
            reason = f"{self._overflowed} were overwritten before they were read; raise TORCH_FR_BUFFER_SIZE"
            self.context.out.lack("comm.overflow", reason)
        return self._seen + self._overflowed - before

    def _mark_at(self, time_ns: int) -> int:
        return max(0, bisect.bisect(self._marks, time_ns, key=lambda mark: mark[0]) - 1)

    def _row(self, record: dict[str, Any], sizes: dict[str, int | None]) -> CollectiveRow:
        _, step, phase = self._marks[self._mark_at(record["time_created_ns"])]
        group, op = record["process_group"][0], op_name(record["profiling_name"])
        if group not in sizes:
            sizes[group] = torch_private.group_size(group)
        dtype, size_bytes = payload_of(record)
        return CollectiveRow(
            step=step,
            start_s=record["time_created_ns"] / 1e9,
            phase=phase,
            op=op,
            dtype=dtype,
            group=group,
            bytes=size_bytes,
            group_size=sizes[group],
            bus_share=bus_share(op, sizes[group]),
            duration_s=_duration_s(record),
        )
