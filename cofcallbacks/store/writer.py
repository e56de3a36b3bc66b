"""Writes one rank's files from a thread of its own, so that a slow disk never holds up a step."""

import json
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from cofcallbacks.errors import give_up
from cofcallbacks.store.paths import STATUS, table_file, write_json

FLUSH_INTERVAL_S = 0.5
_CLOSE_TIMEOUT_S = 10.0
# Rows wait in memory while the disk hangs. Past this many, the record gives way to the training.
_BACKLOG_ROWS_MOST = 500_000

# A row, or a function that gives it as a line of JSON.
Row = dict[str, Any] | Callable[[], str]

_encode = json.JSONEncoder(separators=(",", ":")).encode


def append_rows(part: Path, table: str, rows: Iterable[Row]) -> None:
    # One write: each gives up the GIL, and getting it back from the training thread costs both.
    text = "".join([_encode(row) + "\n" if isinstance(row, dict) else row() for row in rows])
    with table_file(part, table).open("a", encoding="utf-8") as file:
        file.write(text)


class RecordWriter:
    """`status` is asked for the rank's state at every flush, so that a killed run still says where it was."""

    def __init__(self, part: Path, status: Callable[[], dict[str, Any]]) -> None:
        self.failure: str | None = None
        self._part = part
        self._status = status
        self._rows: deque[tuple[str, Row]] = deque()
        self._closing = threading.Event()
        self._raised: Exception | None = None
        self._thread = threading.Thread(target=self._run, name="cof-writer", daemon=True)
        self._thread.start()

    def add(self, table: str, row: Row) -> None:
        if self.failure is None:
            self._rows.append((table, row))
            if len(self._rows) > _BACKLOG_ROWS_MOST:
                self.fail(TimeoutError(f"the disk under {self._part} does not keep up"))

    def close(self) -> None:
        self._closing.set()
        self._thread.join(_CLOSE_TIMEOUT_S)
        if self._thread.is_alive():
            self.fail(TimeoutError(f"the disk under {self._part} does not answer"))
        if self._raised:
            raise self._raised

    def _run(self) -> None:
        last_round = False
        while not last_round:
            last_round = self._closing.is_set()
            due = time.monotonic() + FLUSH_INTERVAL_S
            # Taken before the rows, so that a rank which reads as finished has all its rows on disk.
            status = self._status()
            try:
                self._part.mkdir(parents=True, exist_ok=True)
                self._flush_rows()
            except Exception as error:
                self.fail(error)
            try:
                write_json(self._part / STATUS, {**status, "record_failure": self.failure})
            except Exception as error:
                self.fail(error)
            self._closing.wait(due - time.monotonic())

    def _flush_rows(self) -> None:
        tables: dict[str, list[Row]] = defaultdict(list)
        for _ in range(len(self._rows)):
            table, row = self._rows.popleft()
            tables[table].append(row)
        if self.failure is None:  # Nothing may follow a line that a full disk has torn.
            for table, rows in tables.items():
                append_rows(self._part, table, rows)

    def fail(self, error: Exception) -> None:
        if self.failure is not None:
            return
        self.failure = "switched off"
        try:
            self.failure = give_up("the run record", error)
        except Exception:  # COF_STRICT: close() raises it on the training thread.
            self._raised = error
