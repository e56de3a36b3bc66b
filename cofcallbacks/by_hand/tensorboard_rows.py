"""`coftb`: scalars for TensorBoard, in which each key counts its own steps."""

import contextlib
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import SupportsFloat

from cofcallbacks.by_hand.names import checked_name
from cofcallbacks.by_hand.rank import Rank
from cofcallbacks.errors import describe, is_strict, log
from cofcallbacks.store.events import EventFile


class TensorBoardRows:
    def __init__(self, name: str, rank: Rank) -> None:
        self._name, self._rank = checked_name(name), rank
        self._file: EventFile | None = None
        self._steps: Counter[str] = Counter()
        self._warned = False

    def write(self, scalars: Mapping[str, SupportsFloat]) -> None:
        values = {str(tag): float(value) for tag, value in scalars.items()}
        self._steps.update(values.keys())
        try:
            if self._file is None:
                rank = self._rank()
                self._file = EventFile(Path("coftb", self._name, f"rank{rank}" if rank else ""))
            for step in {self._steps[tag] for tag in values}:
                self._file.add_scalars({tag: value for tag, value in values.items() if self._steps[tag] == step}, step)
        except Exception as error:
            self.close()  # Nothing can be read past a torn event, so the next try gets a new file.
            if is_strict():
                raise
            if not self._warned:
                self._warned = True
                log.warning(
                    "cofcallbacks: coftb/%s cannot be written (%s). We keep trying.", self._name, describe(error)
                )

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with contextlib.suppress(OSError):  # It has no buffer, so nothing is lost now that was not before.
                file.close()


class CofTb:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._writers: dict[str, TensorBoardRows] = {}
        self._chosen = "default"

    def __call__(self, name: str) -> TensorBoardRows:
        """Send what `write` gets from now on to `coftb/<name>/`."""
        writer = self.writer(name)
        self._chosen = name
        return writer

    def writer(self, name: str) -> TensorBoardRows:
        if name not in self._writers:
            self._writers[name] = TensorBoardRows(name, self._rank)
        return self._writers[name]

    def write(self, scalars: Mapping[str, SupportsFloat]) -> None:
        self.writer(self._chosen).write(scalars)

    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()
