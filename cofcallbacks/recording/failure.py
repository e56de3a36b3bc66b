"""An exception, as the record keeps it."""

import traceback
from collections import deque
from collections.abc import Iterator
from typing import Any

from cofcallbacks.errors import describe, means_oom
from cofcallbacks.masking import known_secrets, mask_text

_ERROR_CHARS_MOST = 2_000
_TRACEBACK_CHARS_MOST = 20_000

# Not the errors themselves, whose tracebacks would keep a model alive.
_recorded: deque[int] = deque(maxlen=8)


def _identity(error: BaseException) -> int:
    return hash((id(error), describe(error)))


def is_recorded(error: BaseException) -> bool:
    return _identity(error) in _recorded


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and those that led to it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def status_of(error: BaseException) -> str:
    if type(error) is SystemExit:
        return "failed" if error.code else "completed"
    # Lightning turns SIGTERM into a subclass of SystemExit.
    if isinstance(error, KeyboardInterrupt | SystemExit):
        return "interrupted"
    # Only a stated cause: a retry that fails for another reason still has the first error as its context.
    return "oom" if any(means_oom(describe(e)) for e in (error, error.__cause__) if e) else "failed"


def failure_text(error: BaseException, settings_secrets: set[str]) -> dict[str, Any]:
    _recorded.append(_identity(error))
    secrets = known_secrets() | settings_secrets
    return {
        "error": mask_text(describe(error), secrets)[:_ERROR_CHARS_MOST],
        "traceback": mask_text("".join(traceback.format_exception(error)), secrets)[-_TRACEBACK_CHARS_MOST:],
    }
