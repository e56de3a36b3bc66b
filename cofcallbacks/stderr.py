"""The one way in which a training process prints. Nothing here raises, and a stuck pipe holds up only a thread."""

import contextlib
import logging
import sys
import threading
from collections.abc import Callable
from typing import Any

_WAIT_S = 1.0
_stuck: list[threading.Thread] = []


def write(text: str) -> None:
    """At once, on the caller's thread, for lines that the script itself asks for."""
    stream: Any = sys.stderr
    is_the_process_own = stream is sys.__stderr__
    with contextlib.suppress(Exception):
        if not is_the_process_own:
            stream.write(text)
            stream.flush()
            return
        # Past Python's buffer: text that a broken pipe leaves there turns the exit status into 120.
        with open(stream.fileno(), "wb", closefd=False) as raw:
            raw.write(text.encode(stream.encoding, "backslashreplace"))


def say(text: str) -> None:
    _aside(lambda: write(text))


def _aside(speak: Callable[[], None]) -> None:
    """Call `speak` on another thread. Waiting a little keeps our lines in order with the script's."""

    def guarded() -> None:
        with contextlib.suppress(Exception):
            speak()

    _stuck[:] = [thread for thread in _stuck if thread.is_alive()]
    thread = threading.Thread(target=guarded, name="cof-stderr", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # The interpreter is shutting down, or is out of threads.
        guarded()
        return
    thread.join(0 if _stuck else _WAIT_S)
    _stuck.append(thread)


class Log:
    """Not `warnings`: under `-W error` a warning would end the user's training."""

    def __init__(self, name: str) -> None:
        self._logger = logging.getLogger(name)

    def warning(self, template: str, *values: Any) -> None:
        text, logger = template % values if values else template, self._logger
        if logger.isEnabledFor(logging.WARNING):
            _aside(lambda: logger.warning(text) if logger.hasHandlers() else write(f"{text}\n"))
