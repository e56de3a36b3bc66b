"""Byte counters of network ports. Each counts the whole port's traffic, whichever process caused it."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from cofcallbacks.devices import nvml
from cofcallbacks.devices.sensor import sysfs
from cofcallbacks.errors import Unavailable

_BYTES_PER_WORD = 4


class LinkReading(NamedTuple):
    link: str
    kind: str
    sent_bytes: int
    received_bytes: int


def _port_reading(port: Path) -> LinkReading:
    sent, received = (int((port / f"counters/port_{name}_data").read_text()) for name in ("xmit", "rcv"))
    kind = "roce" if (port / "link_layer").read_text().strip() == "Ethernet" else "infiniband"
    return LinkReading(f"{port.parents[1].name}/{port.name}", kind, sent * _BYTES_PER_WORD, received * _BYTES_PER_WORD)


class Links:
    def __init__(self) -> None:
        self._ports = sorted(sysfs().glob("class/infiniband/*/ports/*"))
        try:
            self._gpus = [nvml.gpu_at(index) for index in range(nvml.gpu_count())]
        except Unavailable:
            self._gpus = []

    def read(self) -> Iterator[LinkReading]:
        for name, counters in psutil.net_io_counters(pernic=True).items():
            yield LinkReading(name, "network", counters.bytes_sent, counters.bytes_recv)
        for port in self._ports:
            try:
                yield _port_reading(port)
            except (OSError, ValueError):  # A virtual function's files say `N/A (no PMA)`.
                continue
        for gpu in self._gpus:
            try:
                counts = gpu.nvlink_bytes()
            except Unavailable:
                continue
            if counts:
                yield LinkReading(gpu.device, "nvlink", *counts)
