"""TensorBoard event files, written without a thread or TensorFlow.

TensorBoard loads only when an event is made: a clash of protobuf versions must cost the curves, and nothing else.
"""

import io
import itertools
import os
import socket
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_file_numbers = itertools.count()


def _event(**fields: Any) -> Any:
    from tensorboard.compat.proto.event_pb2 import Event

    return Event(wall_time=time.time(), **fields)


def scalar_event(scalars: Mapping[str, float], step: int) -> Any:
    """One event for all: an event for each value costs eight times as much."""
    event = _event(step=step)
    for tag, value in scalars.items():
        event.summary.value.add(tag=tag, simple_value=value)
    return event


def text_event(tag: str, markdown: str, step: int) -> Any:
    """For the text tab."""
    from tensorboard.compat.proto.types_pb2 import DT_STRING

    event = _event(step=step)
    value = event.summary.value.add(tag=tag)
    value.metadata.plugin_data.plugin_name = "text"
    value.tensor.dtype = DT_STRING
    value.tensor.string_val.append(markdown.encode(errors="backslashreplace"))
    return event


def framed(event: Any) -> bytes:
    """As it stands in a file."""
    from tensorboard.summary.writer.record_writer import RecordWriter

    data = io.BytesIO()
    RecordWriter(data).write(event.SerializeToString())
    return data.getvalue()


def file_header() -> bytes:
    return framed(_event(file_version="brain.Event:2"))


def restart(step: int) -> bytes:
    """Has TensorBoard drop the run's points from that step on. It takes the first such event for the run's start."""
    event = _event(step=step)
    event.session_log.status = event.session_log.START
    return 2 * framed(event)


def file_name(suffix: str | None = None) -> str:
    suffix = suffix or f"{int(time.time())}.{socket.gethostname()}.{os.getpid()}.cof{next(_file_numbers)}"
    return f"events.out.tfevents.{suffix}"


def write_text(folder: Path, tag: str, markdown: str, step: int) -> None:
    """In a file of its own, for a folder whose writer has closed."""
    folder.mkdir(exist_ok=True)
    (folder / file_name()).write_bytes(file_header() + framed(text_event(tag, markdown, step)))


class EventFile:
    def __init__(self, folder: Path, name: str | None = None) -> None:
        header = file_header()
        folder.mkdir(parents=True, exist_ok=True)
        self._file = (folder / file_name(name)).open("wb", buffering=0)
        self._file.write(header)

    def add_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        self._file.write(framed(scalar_event(scalars, step)))

    def add_summary(self, summary: Any) -> None:
        self._file.write(framed(_event(summary=summary)))

    def close(self) -> None:
        self._file.close()
