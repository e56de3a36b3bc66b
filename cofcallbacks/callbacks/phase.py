"""`cofphase`: gives the time of any code to a phase, in a loop or under a trainer."""

import contextlib
import functools
import re
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from torch.compiler import is_dynamo_compiling

from cofcallbacks.errors import InputError
from cofcallbacks.recording.bystanders import bystanders
from cofcallbacks.recording.recording import under_way

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_NAME_CHARS_MOST = 64
# A phase's column is its name and `_s`, and these would meet another column of the steps.
_TAKEN = re.compile(r"step|start|gc|own|(host|lag)_.*", re.IGNORECASE)


class Phase:
    """Within compiled code it does nothing, and breaks no graph."""

    def __init__(self, name: str) -> None:
        self._name = name
        # By thread, since one object may be entered again inside itself, and anywhere.
        self._entered: dict[int, list[contextlib.AbstractContextManager[None]]] = {}

    def __enter__(self) -> None:
        if not is_dynamo_compiling():
            holding = _holding(self._name)
            holding.__enter__()
            self._entered.setdefault(threading.get_ident(), []).append(holding)

    def __exit__(self, *error: object) -> None:
        if not is_dynamo_compiling() and (entered := self._entered.get(threading.get_ident())):
            entered.pop().__exit__(*error)  # type: ignore[arg-type]

    def __call__(self, function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        name = self._name

        @functools.wraps(function)
        def in_phase(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            if is_dynamo_compiling():
                return function(*args, **kwargs)
            with _holding(name):
                return function(*args, **kwargs)

        return in_phase


def _holding(name: str) -> contextlib.AbstractContextManager[None]:
    if bystanders:
        bystanders[-1].name_phase(name)
    if under_way and under_way[-1].thread == threading.get_ident():
        return under_way[-1].phase(name, is_users=True)
    return contextlib.nullcontext()


def cofphase(name: str) -> Phase:
    """A `with` block or a decorator. `name` is one of our phases, or your own. Outside a recording it does nothing."""
    if is_dynamo_compiling():
        return contextlib.nullcontext()  # type: ignore[return-value]
    if not isinstance(name, str):
        raise InputError(f'The name must be text, not {name!r}. Decorate with @cofphase("name").')
    if not (0 < len(name) <= _NAME_CHARS_MOST and name.isprintable() and name.strip()):
        raise InputError(f"A phase's name must be printable, and of 1 to {_NAME_CHARS_MOST} characters, not {name!r}.")
    if _TAKEN.fullmatch(name):
        raise InputError(
            f"{name!r} cannot name a phase, since the table of steps has a column {name}_s. Choose another."
        )
    return Phase(name)
