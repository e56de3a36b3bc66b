"""What masking hides, as far as it tells one run from another.

Masking errs towards hiding, and a run's identity must err the other way. A sure credential is left out, so that it can
be rotated. Whatever else is hidden may be a setting, and counts. It may be a weak password too, so it is only ever
stored as passwords are: salted, and slow to try.
"""

import functools
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from cofcallbacks.masking import MASK, is_credential, mask, mask_text
from cofcallbacks.masking.shapes import looks_random, shaped_spans
from cofcallbacks.masking.text import secret_spans

# About 0.1 s and 32 MiB for each try.
_SCRYPT = {"n": 2**15, "r": 8, "p": 1, "maxmem": 2**26, "dklen": 16}
_LOOK_BACK_CHARS = 200
_GENERATED_CHARS_LEAST = 20
_BARE_RANDOM = re.compile(r"[A-Za-z0-9+/=]{32,}")
_IN_URL = re.compile(r"://\S*\Z")
_HEX = re.compile(r"[0-9a-f]{32,}")
_NAME = re.compile(r"[\w.-]*\w")
# Models have tokens and passes too.
_EVERYDAY_NAME = re.compile(r"(.*\.|\W*)(token|pass|auth)", re.IGNORECASE)
# Names in small letters are most of a file's long words, and no token looks like that.
_LONG_WORD = re.compile(r"(?<![\w.-])(?![a-z_.]+(?![\w.-]))[\w.-]{20,}")
# `api_key="..."`, `environ["API_KEY"] = "..."`, `setdefault("API_KEY", "...")` and `login(key="...")`.
_NAMED_LITERAL = re.compile(
    r"""(?<!\w)(?P<login>login\(\s*)?(?P<name>\w+)(?:['"]?\]? *[=:]|(?<=[A-Z])['"],) *"""
    r"""(?P<quote>['"])(?P<value>[^\s'"{}\\]+)(?P=quote)"""
)


def _is_generated(value: str) -> bool:
    return len(value) >= _GENERATED_CHARS_LEAST and (looks_random(value) or bool(_HEX.fullmatch(value)))


def _is_sure(name: str, value: str) -> bool:
    return is_credential(name) and (not _EVERYDAY_NAME.fullmatch(name) or _is_generated(value))


def _has_a_sure_shape(value: str, before: str = "") -> bool:
    """Of what is masked by its shape. Mere randomness may be a data set's id, and `a:b@c` need be no login."""
    is_issued = len(value) >= _GENERATED_CHARS_LEAST and not _BARE_RANDOM.fullmatch(value)
    return is_issued or bool(_IN_URL.search(before))


def _doubtful_in_text(text: str) -> Iterator[str]:
    shaped, name, done = {text[start:end] for start, end in shaped_spans(text)}, "", 0
    for start, end in sorted(secret_spans(text)):
        # The items of a list all go by the name before the first.
        name = [name, *_NAME.findall(text[max(done, start - _LOOK_BACK_CHARS) : start])][-1]
        done, value = max(done, end), text[start:end].strip("'\"")
        before = text[max(0, start - _LOOK_BACK_CHARS) : start]
        if not _is_sure(name, value) and not (value in shaped and _has_a_sure_shape(value, before)):
            yield value


def doubtful(value: Any, name: str = "", shown: Any = None) -> Iterator[str]:
    """What `mask` hides of a value, without the sure credentials. `shown` is the masked value, if that is at hand."""
    shown = mask(value, name) if shown is None else shown
    if shown == value or _is_sure(name, str(value)):
        return
    if isinstance(shown, Mapping):
        for key in sorted(shown):
            yield from doubtful(value[key], key, shown[key])
    elif isinstance(shown, list):
        for item, masked in zip(value, shown, strict=True):
            # A list may be a command's arguments, each the name of the next.
            flag, equals, rest = str(item).partition("=")
            yield from doubtful(rest, flag, MASK) if masked == flag + equals + MASK else doubtful(item, name, masked)
            name = item if isinstance(item, str) and masked == item else name
    elif isinstance(value, str) and shown == mask_text(value):
        yield from _doubtful_in_text(value)
    elif shown != MASK or mask_text(str(value)) != MASK:
        yield str(value)


@functools.cache
def _slow_digest(text: str, salt: str) -> str:
    return hashlib.scrypt(text.encode(), salt=hashlib.sha256(salt.encode()).digest(), **_SCRYPT).hex()


def sealed(hidden: list[str], salt: Any) -> list[str]:
    """Stands for the hidden values in a digest. Empty where there are none."""
    if all(map(_is_generated, hidden)):  # No dictionary has these, and a data set may hold thousands.
        return [hashlib.sha256(json.dumps(value).encode()).hexdigest() for value in hidden]
    return [_slow_digest(json.dumps(hidden), json.dumps(salt, sort_keys=True))]


def config_without_credentials(text: str) -> str:
    masked = mask_text(text)
    return masked if masked == text else "\0".join([masked, *sealed(list(_doubtful_in_text(text)), masked)])


def _literal_without_credential(found: re.Match[str]) -> str:
    name, value = found["name"], found["value"]
    is_sure = _is_generated(value) if found["login"] else _is_sure(name, value) and mask(value, name) == MASK
    return found[0][: found.start("quote") - found.start()] + MASK if is_sure else found[0]


def code_without_credentials(text: str) -> str:
    """Only a literal can be one: `token = words[0]` is no secret, and an edit of it matters."""
    text = _LONG_WORD.sub(lambda word: mask_text(word[0]) if _has_a_sure_shape(word[0]) else word[0], text)
    return _NAMED_LITERAL.sub(_literal_without_credential, text)
