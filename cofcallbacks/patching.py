"""Stand-ins for methods of one object, for the boundaries that no hook marks."""

from collections.abc import Callable
from functools import partial
from typing import Any

_ABSENT = object()


class _StandIn(partial[Any]):
    __wrapped__: Callable[..., Any]

    def __reduce__(self) -> tuple[Any, ...]:
        # A trainer is pickled whenever a loader's spawned worker refers to it. The copy gets the plain method.
        return partial, (self.__wrapped__,)


class Patches:
    def __init__(self) -> None:
        self._undo: list[tuple[Any, str, Any, _StandIn]] = []

    def replace(self, owner: Any, name: str, function: Callable[..., Any], *first_args: Any) -> None:
        stand_in = _StandIn(function, *first_args)
        stand_in.__wrapped__ = getattr(owner, name)
        self._undo.append((owner, name, vars(owner).get(name, _ABSENT), stand_in))
        setattr(owner, name, stand_in)

    def undo(self) -> None:
        while self._undo:
            owner, name, before, stand_in = self._undo.pop()
            if vars(owner).get(name) is not stand_in:
                continue  # Somebody has wrapped ours since, and would lose their wrapper.
            if before is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, before)
