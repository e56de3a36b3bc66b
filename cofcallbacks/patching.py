"""Stand-ins for methods of one object, for the boundaries that no hook marks."""

from collections.abc import Callable
from functools import partial
from typing import Any

Method = Callable[..., Any]

_ABSENT = object()


class _StandIn(partial[Any]):
    __wrapped__: Callable[..., Any]

    def __reduce__(self) -> tuple[Any, ...]:
        # A trainer is pickled whenever a loader's spawned worker refers to it. The copy gets the plain method.
        return partial, (self.__wrapped__,)


class Patches:
    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def replace(self, owner: object, name: str, function: Callable[..., object], *first_args: object) -> None:
        stand_in = _StandIn(function, *first_args)
        stand_in.__wrapped__ = getattr(owner, name)
        self.put(owner, name, stand_in)

    def wrap(self, owner: object, name: str, wrapper: Callable[..., object]) -> None:
        """`wrapper` gets the method first, and then the call's arguments."""
        self.replace(owner, name, wrapper, getattr(owner, name))

    def put(self, owner: object, name: str, value: object) -> None:
        self.on_undo(partial(_restore, owner, name, vars(owner).get(name, _ABSENT), value))
        setattr(owner, name, value)

    def on_undo(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()


def _restore(owner: object, name: str, before: object, ours: object) -> None:
    if vars(owner).get(name) is not ours:
        return  # Somebody has wrapped ours since, and would lose their wrapper.
    if before is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, before)
