"""CUDA devices: their events, their allocator and their sensors. Nothing here waits for a device."""

import ctypes
import os
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, cast

import psutil
import torch

from cofcallbacks.devices.base import Device, Event
from cofcallbacks.devices.memory import MemoryReading
from cofcallbacks.devices.sensor import Sensor
from cofcallbacks.errors import Unavailable
from cofcallbacks.schema.facts import GpuPeak

if TYPE_CHECKING:
    from cofcallbacks.devices.nvml import Gpu

KIND = "cuda"
_AMPERE = 8
_CAPTURE_RELAXED = 2
_HISTORY_ENTRIES_MOST = 100_000


class _Properties(Protocol):
    name: str
    total_memory: int


class _History(Protocol):
    def _record_memory_history(self, **options: object) -> None: ...
    def _snapshot(self) -> object: ...


class Api(Protocol):
    """The part of `torch.cuda` that a simulation must have too."""

    memory: _History

    def is_available(self) -> bool: ...
    def is_initialized(self) -> bool: ...
    def device_count(self) -> int: ...
    def current_device(self) -> int: ...
    def get_device_properties(self, index: int, /) -> _Properties: ...
    def synchronize(self, index: int, /) -> None: ...
    def current_stream(self, index: int, /) -> object: ...
    def is_current_stream_capturing(self) -> bool: ...
    def Event(self, *, enable_timing: bool) -> Event: ...
    def memory_stats_as_nested_dict(self, index: int, /) -> Mapping[str, Any]: ...
    def reset_peak_memory_stats(self, index: int, /) -> None: ...
    def get_allocator_backend(self) -> str: ...


_REAL = cast(Api, torch.cuda)


def _stream_teller(api: Api) -> Callable[[int], object]:
    """Gives something that stands for a device's current stream."""
    # Private. The public call builds a new stream object each time, which costs more than an event.
    return torch._C._cuda_getCurrentRawStream if api is _REAL else api.current_stream


class CudaEvents:
    def __init__(self, api: Api, index: int) -> None:
        self._api, self._index = api, index
        self._current = _stream_teller(api)
        self._stream, self._stream_id = api.current_stream(index), self._current(index)
        self.capturing: Callable[[], bool] = api.is_current_stream_capturing

    def create(self) -> Event:
        return self._api.Event(enable_timing=True)

    def record(self, event: Event) -> bool:
        stream_id = self._current(self._index)
        is_same = stream_id == self._stream_id
        if not is_same:
            self._stream, self._stream_id = self._api.current_stream(self._index), stream_id
        event.record(self._stream)
        return is_same

    def admit_thread(self) -> None:
        # As NCCL's watchdog does. torch has no Python name for it.
        driver = self._api if self._api is not _REAL else ctypes.CDLL("libcuda.so.1")
        if code := cast(Any, driver).cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_CAPTURE_RELAXED))):
            raise Unavailable(f"the driver refused a thread's capture mode, with error {code}")


class CudaMemory:
    source = "cuda"

    def __init__(self, api: Api, properties: Mapping[int, _Properties]) -> None:
        """`properties`: torch's, by index. More devices may join them later."""
        self._api = api
        self._properties = properties
        self._process = psutil.Process()

    def read(self) -> MemoryReading:
        allocated_bytes = reserved_bytes = retries = 0
        peaks = []
        for index, properties in self._properties.items():
            # One call for all figures: memory_allocated() and its siblings each flatten and sort the whole dict.
            stats = self._api.memory_stats_as_nested_dict(index)
            allocated_bytes += stats["allocated_bytes"]["all"]["current"]
            reserved_bytes += stats["reserved_bytes"]["all"]["current"]
            retries += stats["num_alloc_retries"]
            peaks.append(GpuPeak(index, stats["allocated_bytes"]["all"]["peak"], properties.total_memory))
        rss_bytes, peak_bytes = self._process.memory_info().rss, sum(peak.peak_bytes for peak in peaks)
        return MemoryReading(allocated_bytes, reserved_bytes, rss_bytes, peak_bytes, retries, tuple(peaks))

    def peak_bytes(self) -> int:
        return self.read().peak_bytes or 0

    def reset_peak(self) -> None:
        for index in self._properties:
            self._api.reset_peak_memory_stats(index)

    def limit_bytes(self) -> int:
        return sum(properties.total_memory for properties in self._properties.values())

    # torch documents its allocation history, but under private names.
    def start_history(self) -> None:
        if (backend := self._api.get_allocator_backend()) != "native":
            raise Unavailable(f"the {backend} allocator keeps no history")
        self._api.memory._record_memory_history(max_entries=_HISTORY_ENTRIES_MOST, stacks="python")

    def snapshot(self) -> object:
        return self._api.memory._snapshot()

    def stop_history(self) -> None:
        self._api.memory._record_memory_history(enabled=None)


