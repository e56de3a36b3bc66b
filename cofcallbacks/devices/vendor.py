"""What can be asked of one vendor's accelerators as a whole, before a device is chosen or where none is."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Protocol

from torch.nn import Module

from cofcallbacks.devices.base import Device
from cofcallbacks.devices.memory import MemoryReading


class Vendor(Protocol):
    """Only `device` and the profiler's calls may start the vendor's runtime. A context takes a device's memory."""

    # torch's name for the type of device.
    kind: str

    def is_available(self) -> bool: ...

    def count(self) -> int: ...

    def device(self, index: int | None) -> Device:
        """None is the current one."""

    def current(self) -> int | None:
        """None until the process has started the runtime."""

    def has_used(self, index: int) -> bool:
        """Whether this process has allocated memory there."""

    def indices_of(self, model: Module) -> list[int]:
        """Of the devices that it computes on. Empty where the machine has only one."""

    def wait_for(self, indices: Iterable[int]) -> None:
        """Until those of them that this process has used are idle."""

    def read_memory(self) -> tuple[str, MemoryReading]:
        """The source, and the figures of the current device."""

    def start_profiler(self) -> None:
        """Tell the vendor's profiler, if the process runs under it, to capture from now on."""

    def stop_profiler(self) -> None: ...

    def named_range(self, name: str) -> AbstractContextManager[object]: ...
