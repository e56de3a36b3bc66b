"""An exception, as the record keeps it."""

import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator

from cofcallbacks.errors import describe, means_oom
from cofcallbacks.masking import known_secrets, mask_text
from cofcallbacks.schema.status import Failure, Status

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


def status_of(error: BaseException) -> Status:
    if type(error) is SystemExit:
        return "failed" if error.code else "completed"
    # Lightning turns SIGTERM into a subclass of SystemExit.
    if isinstance(error, KeyboardInterrupt | SystemExit):
        return "interrupted"
    # Only a stated cause: a retry that fails for another reason still has the first error as its context.
    return "oom" if any(means_oom(describe(e)) for e in (error, error.__cause__) if e) else "failed"


def failure_of(error: BaseException, step: int, phase: str, named_values: Callable[[], dict[str, object]]) -> Failure:
    """`named_values`: the user's settings, whose secrets the text must not quote."""

    def masked() -> Failure:
        secrets = known_secrets() | known_secrets([], named_values())
        text = mask_text(describe(error), secrets)[:_ERROR_CHARS_MOST]
        lines = mask_text("".join(traceback.format_exception(error)), secrets)[-_TRACEBACK_CHARS_MOST:]
        return Failure(step, phase, text, lines, time_s)

    time_s = time.time()
    _recorded.append(_identity(error))
    try:
        return masked()
    except Exception:
        # Not ours: Lightning's handler of SIGTERM broadcasts, and so raises here once another rank is dead.
        return masked()