class CudaDevice(Device):
    """`api` is `torch.cuda`, or a simulation of it. The first of several devices gives the clock."""

    clock = "cuda"

    def __init__(self, index: int | None, api: Api = _REAL, now_s: Callable[[], float] = time.perf_counter):
        super().__init__(now_s, KIND)
        self.profiler_activity = "CUDA" if api is _REAL else None
        self._api = api
        self._index: int = api.current_device() if index is None else index
        self._properties = {self._index: api.get_device_properties(self._index)}
        self.name = self._properties[self._index].name

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(properties.name for properties in self._properties.values())

    def include(self, indices: Iterable[int]) -> None:
        self._properties |= {index: self._api.get_device_properties(index) for index in indices}

    def sensors(self) -> list[Sensor]:
        return [gpu.open_energy() for gpu in self.shared()]

    def shared(self) -> "list[Gpu]":
        from cofcallbacks.devices import nvml

        if torch.version.hip:
            raise Unavailable("only NVIDIA's GPUs have a sensor here, and this torch is built for AMD's")
        uuids = [getattr(properties, "uuid", None) for properties in list(self._properties.values())]
        return [nvml.gpu_with(None if uuid is None else str(uuid)) for uuid in uuids]

    def settings(self) -> dict[str, bool]:
        matmul = torch.backends.cuda.matmul
        # Since torch 2.9, asking by the old name raises in a script that has used the new one.
        precision = getattr(matmul, "fp32_precision", None)
        return {
            "tf32": bool(matmul.allow_tf32) if precision is None else precision == "tf32",
            "CUDA_LAUNCH_BLOCKING": os.environ.get("CUDA_LAUNCH_BLOCKING") == "1",
        }

    def has_tf32_and_bf16(self) -> bool | None:
        major = getattr(self._properties[self._index], "major", None)
        return None if major is None or torch.version.hip else bool(major >= _AMPERE)

    def cache_emptier(self) -> tuple[object, str] | None:
        # Private. A script that has imported `empty_cache` by name gets there too.
        return (torch._C, "_cuda_emptyCache") if self._api is _REAL else (self._api, "empty_cache")

    def events(self) -> CudaEvents:
        return CudaEvents(self._api, self._index)

    def memory(self) -> CudaMemory:
        return CudaMemory(self._api, self._properties)

    def begin_range(self, name: str) -> Callable[[], None]:
        """Start and end, not push and pop, since phases do not nest with the user's ranges."""
        return partial(torch.cuda.nvtx.range_end, torch.cuda.nvtx.range_start(name))

    def read_later(self, count: torch.Tensor) -> torch.Tensor | None:
        # A non-blocking copy to the host lands in pinned memory, in stream order.
        return count.to("cpu", non_blocking=True) if count.device.index == self._index else None


class Cuda:
    """The `Vendor`. `api` is `torch.cuda`, or a simulation of it."""

    kind = KIND

    def __init__(self, api: Api = _REAL) -> None:
        self._api = api

    def is_available(self) -> bool:
        return self._api.is_available()

    def count(self) -> int:
        return self._api.device_count()

    def device(self, index: int | None) -> CudaDevice:
        return CudaDevice(index, self._api)

    def current(self) -> int | None:
        return self._api.current_device() if self._api.is_initialized() else None

    def has_used(self, index: int) -> bool:
        # The allocator's own books, which it reads without the driver. The peak outlasts `empty_cache`.
        stats = self._api.memory_stats_as_nested_dict(index) if self._api.is_initialized() else None
        return bool(stats and (stats["reserved_bytes"]["all"]["current"] or stats["allocated_bytes"]["all"]["peak"]))

    def indices_of(self, model: torch.nn.Module) -> list[int]:
        if self.count() < 2:
            return []
        copied_to = (i for part in model.modules() if isinstance(part, torch.nn.DataParallel) for i in part.device_ids)
        holding = (weights.device.index for weights in model.parameters() if weights.device.type == KIND)
        return sorted({*copied_to, *holding})

    def wait_for(self, indices: Iterable[int]) -> None:
        for index in filter(self.has_used, indices):
            self._api.synchronize(index)

    def read_memory(self) -> tuple[str, MemoryReading]:
        if not self._api.is_initialized():
            return CudaMemory.source, MemoryReading(0, 0, 0, 0)  # True, and it creates no context.
        return CudaMemory.source, self.device(None).memory().read()

    def start_profiler(self) -> None:
        torch.cuda.profiler.start()

    def stop_profiler(self) -> None:
        torch.cuda.profiler.stop()

    def named_range(self, name: str) -> AbstractContextManager[object]:
        marked: AbstractContextManager[object] = torch.cuda.nvtx.range(name)
        return marked
