"""TensorBoard event files, written without a thread or TensorFlow."""

import itertools
import os
import socket
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

_file_numbers = itertools.count()


def scalar_event(scalars: Mapping[str, float], step: int) -> Any:
    """One event for all: an event for each value costs eight times as much."""
    event = Event(wall_time=time.time(), step=step)
    for tag, value in scalars.items():
        event.summary.value.add(tag=tag, simple_value=value)
    return event


class EventFile:
    def __init__(self, folder: Path, name: str | None = None) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        name = name or f"{int(time.time())}.{socket.gethostname()}.{os.getpid()}.cof{next(_file_numbers)}"
        self._records = RecordWriter((folder / f"events.out.tfevents.{name}").open("wb", buffering=0))
        self._write(Event(wall_time=time.time(), file_version="brain.Event:2"))

    def add_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        self._write(scalar_event(scalars, step))

    def add_summary(self, summary: Any) -> None:
        self._write(Event(wall_time=time.time(), summary=summary))

    def close(self) -> None:
        self._records.close()

    def _write(self, event: Any) -> None:
        self._records.write(event.SerializeToString())
