"""Numbers that remember how they were typed. A grid cannot know whether `1.10` is a rate or a version."""

import math
import re
from typing import Any

# A zero that the number would lose.
_PADDED = re.compile(r"[+-]?0[\d_].*|[^.]*\.\d+0")


class SpelledFloat(float):
    """Such as `1e-3`: a number in tables, and as typed on a command line."""

    text: str

    def __str__(self) -> str:
        return self.text


class Digits(str):
    """Such as `1.10` or `010`: text everywhere, except where only a number fits."""

    number: int | float


def spelled(text: str, number: int | float) -> int | float | str:
    if text == str(number) or text.lower().lstrip("+-") in (".inf", ".nan"):
        return number
    if isinstance(number, float) and math.isfinite(number) and "_" not in text and not _PADDED.fullmatch(text):
        short = SpelledFloat(number)
        short.text = text
        return short
    digits = Digits(text)
    digits.number = number
    return digits


def as_number(value: Any) -> Any:
    """Any other value is returned as it is."""
    return value.number if isinstance(value, Digits) else float(value) if isinstance(value, SpelledFloat) else value
