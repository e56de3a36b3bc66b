"""A CUDA device: its events and its allocator. Nothing here waits for the device."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch

from cofcallbacks.devices.base import Device
from cofcallbacks.devices.memory import MemoryReading

_HISTORY_ENTRIES_MOST = 100_000


class CudaEvents:
    def __init__(self, api: Any, index: int) -> None:
        self._api = api
        # Asked for once: torch builds a new stream object at every call, which costs more than the event.
        self._stream = api.current_stream(index)
        self.capturing: Callable[[], bool] = api.is_current_stream_capturing

    def create(self) -> Any:
        return self._api.Event(enable_timing=True)

    def record(self, event: Any) -> None:
        event.record(self._stream)


class CudaMemory:
    source = "cuda"

    def __init__(self, api: Any, index: int) -> None:
        self._api = api
        self._index = index
        self._process = psutil.Process()

    def read(self) -> MemoryReading:
        # One call for all figures: memory_allocated() and its siblings each flatten and sort the whole dict.
        stats = self._api.memory_stats_as_nested_dict(self._index)
        allocated = stats["allocated_bytes"]["all"]
        return MemoryReading(
            allocated["current"],
            stats["reserved_bytes"]["all"]["current"],
            self._process.memory_info().rss,
            allocated["peak"],
            stats["num_alloc_retries"],
        )

    def peak_bytes(self) -> int:
        return self.read().peak_bytes or 0

    def reset_peak(self) -> None:
        self._api.reset_peak_memory_stats(self._index)

    def limit_bytes(self) -> int:
        return int(self._api.get_device_properties(self._index).total_memory)

    # torch documents its allocation history, but under private names.
    def start_history(self) -> None:
        self._api.memory._record_memory_history(max_entries=_HISTORY_ENTRIES_MOST, stacks="python")

    def dump_history(self, path: Path) -> None:
        self._api.memory._dump_snapshot(str(path))

    def stop_history(self) -> None:
        self._api.memory._record_memory_history(enabled=None)


class CudaDevice(Device):
    """`api` is `torch.cuda`, or a simulation of it."""

    clock = "cuda"

    def __init__(self, index: int | None, api: Any = torch.cuda, now_s: Callable[[], float] = time.perf_counter):
        super().__init__(now_s, "cuda")
        self._api = api
        self._index: int = api.current_device() if index is None else index
        properties = api.get_device_properties(self._index)
        self.name = properties.name
        self.uuid = str(properties.uuid) if hasattr(properties, "uuid") else None

    def events(self) -> CudaEvents:
        return CudaEvents(self._api, self._index)

    def memory(self) -> CudaMemory:
        return CudaMemory(self._api, self._index)

    def read_later(self, count: Any) -> Any:
        # A non-blocking copy to the host lands in pinned memory, in stream order.
        return count.to("cpu", non_blocking=True) if count.device.index == self._index else None


def device_for(device: torch.device) -> Device:
    return CudaDevice(device.index) if device.type == "cuda" else Device(kind=device.type)
