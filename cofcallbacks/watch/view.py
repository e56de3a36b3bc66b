"""What one look at a run or a sweep gives to those who show it."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

from rich.text import Text

from cofcallbacks.watch.pen import Pen


class View(NamedTuple):
    # As `--json` prints it.
    facts: dict[str, Any]
    draw: Callable[[Pen], list[Text]]
    # Off a terminal: the line is printed when the milestone changes, and each piece of news once.
    line: str
    milestone: Hashable
    news: dict[Hashable, str]
    # None while the work goes on. Otherwise, how long a restart is worth waiting for.
    patience_s: float | None


class Watched(Protocol):
    def look(self, is_last: bool) -> View | None:
        """None while nothing is written yet. The last look waits for what the others read in the background."""

    def close(self) -> None: ...
