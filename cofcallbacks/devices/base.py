"""What recording needs from the hardware that a rank trains on. The base class is the host itself."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Protocol

from cofcallbacks.devices.host_memory import HostMemory
from cofcallbacks.devices.memory import Memory
from cofcallbacks.devices.sensor import Sensor, Shared
from cofcallbacks.errors import Unavailable

if TYPE_CHECKING:
    from torch import Tensor


class Event(Protocol):
    """As torch has them, for every vendor."""

    def record(self, stream: object, /) -> None: ...

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...

    def elapsed_time(self, end: "Event", /) -> float:
        """In milliseconds. Both must be done."""


class Events(Protocol):
    """Timing events on the training stream."""

    def create(self) -> Event: ...

    def record(self, event: Event) -> bool:
        """On the current stream. Says whether that is the stream of the event before."""

    def capturing(self) -> bool:
        """Whether a graph is being captured, during which events may be neither recorded nor queried."""

    def admit_thread(self) -> None:
        """From now on, the calling thread's queries do no harm to a graph that another is capturing."""


class PeakOwner:
    """The first recording owns the peak of memory that it finds. A later one must pass it."""

    _is_taken = False

    def take(self) -> bool:
        was_free, self._is_taken = not self._is_taken, True
        return was_free

    def give_back(self) -> None:
        self._is_taken = False


class Device:
    """Pass a subclass to any callback as `device=` to record against another clock or a simulated GPU."""

    clock = "host"
    name = "cpu"
    # The ProfilerActivity that traces its kernels.
    profiler_activity: str | None = None

    def __init__(self, now_s: Callable[[], float] = time.perf_counter, kind: str = "cpu") -> None:
        self.now_s = now_s
        self.kind = kind
        self.peak_owner = PeakOwner()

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

    def shared(self) -> Sequence[Shared]:
        """The accelerators in use, to ask who else is on them."""
        return []

    def settings(self) -> dict[str, bool]:
        """The vendor's switches that bear on speed, as they stand now."""
        return {}

    def has_tf32_and_bf16(self) -> bool | None:
        """Whether it has units for them. None where that is not known."""
        return None

    def cache_emptier(self) -> tuple[object, str] | None:
        """The owner and the name of the function through which its allocator's cache is emptied."""
        return None

    def events(self) -> Events | None:
        return None

    def memory(self) -> Memory:
        if self.kind != "cpu":
            raise Unavailable(f"memory is read on CUDA and on the CPU, not on {self.kind}")
        return HostMemory()

    def begin_range(self, name: str) -> Callable[[], None]:
        """Name a stretch of time to the vendor's profiler. Returns the way to end it."""
        raise Unavailable("the run uses no CUDA device, so its phases get no NVTX ranges")

    def read_later(self, count: "Tensor") -> "Tensor | None":
        """A host tensor that will hold `count` once the next event is done; None if that would take a wait."""
        return None
