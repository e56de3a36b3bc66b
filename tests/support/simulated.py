"""A clock that moves only when told, and a GPU that lags behind it."""

import struct
import threading
from collections import deque
from types import SimpleNamespace

from cofcallbacks.devices.base import Device
from cofcallbacks.devices.cuda import CudaDevice


class Clock:
    def __init__(self):
        self.now_s = 1000.0

    def __call__(self):
        return self.now_s

    def sleep(self, seconds):
        self.now_s += seconds

    def device(self):
        return Device(self)


class Event:
    """Follows the rules of torch.cuda.Event."""

    def __init__(self, gpu, enable_timing):
        self.gpu, self.timed, self.done_s = gpu, enable_timing, None
        gpu.events_made += 1

    def record(self, stream=None):
        self.gpu.check_use()
        self.done_s = self.gpu.launch(0.0)

    def query(self):
        self.gpu.check_use()
        return self.done_s is None or (not self.gpu.hung and self.done_s <= self.gpu.clock())

    def synchronize(self):
        self.gpu.waits += 1
        self.gpu.clock.now_s = max(self.gpu.clock(), self.done_s)

    def elapsed_time(self, end):
        if not (self.timed and end.timed) or None in (self.done_s, end.done_s):
            raise ValueError("both events must be recorded, with timing")
        if not (self.query() and end.query()):
            raise RuntimeError("both events must be completed")
        elapsed_ms = (end.done_s - self.done_s) * 1000 * self.gpu.drift
        return struct.unpack("f", struct.pack("f", elapsed_ms))[0]


class Gpu:
    """Stands in for `torch.cuda`: one stream, with a launch queue that blocks the host when it is full."""

    def __init__(self, queue_size=1024, name="NVIDIA H100 80GB HBM3", uuid="aaaa", clock=None, total_bytes=80 * 2**30):
        self.clock, self.queue_size, self.queue = clock or Clock(), queue_size, deque()
        self.properties = SimpleNamespace(name=name, uuid=uuid, total_memory=total_bytes)
        self.thread = threading.get_ident()
        self.free_s, self.drift = 0.0, 1.0
        self.events_made = self.waits = self.resets = self.retries = 0
        self.allocated = self.peak = self.reserved = 0
        self.capturing = self.hung = False
        self.history = []
        self.memory = SimpleNamespace(
            _record_memory_history=lambda **options: self.history.append(options),
            _dump_snapshot=lambda path: open(path, "w").close(),  # noqa: PTH123
        )

    def device(self):
        return CudaDevice(0, self, self.clock)

    def launch(self, device_s, host_s=0.0):
        """Enqueue work, which takes the host `host_s`. The device begins on it as soon as the first of it arrives."""
        queue, clock = self.queue, self.clock
        while queue and queue[0] <= clock():
            queue.popleft()
        if len(queue) >= self.queue_size:
            clock.now_s = queue.popleft()
        self.free_s = max(max(self.free_s, clock()) + device_s, clock() + host_s)
        clock.sleep(host_s)
        queue.append(self.free_s)
        return self.free_s

    def allocate(self, size_bytes):
        self.allocated += size_bytes
        self.peak, self.reserved = max(self.peak, self.allocated), max(self.reserved, self.allocated)

    def check_use(self):
        assert threading.get_ident() == self.thread, "an event was touched from another thread"
        assert not self.capturing, "an event was touched during a graph capture"

    def Event(self, enable_timing=False):
        return Event(self, enable_timing)

    def current_stream(self, index):
        return "stream"

    def is_current_stream_capturing(self):
        return self.capturing

    def get_device_properties(self, index):
        return self.properties

    def reset_peak_memory_stats(self, index=0):
        self.resets += 1
        self.peak = self.allocated

    def memory_stats_as_nested_dict(self, index):
        return {
            "allocated_bytes": {"all": {"current": self.allocated, "peak": self.peak}},
            "reserved_bytes": {"all": {"current": self.reserved}},
            "num_alloc_retries": self.retries,
        }
