"""Turns the ports' counters into a row for each link and window."""

import platform
import time
from pathlib import Path

from cofcallbacks.devices.links import LinkReading, Links
from cofcallbacks.schema.tables import LinkRow
from cofcallbacks.store.writer import append_rows

_WINDOW_S = 1.0


class LinkLog:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._links = Links()
        self._last: dict[str, tuple[float, LinkReading]] = {}
        self._due_s = 0.0
        self.poll()

    def poll(self, final: bool = False) -> None:
        now_s = time.time()
        if now_s < self._due_s and not final:
            return
        self._due_s = now_s + _WINDOW_S
        rows = []
        for reading in self._links.read():
            start_s, before = self._last.get(reading.link, (now_s, reading))
            self._last[reading.link] = (now_s, reading)
            sent, received = reading.sent_bytes - before.sent_bytes, reading.received_bytes - before.received_bytes
            if sent or received:
                row = LinkRow(reading.link, reading.kind, "whole port", platform.node(), None, start_s, now_s - start_s)
                if sent >= 0 and received >= 0:  # Otherwise its counters were reset.
                    row.sent_bytes, row.received_bytes = sent, received
                rows.append(row)
        if rows:
            append_rows(self._folder, LinkRow.table, rows)
