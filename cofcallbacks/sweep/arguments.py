"""A value, written so that the script's parser reads what the grid says."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal
from typing import Any

from cofcallbacks.errors import InputError
from cofcallbacks.masking import mask
from cofcallbacks.sweep.declarations import Option
from cofcallbacks.sweep.spelling import Digits, SpelledFloat, as_number

_JSON_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?")
_SWITCH_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

# From Hydra's override grammar: what needs no quotes, escapes and interpolations included.
_HYDRA_TOKEN = re.compile(r"\$\{[^}]+\}|\\[\\()\[\]{}:=, ]|[\w/:+.\\$%*@?| -]", re.ASCII)
# A list, a dictionary or quoted text that is written for Hydra already.
_HYDRA_OWN = re.compile(r"""\[.*\]|\{.*:.*\}|'([^'\\]|\\.)*'|"([^"\\]|\\.)*\"""", re.DOTALL)
# Text that would lose characters as a number: 1.10, 2024_01.
_HYDRA_LOSSY = re.compile(r"[+-]?(\d*\.\d+0|\d+(_\d+)+)")


class OpenList(list[str]):
    """An option's words, where the parser would take a positional argument after them for one more."""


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


def _left_out(name: str, option: Option) -> list[str]:
    """argparse has no word for None, so the option keeps its default."""
    if option.default == "None":
        return []
    remedy = "true or false" if option.switch else "the value that you mean, or give it a `type` that reads 'None'"
    raise InputError(
        f"parameters.{name}: argparse has no word for null, and the option's default is "
        f"{mask(option.default, name)}. Write {remedy}."
    )


def for_argparse(name: str, value: Any, option: Option) -> list[str]:
    if value is None and (option.switch or not option.texts & {"None", "none", "null"}):
        return _left_out(name, option)
    if option.switch or option.type == "bool":
        value = bool(value) if value in (0, 1) else _SWITCH_WORDS.get(str(value).lower(), value)
    if option.switch and isinstance(value, bool):
        if (flags := option.switch.when_true if value else option.switch.when_false) is None:
            raise InputError(
                f"parameters.{name}: no flag of the script makes it {str(value).lower()}, and its default is "
                f"{option.default}. Declare it with argparse.BooleanOptionalAction. If a flag that is left out means "
                "false, put ${args_no_boolean_flags} in `command`."
            )
        return list(flags)
    if isinstance(value, list) and option.action == "append":
        groups = [for_argparse(name, item, replace(option, action="store")) for item in value]
        words = [word for group in groups for word in group]
        return OpenList(words) if groups and isinstance(groups[-1], OpenList) else words
    if isinstance(value, list) and option.takes_words:
        words = _words(value, option)
        if len(words) == 1:
            return [f"--{name}={words[0]}"]
        return OpenList([f"--{name}", *words]) if option.is_greedy else [f"--{name}", *words]
    return [f"--{name}={_word(value, option)}"]


def joined(groups: list[list[str]]) -> list[str]:
    """One command. A list moves behind the positional arguments that it would swallow."""
    words: list[str] = []
    for group in reversed(groups):
        options = (index for index, word in enumerate(words) if word.startswith("-"))
        place = next(options, len(words)) if isinstance(group, OpenList) else 0
        words[place:place] = group
    return words
