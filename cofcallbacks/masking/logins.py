"""Finds the password of a login that has no scheme before it: `bob:PASSWORD@host`, `--login bob:PASSWORD`."""

import re
from collections.abc import Iterator

from cofcallbacks.masking.settings import FILE_ENDING

# Every repeat is bounded, since any word may start a match.
_AT_HOST = re.compile(
    r"""(?<![^\s'"=,(\[])
    (?!(?:author|b?cc|contact|e?-?mail|from|mailto|to):)
    [\w.%+-]{1,64}(?:@[\w.-]{1,64})?:(?![/:])(?P<password>[^\s'"]{1,128})@(?P<host>[\w\[/][\w.:(\[\]-]{0,100})""",
    re.VERBOSE | re.IGNORECASE,
)
# The last two are the ways of Go's MySQL driver.
_SURELY_A_HOST = re.compile(r"\d+(?:\.\d+){3}|\[[\da-f:]+\]|localhost|[a-z][\w.-]*:\d{2,5}\b|(?:tcp|unix)\(")
# `hub:model@main`, `ubuntu:22.04@sha256:...`, `metric:recall@10`, `lora:adapter@best.pt`
_VERSION = re.compile(
    rf"(?:main|master|latest|best|last|head|[a-z]|[\da-f]{{7,}}|.*{FILE_ENDING})\.?\Z"
    r"|sha\d|\d|(?:v|step|epoch|iter|ckpt|checkpoint|top)[_-]?\d",
    re.IGNORECASE,
)
_INDEX = re.compile(r"\d{1,3}")
# `hf:org/model@branch`, and `x[i:j]@weight` in a traceback.
_PATH_OR_CODE = re.compile(r"[\w.-]+(?:/[\w.-]+)+|.*[)\]]")
_LOGIN_NAME = re.compile(r"(?:\A-u|\A--(?:proxy-)?user|login)\Z", re.IGNORECASE)
_LOGIN = re.compile(r"[a-z][\w.@-]*:(?![$/])(\S+)", re.IGNORECASE)


def _logs_in(password: str, host: str) -> bool:
    if _INDEX.fullmatch(password):  # `cuda:0@node1`
        return False
    return bool(_SURELY_A_HOST.match(host)) or not (_VERSION.match(host) or _PATH_OR_CODE.fullmatch(password))


def password_spans(text: str, name: str) -> Iterator[tuple[int, int]]:
    if _LOGIN_NAME.search(name) and (login := _LOGIN.fullmatch(text)):
        yield login.span(1)
    for found in _AT_HOST.finditer(text) if "@" in text else ():
        if _logs_in(found["password"], found["host"]):
            yield found.span("password")
