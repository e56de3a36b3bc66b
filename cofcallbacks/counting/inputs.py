"""The sizes of a batch's inputs. Counted FLOPs can be scaled to another batch only if these all grow alike."""

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from torch import Tensor

from cofcallbacks.counting.parts import Parts, parts_of
from cofcallbacks.counting.texts import Conventions, Text

# Beside a text, these describe it.
_DESCRIBING = ("mask", "position")
# Boxes and key points have fewer numbers each. A model's features have more.
_FEATURES_LEAST = 8
_TOLERANCE = 0.05


def _is_float(array: Any) -> bool:
    return array.is_floating_point() if isinstance(array, Tensor) else bool(array.dtype.kind == "f")


def _is_input(array: Any) -> bool:
    """Not a class for each sample, nor an image's boxes, whose number costs next to nothing."""
    return len(array.shape) > 1 and (array.shape[-1] >= _FEATURES_LEAST or not _is_float(array))


def _beside_texts(parts: Parts) -> list[Any]:
    """What is neither a text nor a value for each of its tokens: an image, a sound, another kind of text."""
    shapes = [text.shape for text in parts.texts]
    values = [
        value
        for entries in parts.with_texts
        for key, value in entries.items()
        if not any(word in str(key) for word in _DESCRIBING)
        and not (key == "labels" and isinstance(value, Tensor) and value.is_floating_point())
    ]
    arrays = (array for value in values for array in parts_of(value).arrays)
    return [array for array in arrays if not any(array.shape[: len(shape)] == shape for shape in shapes)]


def _targets(texts: Sequence[Text], known: Conventions) -> list[Tensor]:
    return [targets for text in texts if (targets := text.targets(known)) is not None]


def other_inputs(parts: Parts, known: Conventions) -> list[int]:
    """The elements of each input that is not one of `parts.texts`, in the batch's order."""
    if parts.texts:
        targets = _targets(parts.texts, known)
        # A decoder's targets are listed once, even where they happen to have the text's shape.
        beside = [array for array in _beside_texts(parts) if not any(array.shape == each.shape for each in targets)]
        return [math.prod(array.shape) for array in filter(_is_input, (*targets, *parts.arrays, *beside))]
    sizes = [math.prod(array.shape) for array in parts.arrays]
    largest = [max(sizes)] if sizes else []  # Whatever its shape: a point cloud looks like boxes.
    return largest + [size for size, array in zip(sizes, parts.arrays, strict=True) if _is_input(array)]


def summed(first: Sequence[int], second: Sequence[int], sign: int = 1) -> tuple[int, ...]:
    return tuple(left + sign * right for left, right in zip_longest(first, second, fillvalue=0))


def have_grown_by(factor: float, counted: Sequence[int], later: Sequence[int]) -> bool:
    pairs = zip_longest(counted, later, fillvalue=0)
    return all(abs(now - factor * then) <= _TOLERANCE * factor * then for then, now in pairs)
