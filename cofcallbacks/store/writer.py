"""All of a rank's disk access, on a thread of its own. A slow disk never holds up a step, and a bad one is outlived."""

import atexit
import os
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from cofcallbacks.errors import describe, is_strict, log
from cofcallbacks.schema import MIB
from cofcallbacks.schema.status import Manifest, RankStatus
from cofcallbacks.schema.tables import Row
from cofcallbacks.store import paths

_FLUSH_INTERVAL_S = 0.5
# A flush is some ten calls, and a job's ranks share one file system. Past this many ranks, each flushes less often.
RANKS_AT_FULL_RATE = 16
_OPEN_WAIT_S = 1.0
_CLOSE_WAIT_S = 10.0
_CLOSING_TRIES = 3
_RETRY_S = 0.1
# Rows wait in memory while the disk hangs, or as text while it refuses them. Past these, new rows are dropped.
_BACKLOG_ROWS_MOST = 100_000
_BACKLOG_BYTES_MOST = 32 * MIB

# A function that gives a row is called on the writer's thread.
AnyRow = Row | Mapping[str, object] | Callable[[], Mapping[str, object]]

# numpy's numbers reach the hook.
_encode = msgspec.json.Encoder(enc_hook=lambda value: value.item()).encode_lines


class Place(NamedTuple):
    record: Path
    segment: int
    rank: int

    @property
    def part(self) -> Path:
        return paths.rank_dir(paths.segment_dir(self.record, self.segment), self.rank)


def _lines(rows: Iterable[AnyRow]) -> bytes:
    return _encode([row() if callable(row) else row for row in rows])


def _write_whole(path: Path, value: msgspec.Struct) -> None:
    """Through Python's encoder, which keeps a loss that is not finite, and a file's name that is not text."""
    paths.write_json(path, msgspec.to_builtins(value, enc_hook=str))


def append_rows(part: Path, table: str, rows: Iterable[AnyRow]) -> None:
    with paths.table_file(part, table).open("ab") as file:
        file.write(_lines(rows))


class _Tail:
    """The bytes that a file has yet to get."""

    def __init__(self) -> None:
        self.waiting = bytearray()
        self._torn_from: int | None = None

    def append_to(self, path: Path) -> None:
        # Opened anew each time: NFS shows other machines what was written only once the file is closed.
        with path.open("ab") as file:
            from_byte = file.tell()
            if self._torn_from is not None and self._torn_from < from_byte:
                from_byte = file.truncate(self._torn_from)
            self._torn_from = from_byte
            file.write(self.waiting)  # One write: each gives up the GIL, and getting it back costs both threads.
        self._torn_from = None
        self.waiting.clear()


