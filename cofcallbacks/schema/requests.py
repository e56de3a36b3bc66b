"""What `cof profile` asks of a running rank, and what the rank answers in its status."""

from msgspec import Struct

from cofcallbacks.schema.kinds import Facts

PROFILED_STEPS, PROFILED_STEPS_MOST = 3, 100


class Request(Struct, frozen=True):
    # Counts the requests to one segment.
    number: int
    steps: int
    # A rank that is already past it starts as soon as it can.
    first_step: int = 0


class Answer(Struct, frozen=True, omit_defaults=True):
    request: int
    # Within the record. Without one, `why_not` is set.
    trace: str | None = None
    first_step: int | None = None
    last_step: int | None = None
    why_not: str | None = None


class RequestFacts(Facts):
    """A rank that has none takes no requests."""

    key = "requests"
    # The latest few.
    answers: tuple[Answer, ...] = ()
    # Why it takes no more.
    why_closed: str | None = None
