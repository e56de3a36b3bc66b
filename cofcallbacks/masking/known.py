"""Collects the secrets that a process was given, so that they can be masked where an error quotes them bare."""

import contextlib
import functools
import heapq
import itertools
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

from cofcallbacks.masking import names
from cofcallbacks.masking.shapes import is_secret
from cofcallbacks.masking.text import secret_spans
from cofcallbacks.masking.values import arguments

# Shorter values, such as `1`, would be found all over a text.
_SHORTEST_SECRET = 6
# Hyperparameters can hold a vocabulary or a whole data set.
_ITEMS_MOST = 10_000
_ITEMS_OF_ONE_MOST = 2_000
_CHARS_MOST = 100_000
_CHARS_OF_ONE_MOST = 10_000

# Other objects are not entered: a model or a logger leads to everything in the process.
_HOLDS_SETTINGS = re.compile(r"(Namespace|Config|ConfigDict|Settings|BaseModel)$")
_SCHEME = re.compile(r"^(Bearer|Basic|Token) ")
_LISTED = re.compile(r"[^\s,\[\]'\"]+")


def _omegaconf_items(config: Any, keys: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    """Reading an interpolation runs the user's resolver, so only a credential's is read."""
    is_interpolation = sys.modules["omegaconf"].OmegaConf.is_interpolation
    for key in keys:
        value = None
        with contextlib.suppress(Exception):  # Such as a value that is still `???`.
            if names.is_credential(str(key)) or not is_interpolation(config, key):
                value = config[key]
        yield key, value


def _items(value: Any) -> Iterable[tuple[Any, Any]]:
    kind = type(value)
    if kind.__module__.startswith("omegaconf."):
        return _omegaconf_items(value, value if isinstance(value, Mapping) else range(len(value)))
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple | set | frozenset):
        return zip(getattr(kind, "_fields", itertools.count()), value, strict=False)
    if hasattr(kind, "__dataclass_fields__"):
        return ((field, getattr(value, field, None)) for field in kind.__dataclass_fields__)
    return vars(value).items() if any(_HOLDS_SETTINGS.search(base.__name__) for base in kind.__mro__) else ()


def _leaves(root: Any) -> Iterator[tuple[str, str]]:
    """Each text below `root`, with its name. Small containers go first, so that a huge one cannot hide them."""
    order = itertools.count()
    waiting: list[tuple[int, int, str, Any]] = [(1, next(order), "", root)]
    # It holds the containers too, since the id of a freed one may be used again.
    seen: dict[tuple[int, str], Any] = {}
    items_left = _ITEMS_MOST
    while waiting and items_left > 0:
        crowd, _, outer, container = heapq.heappop(waiting)
        if (id(container), outer) in seen:
            continue
        seen[id(container), outer] = container
        items: list[tuple[Any, Any]] = []
        with contextlib.suppress(Exception):  # It is the user's object, and may raise anything.
            items.extend(itertools.islice(_items(container), _ITEMS_OF_ONE_MOST))
        items_left -= len(items)
        before = ""
        for key, value in items:
            kind, has_name = type(value), issubclass(type(key), str)
            name = key if has_name and not names.is_credential(outer) else outer
            if issubclass(kind, str):
                # In a list of arguments, each is the name of the next.
                yield (before if not has_name and names.is_credential(before) else name), value
                before = value if len(value) < 100 and not value.isalpha() and "=" not in value else ""
            elif kind is bytes and names.is_credential(name):
                yield name, value[:_CHARS_OF_ONE_MOST].decode(errors="replace")
            elif kind is int and names.is_credential(name) and value.bit_length() < 1000:
                yield name, str(value)
            elif kind not in (int, float, bool, bytes, type(None)):
                heapq.heappush(waiting, (crowd * (len(items) + 1), next(order), name, value))


# Each call of a trainer asks about the same environment and settings again.
@functools.lru_cache(maxsize=512)
def _secrets_in(value: str, name: str, kind: names.Named) -> tuple[str, ...]:
    found: list[str] = []
    whole = [value.strip()] if is_secret(value.strip(), kind, name) else []
    inside = [value[start:end].strip("'\"") for start, end in secret_spans(value, name)]
    for secret in whole + inside:
        found += [secret, _SCHEME.sub("", secret)]
        if secret.startswith("[") or ("," in secret and " " not in secret):
            found += _LISTED.findall(secret)
        if f"://{secret}@" in value:
            password = secret.partition(":")[2]
            found += [password, unquote(password)]
    return tuple(found)


def known_secrets(command: Sequence[str] | None = None, named: Mapping[str, Any] | None = None) -> set[str]:
    """The secrets on a command line and among named values, at any depth; by default this process's own."""
    found: set[str] = set()
    for _, value, name, kind in arguments(sys.argv if command is None else command):
        found.update(_secrets_in(value, name, kind))
    chars_left = _CHARS_MOST
    for name, value in _leaves(os.environ if named is None else named):
        kind = names.named(name)
        if len(value) >= _SHORTEST_SECRET and (chars_left > 0 or kind in names.CERTAIN):
            chars_left -= min(len(value), _CHARS_OF_ONE_MOST)
            found.update(_secrets_in(value[:_CHARS_OF_ONE_MOST], name, kind))
    return {secret for secret in found if len(secret) >= _SHORTEST_SECRET}