class RecordWriter:
    """`locate` gives None for as long as the place is not known. `status` is asked for at every flush."""

    def __init__(self, locate: Callable[[], Place | None], status: Callable[[], RankStatus], ranks: int = 1) -> None:
        self.place: Place | None = None
        self.failure: str | None = None
        self.manifest: Manifest | None = None
        # Of the rank's folder.
        self.inode: int | None = None
        # Each is called at every flush.
        self.looks: list[Callable[[Place], None]] = []
        self._locate, self._status = locate, status
        self._thread: threading.Thread | None = None
        self._interval_s = _FLUSH_INTERVAL_S * max(1, ranks / RANKS_AT_FULL_RATE)
        self._rows: deque[tuple[str, AnyRow]] = deque()
        self._calls: deque[Callable[[], None]] = deque(maxlen=_BACKLOG_ROWS_MOST // 10)
        self._saves: deque[Callable[[Place], None]] = deque()
        self._tables: dict[str, _Tail] = defaultdict(_Tail)
        self._files: dict[str, _Tail] = defaultdict(_Tail)
        self._taken: Counter[str] = Counter()
        self._dropped: Counter[str] = Counter()
        self._has_folders = self._warned = self._is_open = self._is_running = False
        self._openings = 0
        self._raised: Exception | None = None
        self._lock = threading.Lock()
        self._hurry, self._flushed = threading.Event(), threading.Event()

    def open(self) -> None:
        """Also after `close`, to go on with the same files."""
        with self._lock:
            self._is_open = True
            self._openings += 1
            self._hurry.clear()
            _lingering.discard(self)
            if not self._is_running:
                self._thread = threading.Thread(target=self._run, name="cof-writer", daemon=True)
                self._thread.start()
                self._is_running = True
        self._flushed.wait(_OPEN_WAIT_S)  # So that a run which dies at once has a record.
        self._flushed.set()

    def add(self, table: str, row: AnyRow) -> None:
        if len(self._rows) < _BACKLOG_ROWS_MOST:
            self._rows.append((table, row))
        else:
            self._dropped[table] += 1

    def call(self, function: Callable[[], None]) -> None:
        """Call it once, at the next flush."""
        self._calls.append(function)

    def append(self, name: str, data: bytes) -> None:
        """To the file of that name in the record. Only for a function that was given to `call`."""
        if len(self._files[name].waiting) < _BACKLOG_BYTES_MOST:
            self._files[name].waiting += data

    def save(self, write_file: Callable[[Place], None]) -> None:
        """Call it at each flush until it succeeds."""
        self._saves.append(write_file)

    def close(self, wait: bool = True) -> None:
        """Without `wait`, the last rows follow at the next flush, or at exit."""
        with self._lock:
            self._is_open = False
            if not wait:
                _lingering.add(self)
                return
        self._hurry.set()
        if self._thread is None:
            return
        self._thread.join(_CLOSE_WAIT_S)
        if self._thread.is_alive():
            self._fail(TimeoutError("the disk does not answer"))
        raised, self._raised = self._raised, None
        if raised:
            raise raised

    def _run(self) -> None:
        tries_left, wait_s = _CLOSING_TRIES, _RETRY_S / 4
        while True:
            with self._lock:
                openings, was_open = self._openings, self._is_open
            due_s = time.monotonic() + self._interval_s
            self._flush()
            self._flushed.set()
            if self.place is None and self.failure is None:
                # Rank 0 is late. The pauses grow, since every rank asks the same store.
                wait_s = min(2 * wait_s, self._interval_s)
                due_s = time.monotonic() + wait_s
            if was_open:
                self._hurry.wait(due_s - time.monotonic())
            elif (self.failure or self.place is None) and (tries_left := tries_left - 1) > 0:
                time.sleep(_RETRY_S if self.failure else 10 * _RETRY_S)
            elif self._stop(openings):
                return

    def _stop(self, openings: int) -> bool:
        if self.place is None and self.failure is None:
            self._fail(TimeoutError("rank 0 named no folder; it needs our callbacks too"))
        with self._lock:
            # A call may have begun and ended during the last flush.
            self._is_running = self._openings != openings
            if not self._is_running:
                _lingering.discard(self)
            return not self._is_running

    def _flush(self) -> None:
        errors: list[Exception] = []

        def attempt(work: Callable[[], object]) -> None:
            try:
                work()
            except Exception as error:
                errors.append(error)

        for _ in range(len(self._calls)):
            attempt(self._calls.popleft())
        attempt(self._make_folders)
        if self._has_folders:
            attempt(self._save_files)
        # Taken before the rows, and written after them: a rank that reads as finished has all its rows on disk.
        taken: list[RankStatus] = []
        attempt(lambda: taken.append(self._status()))
        attempt(self._take_rows)
        if self._has_folders and (place := self.place):
            tails = {paths.table_file(place.part, table): tail for table, tail in self._tables.items()}
            for path, tail in (tails | {place.record / name: tail for name, tail in self._files.items()}).items():
                if tail.waiting:
                    attempt(partial(tail.append_to, path))
            for status in taken:
                status.time_s, status.flush_interval_s = time.time(), self._interval_s
                status.rows = dict(self._taken + Counter(dict(self._dropped)))
                status.record_failure = describe(errors[0]) if errors else None
                attempt(partial(_write_whole, place.part / paths.STATUS, status))
            for look in self.looks:
                attempt(partial(look, place))
        # A script that has deleted its folder after its last call does not want it back.
        if any(isinstance(error, FileNotFoundError) for error in errors) and self not in _lingering:
            self._has_folders = False
        if errors:
            self._fail(errors[0])
        else:
            self.failure = None

    def _make_folders(self) -> None:
        self.place = self.place or self._locate()
        if self.place is None or self._has_folders:
            return
        self.place.part.mkdir(parents=True, exist_ok=True)
        self.inode = self.place.part.stat().st_ino
        if self.place.rank == 0:  # So that a reader soon hears of any job that is alive.
            self._interval_s = _FLUSH_INTERVAL_S
        if self.manifest:
            _write_whole(self.place.part.parent / paths.MANIFEST, self.manifest)
        self._has_folders = True

    def _save_files(self) -> None:
        assert self.place
        for name, tail in self._files.items():
            if tail.waiting and not (self.place.record / name).parent.is_dir():
                for folder in reversed(Path(name).parents[:-1]):
                    (self.place.record / folder).mkdir(exist_ok=True)
        while self._saves:
            self._saves[0](self.place)
            self._saves.popleft()

    def _take_rows(self) -> None:
        tables: dict[str, list[AnyRow]] = defaultdict(list)
        for _ in range(len(self._rows)):
            table, row = self._rows.popleft()
            tables[table].append(row)
        self._taken.update({table: len(rows) for table, rows in tables.items()})
        for table, rows in tables.items():
            if len(self._tables[table].waiting) < _BACKLOG_BYTES_MOST:
                self._tables[table].waiting += _lines(rows)

    def _fail(self, error: Exception) -> None:
        self.failure = describe(error)
        if self._warned:
            return
        self._warned = True
        if is_strict():
            self._raised = error  # close() raises it on the training thread.
        else:
            log.warning(
                "cofcallbacks: the run record cannot be written (%s). We keep trying. Training goes on.", self.failure
            )


_lingering: set[RecordWriter] = set()
os.register_at_fork(after_in_child=_lingering.clear)


@atexit.register
def close_lingering() -> None:
    for writer in list(_lingering):
        writer.close()
