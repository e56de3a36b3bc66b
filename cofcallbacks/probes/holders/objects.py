"""Reads any object's insides without running its code: no property, `__getattr__`, `__len__`, `__iter__` or `__eq__`.

So every call here is to a built-in type's own method, and `isinstance` is avoided, since it asks for `__class__`.
"""

import contextlib
import functools
import gc
import types
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch

Attributes = list[tuple[str, object]]

_CONTAINERS = (list, dict, tuple, deque, set, frozenset)
_CACHE: Any = type(functools.lru_cache(len))
_DESCRIPTORS = (types.GetSetDescriptorType, types.MemberDescriptorType)
_ATTRIBUTES_MOST = 5000
# Where a module keeps what reads as its attributes.
_REGISTRIES = ("_modules", "_buffers", "_parameters")


def is_a(value: object, kinds: type | tuple[type, ...]) -> bool:
    return issubclass(type(value), kinds)


def of_class(kind: type, name: str) -> Any:
    """One of the attributes that every class has, past any metaclass."""
    return vars(type)[name].__get__(kind)


def of_array(array: object, name: str) -> Any:
    return getattr(np.ndarray, name).__get__(array)


def base_of(value: object) -> Any:
    """The built-in container that it is, or None."""
    kind = type(value)
    if issubclass(kind, _CONTAINERS):
        return next(base for base in _CONTAINERS if issubclass(kind, base))
    if issubclass(kind, np.ndarray) and of_array(value, "dtype").kind == "O":
        return np.ndarray
    return _CACHE if kind is _CACHE else None


def length(container: Any, base: Any) -> int:
    if base is np.ndarray:
        return int(of_array(container, "size"))
    return int(_CACHE.cache_info(container).currsize if base is _CACHE else base.__len__(container))


def length_most(container: Any, base: Any) -> int | None:
    if base is _CACHE:
        return _CACHE.cache_info(container).maxsize  # type: ignore[no-any-return]
    return vars(deque)["maxlen"].__get__(container) if base is deque else None


def items(container: Any, base: Any, count: int, newest: bool = False) -> list[object]:
    """The first or the last few. Of a dict, the values."""
    if base is _CACHE:
        return _cached(container, count)
    if base is np.ndarray:
        return list(of_array(container, "flat")[:count])
    if base is dict:
        return _taken(reversed(dict.values(container)) if newest else iter(dict.values(container)), count)
    if base is tuple and newest:
        return list(tuple.__getitem__(container, slice(-1, -count - 1, -1)))
    return _taken(base.__reversed__(container) if newest and base in (list, deque) else base.__iter__(container), count)


def newest_keys(mapping: Any, count: int) -> list[object]:
    return _taken(dict.__reversed__(mapping), count)


def _taken(values: Iterator[Any], count: int) -> list[Any]:
    try:
        return list(islice(values, count))
    except RuntimeError:  # Another thread has changed it.
        return []


def _cached(cache: Any, count: int) -> list[object]:
    """An lru_cache shows its results only to the garbage collector: one by one if it is bounded, else as a dict."""
    info, held = _CACHE.cache_info(cache), gc.get_referents(cache)
    if info.maxsize is None:
        tables = [each for each in held if type(each) is dict and each is not vars(cache)]
        return items(tables[0], dict, count, newest=True) if tables else []
    # Each entry is a key, a result, and in some versions the entry's type.
    entries = [each for each in held[: 3 * info.currsize + 1] if not is_a(each, type)][: 2 * info.currsize]
    return entries[1::2][::-1][:count]


def named(namespace: Any) -> Attributes:
    pairs = _taken(iter(dict.items(namespace)), _ATTRIBUTES_MOST)
    return [(name, value) for name, value in pairs if type(name) is str and not name.startswith("__")]


class Layouts:
    """Reads instances' attributes. It remembers each class's layout, so it must not outlive a look."""

    def __init__(self) -> None:
        self._descriptors: dict[int, list[tuple[str, Any]]] = {}

    def attributes(self, value: object) -> Attributes:
        found: Attributes = []
        for name, descriptor in self._of(type(value)):
            with contextlib.suppress(AttributeError, TypeError):  # An empty slot, or another class's.
                held = descriptor.__get__(value)
                found += [(name, held)] if name != "__dict__" else named(held) if is_a(held, dict) else []
        if not is_a(value, torch.nn.Module):
            return found
        members = [pair for name, held in found if name in _REGISTRIES and is_a(held, dict) for pair in named(held)]
        # Each module has a dozen empty tables of hooks.
        own = [(name, held) for name, held in found if name not in _REGISTRIES and not _is_idle(name, held)]
        return own + members

    def _of(self, kind: type) -> list[tuple[str, Any]]:
        if id(kind) not in self._descriptors:
            found: dict[str, Any] = {}
            for base in of_class(kind, "__mro__"):
                space = of_class(base, "__dict__")
                for name in list(space) if "__slots__" in space else ("__dict__",):
                    if is_a(space.get(name), _DESCRIPTORS) and name != "__weakref__":
                        found.setdefault(name, space[name])
            self._descriptors[id(kind)] = list(found.items())
        return self._descriptors[id(kind)]


def _is_idle(name: str, held: Any) -> bool:
    return "_hooks" in name and is_a(held, dict) and not dict.__len__(held)


def captured(function: Any) -> Attributes:
    """What a function keeps from call to call: its closure, its defaults and its attributes."""
    code, found = function.__code__, named(vars(function))
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # Not assigned yet.
            found.append((name, cell.cell_contents))
    arguments = code.co_varnames[: code.co_argcount]
    return found + list(zip(reversed(arguments), reversed(function.__defaults__ or ()), strict=False))
