"""Where `coftimer` and `cofmem` send their figures."""

import os
from collections.abc import Mapping

from cofcallbacks.by_hand.names import checked_name
from cofcallbacks.by_hand.writers import Writers
from cofcallbacks.errors import InputError, give_up, is_disabled, suggest

_LEVELS = ("debug", "info", "warn", "warning", "error")
_WRITERS = ("csv", "tb", *_LEVELS)


class Outlets:
    def __init__(self, tool: str, to: Writers) -> None:
        self._tool, self._to = tool, to
        self._name = self._csv_name = tool
        self.writers = ["info"]

    def choose(self, writer: str | None, name: str | None) -> None:
        writers = [part.strip().lower() for part in (writer or "").split(",") if part.strip()]
        for unknown in set(writers).difference(_WRITERS):
            raise InputError(f"There is no writer {unknown!r}. {suggest(unknown, _WRITERS)}")
        self._name = self._csv_name = checked_name(self._tool if name is None else name)
        if "csv" in writers:
            self._csv_name = self._to.claim_csv(self._name, self._tool)
        self.writers = list(dict.fromkeys(writers))

    def send(self, line: str | None, scalars: Mapping[str, float], row: Mapping[str, object]) -> None:
        for writer in () if is_disabled() else self.writers:
            try:
                if writer == "csv":
                    self._to.csv(self._csv_name).write(row)
                elif writer == "tb":
                    self._to.tb.writer(self._name).write(scalars)
                elif line is not None:
                    getattr(self._to.logger, writer)(line)
            except Exception as error:
                self.writers = [other for other in self.writers if other != writer]
                give_up(f"the {writer} writer for {self._tool}", error)

    def save(self, root_dir: str | os.PathLike[str]) -> None:
        self._to.csv(self._csv_name).save(root_dir)
