"""Where the views go: a terminal's screen, plain lines, or JSON."""

import contextlib
import json
import locale
import os
import select
import sys
import termios
import textwrap
import time
import tty
from collections.abc import Hashable, Iterator
from typing import Protocol

from rich.console import Console, Group, ScreenContext
from rich.text import Text

from cofcallbacks.watch.pen import DIM, Pen
from cofcallbacks.watch.view import View

_PIPED_WIDTH = 80
# A printed state may scroll, but not by a line for each of 512 ranks.
_PRINTED_LINES_MOST = 40
_LINE_EVERY_S = 60.0
_KEYS_EVERY_S = 0.1
_WRAPPER = textwrap.TextWrapper(_PIPED_WIDTH, "  ", "    ", break_long_words=False, break_on_hyphens=False)


class Outlet(Protocol):
    def show(self, view: View, note: str) -> None: ...

    def pause(self, seconds: float) -> None:
        time.sleep(seconds)


def _pen(out: Console, height: int) -> Pen:
    # In the C locale Python writes UTF-8 all the same, which such a terminal may not show.
    encodings = (out.encoding, locale.nl_langinfo(locale.CODESET))
    is_ascii = not all(name.lower().startswith("utf") for name in encodings)
    return Pen(out.width if out.is_terminal else _PIPED_WIDTH, height, is_ascii)


def print_screen(out: Console, view: View) -> None:
    """Among the terminal's ordinary lines, where it stays."""
    for line in view.draw(_pen(out, max(1, out.height - 1) if out.is_terminal else _PRINTED_LINES_MOST)):
        out.print(line, soft_wrap=True)


class JsonLines(Outlet):
    def show(self, view: View, note: str) -> None:
        print(json.dumps(view.facts, default=str), flush=True)


class PlainLines(Outlet):
    def __init__(self, out: Console) -> None:
        self._pen = _pen(out, 1)
        self._milestone: Hashable = None
        self._due_s = 0.0
        self._told: set[Hashable] = set()

    def show(self, view: View, note: str) -> None:
        if view.milestone != self._milestone or time.monotonic() >= self._due_s:
            self._milestone, self._due_s = view.milestone, time.monotonic() + _LINE_EVERY_S
            print(time.strftime("%H:%M:%S"), self._pen.safe(view.line), flush=True)
        for key, text in [*view.news.items(), ((view.milestone, note), note)]:
            if text and key not in self._told:
                self._told.add(key)
                print(_WRAPPER.fill(self._pen.safe(text)), flush=True)


class Screen(Outlet):
    """Each frame overwrites the one before, in one write. Nothing is cleared, so nothing flickers."""

    def __init__(self, out: Console, screen: ScreenContext, keyboard: int | None) -> None:
        self._out, self._screen, self._keyboard = out, screen, keyboard
        self._shown: tuple[View, str] | None = None
        self._size = out.size

    def show(self, view: View, note: str) -> None:
        self._shown, self._size = (view, note), self._out.size
        pen = _pen(self._out, self._size.height - 1)
        lines = view.draw(pen)[: pen.height]
        foot = pen.line((f"{note} {'Ctrl-C' if self._keyboard is None else 'q'} quits.".lstrip(), DIM))
        self._screen.update(Group(*lines, *[Text()] * (pen.height - len(lines)), foot))

    def pause(self, seconds: float) -> None:
        until_s = time.monotonic() + seconds
        while time.monotonic() < until_s:
            if self._keyboard is None:
                time.sleep(_KEYS_EVERY_S)
            elif select.select([self._keyboard], [], [], _KEYS_EVERY_S)[0]:
                keys = os.read(self._keyboard, 64)
                if not keys or b"q" in keys.lower():
                    raise KeyboardInterrupt
            if self._shown and self._out.size != self._size:
                self.show(*self._shown)


@contextlib.contextmanager
def _keyboard() -> Iterator[int | None]:
    """Keys arrive one by one, and are not echoed into the picture. None unless the terminal's keys are ours."""
    before = None
    with contextlib.suppress(OSError, ValueError, AttributeError, termios.error):
        if os.tcgetpgrp(keyboard := sys.stdin.fileno()) == os.getpgrp():
            before = termios.tcgetattr(keyboard)
    if before is None:
        yield None
        return
    try:
        tty.setcbreak(keyboard)
        yield keyboard
    finally:
        with contextlib.suppress(termios.error):  # The connection has dropped.
            termios.tcsetattr(keyboard, termios.TCSAFLUSH, before)


@contextlib.contextmanager
def whole_screen(out: Console) -> Iterator[Screen]:
    with _keyboard() as keyboard, out.screen(hide_cursor=True) as screen:
        yield Screen(out, screen, keyboard)
