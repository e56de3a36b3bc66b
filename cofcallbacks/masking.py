"""Keeps credentials out of everything that is stored or shown."""

import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

MASK = "***"

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_ALWAYS_SECRET = ("password", "passwd", "passphrase", "secret", "secrets", "credential", "credentials", "apikey")
_SECRET_WHEN_LAST = {"pass", "auth", "authorization", "pat", "cookie", "accesskey", "secretkey", "privatekey"}
# `eos_token` and `label_key` belong to the model and its data; any other token or key is taken for a credential.
_PLAIN_TOKENS = {"bos", "eos", "pad", "unk", "sep", "cls", "mask", "start", "end", "stop", "max", "min", "per", "image"}
_PLAIN_KEYS = {
    "label",
    "text",
    "input",
    "output",
    "target",
    "image",
    "metric",
    "sort",
    "monitor",
    "data",
    "prompt",
    "cache",
}
_COUNTS = {"n", "num", "max", "min"}
# Wherever it stands in a name, as in `hf_token_read`.
_SECRET_PAIR = re.compile(r"\b(api|access|auth|hf|hub|private|ssh) (key|token)s?\b|\w pwd$")
_NO_VALUE = {"", "true", "false", "none", "null"}

# A login; a login whose password has a slash, which a port has too; a signature.
_URL_SECRET = re.compile(
    r"(?<=://)([^/\s'\"]+|[^/:\s'\"]+:(?!\d+/)[^@\s'\"]+)(?=@)|((?<=[?&]sig=)|(?<=[?&-]signature=))[^&\s'\"]+",
    re.IGNORECASE,
)
_NAME = re.compile(r"(?<![\w.-])([\w.-]+)(['\"]?\s*[=:]\s*|[ \t]+)")
_VALUE = re.compile(r"\"[^\"\n]*\"|'[^'\n]*'|(?:Bearer |Basic )?[^\s,;&'\"]+")
# Shorter values, such as `1`, would be found all over a text.
_SHORTEST_SECRET = 6


def is_credential(name: str) -> bool:
    words = [word.lower() for word in _WORD.findall(name)]
    if not words:
        return False
    if any(word.endswith(_ALWAYS_SECRET) for word in words) or _SECRET_PAIR.search(" ".join(words)):
        return True
    if words[0] in _COUNTS:
        return False
    if words[-1] in _SECRET_WHEN_LAST:
        return True
    before = words[-2] if len(words) > 1 else ""
    if words[-1] == "id" and before == "key":
        return True
    if words[-1].endswith("token"):
        return before not in _PLAIN_TOKENS
    return words[-1] == "key" and before not in _PLAIN_KEYS


def mask_text(text: str, secrets: Iterable[str] = ()) -> str:
    """Mask the given values, logins and signatures in URLs, and what follows a credential's name or flag."""
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, MASK)
    text = _URL_SECRET.sub(MASK, text)
    pieces, done = [], 0
    for named in _NAME.finditer(text):
        name, joint = named.groups()
        assigns = "=" in joint or name.startswith("-") or (":" in joint and not name.endswith("Error"))
        if named.start() < done or not assigns or not is_credential(name):
            continue
        value = _VALUE.match(text, named.end())
        if value and value[0].lower() not in _NO_VALUE and not value[0].startswith("--"):
            pieces += [text[done : named.end()], MASK]
            done = value.end()
    return "".join([*pieces, text[done:]])


def mask(value: Any, name: str = "") -> Any:
    """A copy of JSON-like data in which every value under a credential's name is masked."""
    if is_credential(name) and str(value).lower() not in _NO_VALUE:
        return MASK
    if isinstance(value, Mapping):
        return {key: mask(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [mask(item) for item in value]
    return mask_text(value) if isinstance(value, str) else value


def _credential_arguments(command: Sequence[str]) -> dict[int, str]:
    """The credentials in a command, by the index of the argument that ends with each."""
    found = {}
    for index, argument in enumerate(command):
        name, equals, value = argument.partition("=")
        flag = command[index - 1] if index else ""
        if re.fullmatch(r"-[\w.-]+", flag) and is_credential(flag) and not argument.startswith("--"):
            found[index] = argument
        elif equals and re.fullmatch(r"[\w.+-]+", name) and is_credential(name):
            found[index] = value
    return {index: value for index, value in found.items() if value.lower() not in _NO_VALUE}


def mask_command(command: Sequence[str], secrets: Iterable[str] = ()) -> list[str]:
    found, known = _credential_arguments(command), list(secrets)
    return [
        argument.removesuffix(found[index]) + MASK if index in found else mask_text(argument, known)
        for index, argument in enumerate(command)
    ]


def known_secrets(command: Sequence[str] | None = None, named: Mapping[str, Any] | None = None) -> set[str]:
    """The credentials on a command line and among named values; by default this process's own."""
    values = set(_credential_arguments(sys.argv if command is None else command).values())
    values |= {str(value) for name, value in (os.environ if named is None else named).items() if is_credential(name)}
    return {value for value in values if len(value) >= _SHORTEST_SECRET}
