"""`cofmem`: the memory figures at a place in the code."""

import functools
import os

from torch.compiler import is_dynamo_compiling

from cofcallbacks.by_hand.names import printable
from cofcallbacks.by_hand.outlets import Outlets
from cofcallbacks.by_hand.writers import OF_THE_PROCESS, Writers
from cofcallbacks.devices.choice import available_vendor, vendor_of
from cofcallbacks.devices.host_memory import HostMemory
from cofcallbacks.devices.memory import MemoryReading
from cofcallbacks.probes.memory import MemoryProbe, memory_row
from cofcallbacks.recording.recording import under_way
from cofcallbacks.schema import GIB

_NAMES = ("MA", "MM", "MR")


@functools.cache
def _host_memory(pid: int) -> HostMemory:
    """By process, since a forked worker must not read its parent's figures."""
    return HostMemory()


def _read() -> tuple[str, MemoryReading]:
    probe = under_way[-1].probes.find(MemoryProbe) if under_way else None
    if probe:
        return probe.memory.source, probe.memory.read()
    if vendor := vendor_of(under_way[-1].job.tensor_kind) if under_way else available_vendor():
        return vendor.read_memory()
    memory = _host_memory(os.getpid())
    return memory.source, memory.read()


class CofMemory:
    def __init__(self, writers: Writers) -> None:
        self._outlets = Outlets("memory", writers)
        self._highest_bytes: dict[str, int] = {}

    def __call__(self, label: str = "") -> dict[str, float] | None:
        """MA, MM and MR in GiB. None inside compiled code, and with the writer None."""
        if is_dynamo_compiling() or not self._outlets.writers:
            return None
        source, reading = _read()
        mm_bytes = max(self._highest_bytes.get(source, 0), reading.ma_bytes, reading.peak_bytes or 0)
        if under_way:
            mm_bytes = self._record(str(label), source, reading, mm_bytes)
        self._highest_bytes[source] = mm_bytes
        figures = dict(zip(_NAMES, (reading.ma_bytes / GIB, mm_bytes / GIB, reading.mr_bytes / GIB), strict=True))
        line = f"{label} GPU Memory Report (GB): " + " | ".join(f"{name} = {gib:.2f}" for name, gib in figures.items())
        self._outlets.send(line, figures, {"label": label, **figures, "source": source})
        return figures

    def set_writer(self, writer: str | None, name: str | None = None) -> None:
        """As `coftimer.set_writer`. With None, `cofmem` does nothing."""
        self._outlets.choose(writer, name)

    def save(self, root_dir: str | os.PathLike[str] = ".") -> None:
        self._outlets.save(root_dir)

    def _record(self, label: str, source: str, reading: MemoryReading, mm_bytes: int) -> int:
        recording = under_way[-1]
        if probe := recording.probes.find(MemoryProbe):
            mm_bytes = probe.most_bytes(reading)
        row = memory_row(recording.timeline, recording.timeline.phase, source, reading, mm_bytes)
        row.label = printable(label)
        recording.record.add_row(row)
        recording.curves.window.latest[f"cof_memory/{label}/MA_gib"] = reading.ma_bytes / GIB
        return mm_bytes


cofmem = CofMemory(OF_THE_PROCESS)
