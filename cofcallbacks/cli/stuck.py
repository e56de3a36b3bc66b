"""The options that `cof run` and `cof-sweep` share for a job that is stuck."""

import math
from typing import Annotated

import typer

from cofcallbacks.errors import InputError


def _positive(time_s: float | None) -> float | None:
    if time_s is not None and not 0 < time_s < math.inf:
        raise InputError(f"--stuck-after takes a positive number of seconds, not {time_s:g}.")
    return time_s


EndStuck = Annotated[bool, typer.Option("--end-stuck", help="End a job that is stuck, once its stacks are saved.")]
StuckAfter = Annotated[
    float | None,
    typer.Option(
        "--stuck-after",
        metavar="SECONDS",
        callback=_positive,
        help="For how long a rank may make no progress before it counts as stuck. Default: 30.",
    ),
]
