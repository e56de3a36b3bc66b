"""A value, written so that the script's parser reads what the grid says."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal
from typing import Any

from cofcallbacks.sweep.script_parser import Option
from cofcallbacks.sweep.spelling import Digits, SpelledFloat, as_number

_JSON_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?")
_SWITCH_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

# From Hydra's override grammar: what needs no quotes, escapes and interpolations included.
_HYDRA_TOKEN = re.compile(r"\$\{[^}]+\}|\\[\\()\[\]{}:=, ]|[\w/:+.\\$%*@?| -]", re.ASCII)
# A list, a dictionary or quoted text that is written for Hydra already.
_HYDRA_OWN = re.compile(r"""\[.*\]|\{.*:.*\}|'([^'\\]|\\.)*'|"([^"\\]|\\.)*\"""", re.DOTALL)
# Text that would lose characters as a number: 1.10, 2024_01.
_HYDRA_LOSSY = re.compile(r"[+-]?(\d*\.\d+0|\d+(_\d+)+)")


def _nested(value: Any, scalar: Callable[[Any], str], key: Callable[[str], str]) -> str:
    if isinstance(value, list):
        return f"[{', '.join(_nested(item, scalar, key) for item in value)}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key(name)}: {_nested(item, scalar, key)}' for name, item in value.items())}}}"
    return scalar(value)


def _json_scalar(value: Any) -> str:
    if isinstance(value, Digits | SpelledFloat) and _JSON_NUMBER.fullmatch(str(value)):
        return str(value)
    # JSON has no number with a leading zero, and it may be a name.
    return json.dumps(value if re.match(r"[+-]?0\w", str(value)) else as_number(value), ensure_ascii=False)


def as_text(value: Any) -> str:
    """A scalar as typed, with Python's True, False and None. Anything else is JSON."""
    return _nested(value, _json_scalar, _json_scalar) if isinstance(value, list | dict) else str(value)


def _hydra_quoted(text: str) -> str:
    # A backslash is special only before a quote, the closing one included.
    return '"' + re.sub(r'(\\*)("|\Z)', lambda found: found[1] * 2 + (r"\"" if found[2] else ""), text) + '"'


def _hydra_scalar(value: Any) -> str:
    if isinstance(value, str) and not isinstance(value, Digits):
        return _hydra_quoted(value)
    return "null" if value is None else str(value)


def for_hydra(value: Any) -> str:
    if isinstance(value, str) and not isinstance(value, Digits):
        is_understood = (value == value.strip() and not _HYDRA_TOKEN.sub("", value)) or _HYDRA_OWN.fullmatch(value)
        return value if is_understood and not _HYDRA_LOSSY.fullmatch(value) else _hydra_quoted(value)
    return _nested(value, _hydra_scalar, lambda name: re.sub(r"[\\()\[\]{}:=, ]", r"\\\g<0>", name))


def for_jsonargparse(value: Any) -> str:
    return "null" if value is None else as_text(value)


def _word(value: Any, option: Option) -> str:
    if isinstance(value, bool) and option.type == "bool":
        return "True" if value else ""  # bool("False") is true.
    if isinstance(value, bool | None) and str(value) not in option.texts:
        spellings = ("none", "null") if value is None else (str(value).lower(),)
        return next((text for text in spellings if text in option.texts), str(value))
    return as_text(value)


def _words(values: list[Any], option: Option) -> list[str]:
    """argparse takes -1e-3 for an option, and -0.001 for a number."""
    return [
        f"{Decimal(str(as_number(value))):f}" if isinstance(value, float) and value < 0 else _word(value, option)
        for value in values
    ]


def for_argparse(name: str, value: Any, option: Option) -> list[str]:
    is_flag = option.flag_means is not None
    if value is None and (is_flag or not option.texts & {"None", "none", "null"}):
        return []  # argparse has no word for None, so the option keeps its default.
    if is_flag or option.type == "bool":
        value = bool(value) if value in (0, 1) else _SWITCH_WORDS.get(str(value).lower(), value)
    if is_flag and isinstance(value, bool):
        opposite = [f"--no-{name}"] if option.action == "BooleanOptionalAction" else []
        return [f"--{name}"] if value == option.flag_means else opposite
    if isinstance(value, list) and option.action == "append":
        return [word for item in value for word in for_argparse(name, item, replace(option, action="store"))]
    if isinstance(value, list) and option.takes_words:
        words = _words(value, option)
        return [f"--{name}={words[0]}"] if len(words) == 1 else [f"--{name}", *words]
    return [f"--{name}={_word(value, option)}"]
