"""A request to a running rank is a file in that rank's own folder, so no later segment ever sees it.

NFS remembers that a file was missing until it sees the folder change. The rank replaces its status in that folder at
every flush, and the server's reply tells it of another machine's change.
"""

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from cofcallbacks.schema.requests import Request
from cofcallbacks.store import paths

_REQUEST = "request.json"
_COUNTER = ".requests"


def put(part: Path, request: Request) -> None:
    paths.write_json(part / _REQUEST, msgspec.to_builtins(request))


def withdraw(part: Path) -> None:
    with contextlib.suppress(OSError):
        (part / _REQUEST).unlink()


def take(part: Path) -> Request | None:
    """One call to the file system where there is none."""
    if not os.access(part / _REQUEST, os.F_OK):
        return None
    try:
        return msgspec.json.decode((part / _REQUEST).read_bytes(), type=Request)
    except (OSError, msgspec.DecodeError):
        return None
    finally:
        withdraw(part)


@contextlib.contextmanager
def turn(segment_path: Path, on_wait: Callable[[], None]) -> Iterator[int]:
    """The next request's number, once no other command is asking that segment."""
    with (segment_path / _COUNTER).open("ab", buffering=0) as counter:
        try:
            fcntl.flock(counter, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            on_wait()
            fcntl.flock(counter, fcntl.LOCK_EX)
        except OSError:
            pass  # Some cluster file systems have no locks.
        # A byte a request, so there is no text that could be torn.
        counter.write(b"\n")
        yield counter.tell()
