"""Expected errors, and the one way in which measuring gives up."""

import difflib
import os
import sys
from collections.abc import Iterable

from cofcallbacks.stderr import Log

log = Log("cofcallbacks")

# How torch's allocators, CUDA's libraries and Python word it.
_OOM_WORDS = ("out of memory", "outofmemoryerror", "can't allocate memory", "_alloc_failed", "memoryerror")


class CofError(Exception):
    """The work failed. The message names the cause and the remedy."""

    exit_status = 1


class InputError(CofError, ValueError):
    """The input is bad, and nothing was started."""

    exit_status = 2


class Unavailable(CofError):
    """This machine cannot measure something. That is a fact to record, not a fault."""


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def ends_the_process(error: BaseException) -> bool:
    """For `sys.last_value`, which a prompt, a notebook and pytest also set for errors that they outlive."""
    return error.__traceback__ is not None and error.__traceback__.tb_frame.f_back is None and not hasattr(sys, "ps1")


def means_oom(error_text: str) -> bool:
    lowered = error_text.lower()
    return any(word in lowered for word in _OOM_WORDS)


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence to append to a complaint about `word`."""
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    if close:
        return f"Did you mean {by_lower_case[close[0]]!r}?"
    return f"Choose from: {', '.join(by_lower_case.values())}."


def is_strict() -> bool:
    return os.environ.get("COF_STRICT") == "1"


def is_disabled() -> bool:
    return os.environ.get("COF_DISABLE") == "1"


def give_up(what: str, error: Exception) -> str:
    """Warn that `what` is switched off, and return the reason for the record. COF_STRICT=1 raises instead."""
    if is_strict():
        raise error
    reason = f"switched off after {describe(error)}"
    log.warning("cofcallbacks: %s was %s. Training goes on.", what, reason)
    return reason
