"""The page of a record that may be growing, at once however long the record is."""

import threading
from collections.abc import Hashable
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path

from cofcallbacks.analysis.following import Following
from cofcallbacks.analysis.live import liveness
from cofcallbacks.report.page import Page
from cofcallbacks.report.run_page import run_page
from cofcallbacks.schema import MIB
from cofcallbacks.store.run_name import SegmentChoice

# Up to this size of its tables, a record's page is always the current one.
_CURRENT_BYTES_MOST = 4 * MIB
_PATIENCE_S = 0.03


class LatestPage:
    """A new page is made only when someone asks and something has changed. Until it is there, the last one is given."""

    def __init__(self, record: Path, segment: SegmentChoice) -> None:
        self._record, self._segment = record, segment
        self._following = Following(record)
        self._asking = threading.Lock()
        self._state: Hashable = None
        self._is_short = True
        self._last: Future[Page] = Future()
        self._last.set_result(self._current())
        self._next = self._last

    def __call__(self) -> Page:
        with self._asking:
            if self._next.done():
                self._last, self._next = self._next, Future()
                # No daemon: one that is inside DuckDB when Python exits aborts the process.
                threading.Thread(target=self._make, args=(self._next,), name="cof-page", daemon=False).start()
            wait([self._next], None if self._is_short else _PATIENCE_S)
            return (self._next if self._next.done() else self._last).result()

    def _make(self, page: Future[Page]) -> None:
        try:
            page.set_result(self._current())
        except Exception as error:
            self._state = None
            page.set_exception(error)

    def _current(self) -> Page:
        files = {}
        for file in self._record.glob("segment-*/**/*.json*"):
            with suppress(OSError):  # It has just been replaced.
                files[file] = file.stat()
        self._is_short = sum(each.st_size for each in files.values()) <= _CURRENT_BYTES_MOST
        run = self._following.run(self._segment)
        # A job dies without a change to any file.
        live, now = liveness(run.rows.segment)
        versions = frozenset((file, each.st_ino, each.st_size, each.st_mtime_ns) for file, each in files.items())
        state = versions, live, tuple(each["state"] for each in now)
        if state == self._state and not self._is_short:
            return self._last.result()
        page, self._state = run_page(run), state
        return page
