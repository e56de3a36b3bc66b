"""What recording needs from the hardware that a rank trains on. The base class is the host itself."""

import time
from collections.abc import Callable
from typing import Any, Protocol

from cofcallbacks.devices.host_memory import HostMemory
from cofcallbacks.devices.memory import Memory


class Events(Protocol):
    """Timing events on the training stream. An event has torch's `query`, `synchronize` and `elapsed_time`."""

    def create(self) -> Any: ...

    def record(self, event: Any) -> None: ...

    def capturing(self) -> bool:
        """Whether a graph is being captured, during which events may be neither recorded nor queried."""


class Device:
    """Pass a subclass to any callback as `device=` to record against another clock or a simulated GPU."""

    clock = "host"
    name = "cpu"
    uuid: str | None = None

    def __init__(self, now_s: Callable[[], float] = time.perf_counter, kind: str = "cpu") -> None:
        self.now_s = now_s
        self.kind = kind

    @property
    def names(self) -> tuple[str, ...]:
        """Of each device that this process trains on. DataParallel and a `device_map` use several."""
        return (self.name,)

    def events(self) -> Events | None:
        return None

    def memory(self) -> Memory:
        return HostMemory()

    def read_later(self, count: Any) -> Any:
        """A host tensor that will hold `count` once the next event is done; None if that would take a wait."""
        return None
