"""Masks values that come with a name: settings, variables, and the arguments of a command."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from cofcallbacks.masking.names import CERTAIN, Named, is_credential, named
from cofcallbacks.masking.shapes import is_secret
from cofcallbacks.masking.text import MASK, masked

_NAME = re.compile(r"[\w.+~/@-]+")
_SHELL_FLAG = re.compile(r"-[a-z]?c")


class Argument(NamedTuple):
    # `--name=`, where the argument has its own name.
    prefix: str
    value: str
    name: str
    kind: Named


def _follows(before: str) -> Named:
    """What an argument says about the next. yacs and its kin take names without dashes: `--opts wandb.api_key X`."""
    if not _NAME.fullmatch(before) or "/" in before:
        return Named.NEUTRAL
    kind = named(before)
    return Named.MAYBE_KEY if kind is not Named.NEUTRAL and before.isalpha() else kind


def arguments(command: Sequence[str]) -> Iterator[Argument]:
    before = listing = ""
    for argument in command:
        name, equals, value = argument.partition("=")
        is_flag = argument.startswith("-")
        owner = listing or before
        kind = _follows(owner)
        takes_it = not argument.startswith("--") if owner == before and before.startswith("-") else not is_flag
        if takes_it and is_secret(argument, kind, owner) and (kind in CERTAIN or not value.strip("=")):
            yield Argument("", argument, owner, kind)
            before = ""
            continue
        if equals and _NAME.fullmatch(name) and not _SHELL_FLAG.fullmatch(before):
            yield Argument(name + equals, value, name, named(name))
        else:
            yield Argument("", argument, "" if is_flag else owner, Named.NEUTRAL)
        before = argument
        if is_flag:  # `--api_keys A B`
            is_plural = argument.lower().endswith(("keys", "tokens", "secrets", "passwords", "credentials"))
            listing = argument if is_plural and not equals else ""


def mask_command(command: Sequence[str], secrets: Iterable[str] = ()) -> list[str]:
    known = list(secrets)
    return [
        prefix + MASK if is_secret(value, kind, name) else masked(prefix + value, name, known)
        for prefix, value, name, kind in arguments(command)
    ]


def mask(value: Any, name: str = "") -> Any:
    """A copy of JSON-like data with its secrets masked. `name` is that of the whole."""
    if (isinstance(value, str) or is_credential(name)) and is_secret(str(value), named(name), name):
        return MASK
    if isinstance(value, Mapping):
        return {key: mask(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        # A list may be a command's arguments, each the name of the next.
        as_arguments = arguments([item if isinstance(item, str) else "" for item in value])
        return [
            each.prefix + MASK if is_secret(each.value, each.kind, each.name) else mask(item, name)
            for item, each in zip(value, as_arguments, strict=True)
        ]
    return masked(value, name, ()) if isinstance(value, str) else value
