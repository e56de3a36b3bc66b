"""A stack as text. It holds no local value, and keeps nothing of the program alive."""

import gc
import sys
from types import FrameType
from typing import NamedTuple


class Frame(NamedTuple):
    file: str
    line: int
    function: str


# The outermost frame first.
Stack = tuple[Frame, ...]


def frame_of(thread: int) -> FrameType | None:
    """The innermost of another thread. Private, though documented: nothing else gives it."""
    # Before Python 3.12, a garbage collection that begins within `_current_frames` can deadlock the process.
    must_pause = sys.version_info < (3, 12) and gc.isenabled()
    if must_pause:
        gc.disable()
    try:
        return sys._current_frames().get(thread)
    finally:
        if must_pause:
            gc.enable()


def glance(thread: int) -> Stack:
    """Another thread's stack. We get the GIL only where that one lets go of it, so this is blind to short Python."""
    frame = frame_of(thread)
    frames = []
    while frame is not None:
        frames.append(Frame(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return tuple(reversed(frames))
