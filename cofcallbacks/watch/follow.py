"""Finds what to watch, and looks at it once or until it ends."""

import contextlib
import math
import signal
import time
from pathlib import Path

from cofcallbacks.analysis.live import is_alive
from cofcallbacks.analysis.wording import span
from cofcallbacks.errors import InputError
from cofcallbacks.report.terminal import console
from cofcallbacks.store import paths
from cofcallbacks.store.run_name import SegmentChoice, split_segment
from cofcallbacks.watch.outlets import JsonLines, Outlet, PlainLines, print_screen, whole_screen
from cofcallbacks.watch.run_view import WatchedRun
from cofcallbacks.watch.view import View, Watched

_REFRESH_S = 1.0
# With hundreds of ranks, looks come less often than that.
_CPU_SHARE = 0.05
_PAUSE_MOST_S = 5.0


def _open(path: Path, choice: SegmentChoice, may_wait: bool) -> Watched | None:
    """None where it may yet appear. A link is followed once, since the next run moves `latest`."""
    path, choice = split_segment(path.expanduser(), choice)
    if choice == "all":
        raise InputError("`cof watch` shows one segment. Give its number, or none for the newest.")
    if paths.is_sweep(path):
        if choice is not None:
            raise InputError(f"{path} is a sweep, which has no segments. Name one of its runs, in {path / 'runs'}.")
        from cofcallbacks.watch.sweep_view import WatchedSweep

        return WatchedSweep(path.resolve())
    if may_wait and not path.is_file() and not any(path.rglob("segment-*")):
        return None
    record = paths.find_record(path, prefer=is_alive).resolve()
    numbers = paths.segment_numbers(record)
    if choice is not None and choice not in numbers and not (may_wait and choice > numbers[-1]):
        raise InputError(f"{record} has no segment {choice}. It has {', '.join(map(str, numbers))}.")
    return WatchedRun(record, choice)


def _nothing_yet(path: Path) -> View:
    line = f"waiting for a record in {path}"
    facts = dict.fromkeys(("status", "live", "progress")) | {"now": [], "findings": [], "unmeasured": {"record": line}}
    return View(facts, lambda pen: pen.paragraph(line, "", "", pen.height), line, line, {}, None)


def look_once(path: Path, choice: SegmentChoice) -> View:
    watched = _open(path, choice, may_wait=False)
    assert watched
    with contextlib.closing(watched):
        return watched.look(is_last=True) or _nothing_yet(path)


class _Watcher:
    def __init__(self, path: Path, choice: SegmentChoice, keeps_on: bool) -> None:
        self._path, self._choice, self._keeps_on = path, choice, keeps_on
        self._watched: Watched | None = None
        self.view = _nothing_yet(path)

    def look(self, is_last: bool = False) -> float | None:
        """How long to wait for a restart, where the work has ended."""
        self._watched = self._watched or _open(self._path, self._choice, may_wait=True)
        self.view = (self._watched and self._watched.look(is_last)) or _nothing_yet(self._path)
        return math.inf if self._keeps_on and self.view.patience_s is not None else self.view.patience_s

    def until_the_end(self, outlet: Outlet) -> None:
        # What had ended before we came is not waited for.
        went_on_s = -math.inf
        while True:
            start_s = time.process_time()
            patience_s = self.look()
            if patience_s is None:
                went_on_s = time.monotonic()
            elif not self._keeps_on and time.monotonic() - went_on_s >= patience_s:
                if self.look(is_last=True) is not None:
                    outlet.show(self.view, "")
                    return
                continue
            how_long = "" if patience_s in (None, math.inf) else f" up to {span(patience_s or 0.0)}"
            is_cut_short = patience_s is not None and self.view.facts["status"] != "completed"
            outlet.show(self.view, f"Waiting{how_long} for a restart." * is_cut_short)
            outlet.pause(min(_PAUSE_MOST_S, max(_REFRESH_S, (time.process_time() - start_s) / _CPU_SHARE)))

    def close(self) -> None:
        if self._watched:
            self._watched.close()


def follow(path: Path, choice: SegmentChoice, as_json: bool, keeps_on: bool) -> View:
    """The last view. The terminal is left as it was found, with that view on it, however this ends."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    out = console()
    with contextlib.closing(_Watcher(path, choice, keeps_on)) as watcher:
        if as_json or not out.is_terminal or out.is_dumb_terminal:
            watcher.until_the_end(JsonLines() if as_json else PlainLines(out))
            return watcher.view
        try:
            with whole_screen(out) as screen:
                watcher.until_the_end(screen)
        except KeyboardInterrupt:
            print_screen(out, watcher.view)
            raise
        print_screen(out, watcher.view)
        return watcher.view
