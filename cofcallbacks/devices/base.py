"""What recording needs from the hardware that a rank trains on. The base class is the host itself."""

import time
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from cofcallbacks.devices.host_memory import HostMemory
from cofcallbacks.devices.memory import Memory
from cofcallbacks.devices.sensor import Sensor
from cofcallbacks.errors import Unavailable


class Events(Protocol):
    """Timing events on the training stream. An event has torch's `query`, `synchronize` and `elapsed_time`."""

    def create(self) -> Any: ...

    def record(self, event: Any) -> bool:
        """On the current stream. Says whether that is the stream of the event before."""

    def capturing(self) -> bool:
        """Whether a graph is being captured, during which events may be neither recorded nor queried."""


class Device:
    """Pass a subclass to any callback as `device=` to record against another clock or a simulated GPU."""

    clock = "host"
    name = "cpu"

    def __init__(self, now_s: Callable[[], float] = time.perf_counter, kind: str = "cpu") -> None:
        self.now_s = now_s
        self.kind = kind

    @property
    def names(self) -> tuple[str, ...]:
        """Of each device that this process trains on. DataParallel and a `device_map` use several."""
        return (self.name,)

    def include(self, indices: Iterable[int]) -> None:
        """The process trains on these devices of the same kind too."""

    def sensors(self) -> list[Sensor]:
        """Of the accelerators in use, opened. The host's own are not among them."""
        if self.kind != "cpu":
            raise Unavailable(f"there is no sensor for {self.kind} devices")
        return []

    def events(self) -> Events | None:
        return None

    def memory(self) -> Memory:
        return HostMemory()

    def read_later(self, count: Any) -> Any:
        """A host tensor that will hold `count` once the next event is done; None if that would take a wait."""
        return None
