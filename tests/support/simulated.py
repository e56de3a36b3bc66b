"""A clock that moves only when told, and GPUs that lag behind it."""

import struct
import threading
from collections import deque
from contextlib import contextmanager
from types import SimpleNamespace

from cofcallbacks.by_hand.timers import CofTimers
from cofcallbacks.by_hand.writers import Writers
from cofcallbacks.devices.base import Device
from cofcallbacks.devices.cuda import Cuda, CudaDevice


class Clock:
    def __init__(self):
        self.now_s = 1000.0

    def __call__(self):
        return self.now_s

    def sleep(self, seconds):
        self.now_s += seconds

    def device(self):
        return Device(self)


class Stream:
    """Runs its work in order. Its launch queue blocks the host when it is full."""

    def __init__(self, card):
        self.card, self.queue, self.free_s = card, deque(), 0.0

    def launch(self, device_s, host_s=0.0):
        """Enqueue work, which takes the host `host_s`. The device begins on it as soon as the first of it arrives."""
        queue, clock = self.queue, self.card.clock
        self.card.has_context = True
        while queue and queue[0] <= clock():
            queue.popleft()
        if len(queue) >= self.card.queue_size:
            clock.now_s = queue.popleft()
        self.free_s = max(max(self.free_s, clock()) + device_s, clock() + host_s)
        clock.sleep(host_s)
        queue.append(self.free_s)
        return self.free_s


class Event:
    """Follows the rules of torch.cuda.Event."""

    def __init__(self, gpu, enable_timing):
        self.gpu, self.timed, self.done_s, self.card = gpu, enable_timing, None, None
        gpu.events_made += 1

    def record(self, stream=None):
        self.gpu.check_use()
        stream = stream or self.gpu.current_stream()
        if self.card not in (None, stream.card):
            raise RuntimeError("the event's device does not match the stream's")
        self.card, self.done_s = stream.card, stream.launch(0.0)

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
        if self.card is not end.card:
            raise RuntimeError("CUDA error: invalid resource handle")
        elapsed_ms = (end.done_s - self.done_s) * 1000 * self.gpu.drift
        return struct.unpack("f", struct.pack("f", elapsed_ms))[0]


class Gpu:
    """One card. It also stands in for `torch.cuda`, in which it is device 0 and `others` follow it."""

    def __init__(
        self, queue_size=1024, name="NVIDIA H100 80GB HBM3", uuid="aaaa", clock=None, total_bytes=80 * 2**30, others=()
    ):
        self.clock, self.queue_size = clock or Clock(), queue_size
        self.properties = SimpleNamespace(name=name, uuid=uuid, total_memory=total_bytes)
        self.cards, self.index = [self, *others], 0
        for card in others:
            card.clock = self.clock
        self.streams = [Stream(self)]
        self.current = self.streams[0]
        self.thread, self.relaxed = threading.get_ident(), set()
        self.drift, self.backend = 1.0, "native"
        self.events_made = self.waits = self.resets = self.retries = 0
        self.allocated = self.peak = self.reserved = 0
        self.capturing = self.hung = self.has_context = False
        self.history = []
        self.memory = SimpleNamespace(_record_memory_history=self._keep_history, _snapshot=lambda: {"segments": [{}]})

    def device(self):
        return CudaDevice(self.index, self, self.clock)

    def timer(self, name):
        return CofTimers(Writers(), [Cuda(self)], self.clock)(name, cuda_timer=True)

    def launch(self, device_s, host_s=0.0):
        return self.current_stream().launch(device_s, host_s)

    def allocate(self, size_bytes):
        self.has_context = True
        self.allocated += size_bytes
        self.peak, self.reserved = max(self.peak, self.allocated), max(self.reserved, self.allocated)

    def check_use(self):
        if threading.get_ident() in self.relaxed:
            return
        assert threading.get_ident() == self.thread, "an event was touched from another thread"
        assert not self.capturing, "an event was touched during a graph capture"

    def _keep_history(self, **options):
        if self.backend != "native":
            raise RuntimeError(f"{self.backend} does not yet support recordHistory")
        self.history.append(options)

    def cuThreadExchangeStreamCaptureMode(self, mode):
        if mode._obj.value == 2:
            self.relaxed.add(threading.get_ident())
        return 0

    def Event(self, enable_timing=False):
        return Event(self, enable_timing)

    def Stream(self):
        card = self.cards[self.index]
        card.streams.append(Stream(card))
        return card.streams[-1]

    def set_stream(self, stream):
        stream.card.current = stream

    @contextmanager
    def stream(self, stream):
        before, stream.card.current = stream.card.current, stream
        yield
        stream.card.current = before

    def current_stream(self, index=None):
        return self.cards[self.index if index is None else index].current

    def synchronize(self, index=None):
        card = self.cards[self.index if index is None else index]
        card.has_context = True
        self.clock.now_s = max(self.clock(), *(stream.free_s for stream in card.streams))

    def is_available(self):
        return True

    def device_count(self):
        return len(self.cards)

    def is_initialized(self):
        return any(card.has_context for card in self.cards)

    def current_device(self):
        return self.index

    def set_device(self, index):
        self.index = index

    def is_current_stream_capturing(self):
        return self.capturing

    def get_allocator_backend(self):
        return self.backend

    def get_device_properties(self, index):
        return self.cards[index].properties

    def empty_cache(self):
        for card in self.cards:
            card.reserved = card.allocated

    def reset_peak_memory_stats(self, index=0):
        self.resets += 1
        self.cards[index].peak = self.cards[index].allocated

    def memory_allocated(self, index=0):
        return self.cards[index].allocated

    def max_memory_allocated(self, index=0):
        return self.cards[index].peak

    def memory_reserved(self, index=0):
        return self.cards[index].reserved

    def memory_stats_as_nested_dict(self, index):
        card = self.cards[index]
        return {
            "allocated_bytes": {"all": {"current": card.allocated, "peak": card.peak}},
            "reserved_bytes": {"all": {"current": card.reserved}},
            "num_alloc_retries": card.retries,
        }
