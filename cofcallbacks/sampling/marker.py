"""Puts a number of ours into each of py-spy's samples.

py-spy's samples carry no time that is exact enough to place them in a phase of a millisecond. But each holds the stack
of every thread. So one thread stands still, and the name of the file that it stands in is the number.
"""

import _imp
import threading
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any


def _cof_marker(until: "threading.Lock") -> None:
    until.acquire()


class Marker:
    def __init__(self) -> None:
        # A copy, since a recording may run inside another.
        code = _cof_marker.__code__.replace(co_filename="0")
        private: Any = _imp
        # importlib's way to rename a moved file's code. A test fails when it moves.
        self.show: Callable[[str], None] = partial(private._fix_co_filename, code)
        self._until = threading.Lock()
        self._until.acquire()
        thread = threading.Thread(target=FunctionType(code, {}), args=(self._until,), name="cof-marker", daemon=True)
        thread.start()
        self.native_id = thread.native_id

    def remove(self) -> None:
        if self._until.locked():
            self._until.release()
