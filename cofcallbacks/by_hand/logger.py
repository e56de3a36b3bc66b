"""`coflogger`: lines on stderr, from rank 0."""

import os
from datetime import datetime

from cofcallbacks import stderr
from cofcallbacks.by_hand.rank import Rank

_LEVELS = {"DEBUG": 0, "INFO": 1, "WARN": 2, "WARNING": 2, "ERROR": 3}


class CofLogger:
    """COF_DEBUG sets the lowest level shown: DEBUG, INFO (the default), WARN or ERROR."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._complained = False

    def debug(self, message: object) -> None:
        self._write("DEBUG", message)

    def info(self, message: object) -> None:
        self._write("INFO", message)

    def warning(self, message: object) -> None:
        self._write("WARNING", message)

    warn = warning

    def error(self, message: object) -> None:
        self._write("ERROR", message)

    def _write(self, level: str, message: object) -> None:
        lowest = os.environ.get("COF_DEBUG", "").strip().upper() or "INFO"
        if lowest not in _LEVELS and not self._complained:
            self._complained = True
            self.warning(f"COF_DEBUG={lowest} is not DEBUG, INFO, WARN or ERROR. Using INFO.")
        if _LEVELS[level] >= _LEVELS.get(lowest, _LEVELS["INFO"]) and self._rank() == 0:
            stderr.write(f"[{datetime.now().isoformat(' ', 'milliseconds')}]  [Cof {level}]: {message}\n")
