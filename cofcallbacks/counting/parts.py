"""Takes a batch apart, at a cost that does not grow with what it holds."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from numpy import ndarray
from torch import Tensor

from cofcallbacks.counting.texts import Text, texts_in

_DEPTH_MOST = 3
_ITEMS_MOST = 8
_KEYS_MOST = 64
_PARTS_MOST = 96
_PLAIN = (int, float, str, bytes)


@dataclass(slots=True)
class Parts:
    shapes: list[tuple[int, ...]]
    texts: list[Text]
    # By depth, the length of the first list whose items are alike, as a list of samples' are.
    lengths: dict[int, int]
    # The tensors outside the mappings that hold a text, and those mappings.
    arrays: list[Any]
    with_texts: list[Mapping[Any, Any]]
    # Whether every tensor was seen.
    whole: bool = True


def parts_of(batch: Any) -> Parts:
    parts, level, left = Parts([], [], {}, [], []), [batch], _PARTS_MOST
    for depth in range(_DEPTH_MOST + 1):
        items, level = level, []
        if len(items) > left:
            items, parts.whole = items[:left], False
        left -= len(items)
        for item in items:
            if type(item) is dict:
                level += _values(item, parts)
            elif isinstance(item, (Tensor, ndarray)):
                if shape := item.shape:
                    parts.shapes.append(shape)
                    parts.arrays.append(item)
            elif isinstance(item, (list, tuple)):
                level += _items(item, depth, parts)
            elif isinstance(item, Mapping):
                level += _values(item, parts)
            elif hasattr(type(item), "__dataclass_fields__"):
                level += _values(getattr(item, "__dict__", {}), parts)
        if not level:
            break
    return parts


def _values(mapping: Mapping[Any, Any], parts: Parts) -> list[Any]:
    entries = mapping
    if len(mapping) > _KEYS_MOST:
        entries, parts.whole = dict(islice(mapping.items(), _KEYS_MOST)), False
    if texts := texts_in(entries):
        # What stands beside a text may have any shape: a vision model's patches, for one.
        parts.texts += texts
        parts.with_texts.append(entries)
        parts.shapes += [text.shape for text in texts]
        return []
    return list(entries.values())


def _items(items: list[Any] | tuple[Any, ...], depth: int, parts: Parts) -> list[Any]:
    if not items:
        return []
    first, last = items[0], items[-1]
    if type(first) is type(last) and (not isinstance(first, Tensor) or _are_samples(first, last, len(items))):
        parts.lengths.setdefault(depth, len(items))
    if len(items) <= _ITEMS_MOST:
        return list(items)
    if isinstance(first, _PLAIN) and isinstance(last, _PLAIN):
        return []
    parts.whole = False
    return [first, last]


def _are_samples(first: Tensor, last: Tensor, length: int) -> bool:
    """A few tensors are more likely an input and its target, unless they have an image's three dimensions."""
    return (length > 3 or first.dim() == 3) and first.dim() == last.dim() and first.dtype == last.dtype
