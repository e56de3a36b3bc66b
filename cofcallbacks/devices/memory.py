"""What a memory reader offers, on a GPU or on the host."""

from typing import NamedTuple, Protocol

from cofcallbacks.schema.facts import GpuPeak


class MemoryReading(NamedTuple):
    ma_bytes: int
    mr_bytes: int
    rss_bytes: int
    # The allocator's own peak since anybody last reset it; None where it keeps none.
    peak_bytes: int | None = None
    retries: int | None = None
    # The figures above are sums over these.
    devices: tuple[GpuPeak, ...] = ()


class Memory(Protocol):
    source: str

    def read(self) -> MemoryReading: ...

    def peak_bytes(self) -> int:
        """The process's peak: allocated on a GPU, resident on the host."""

    def reset_peak(self) -> None: ...

    def limit_bytes(self) -> int: ...

    def start_history(self) -> None:
        """Keep the latest allocations, for `snapshot`. Raises Unavailable where the allocator cannot."""

    def snapshot(self) -> object:
        return None

    def stop_history(self) -> None:
        return None
