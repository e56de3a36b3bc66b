"""From a grid's parameters to its configurations."""

import itertools
import json
import math
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

from cofcallbacks.errors import InputError, log, suggest
from cofcallbacks.masking import mask
from cofcallbacks.sweep.source import Problems
from cofcallbacks.sweep.spelling import as_number

RUNS_MOST = 100_000

Axes = dict[str, Sequence[Any]]
Configuration = dict[str, Any]

_SPEC_KEYS = ("values", "value", "parameters", "min", "max", "q", "distribution", "probabilities")
_GRID_DISTRIBUTIONS = ("constant", "categorical", "int_uniform", "q_uniform")


def identity(value: Any) -> Any:
    """Equal for the values that mean the same. To Python, True is 1."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    return json.dumps(value, sort_keys=True)


def _as_listed(value: Any, values: Sequence[Any]) -> Any:
    """The identity of the axis's value that is meant. 0.1 means 0.10, unless the axis has both."""
    if identity(value) in map(identity, values):
        return identity(value)
    return identity(next((each for each in values if identity(as_number(each)) == identity(as_number(value))), value))


def refuse_if_too_many(runs: int) -> None:
    if runs > RUNS_MOST:
        count = f"{runs:,}" if runs < 10**15 else "more than 10^15"
        raise InputError(f"The grid has {count} runs, and the limit is {RUNS_MOST:,}. Shorten an axis, or split it.")


def _steps(spec: Mapping[str, Any]) -> Sequence[Any] | None:
    """W&B's ranges that a grid can walk: whole numbers, or multiples of `q`."""
    low, high, step = map(as_number, (spec.get("min", ""), spec.get("max", ""), spec.get("q", 1)))
    if not all(type(bound) in (int, float) and math.isfinite(bound) for bound in (low, high, step)) or step <= 0:
        return None
    if "q" not in spec and spec.get("distribution") != "q_uniform" and not (type(low) is type(high) is int):
        return None
    first, stride = Decimal(str(low)), Decimal(str(step))
    count = math.floor((Decimal(str(high)) - first) / stride) + 1
    refuse_if_too_many(count)
    kind = int if type(low) is type(step) is int else float
    return [kind(first + index * stride) for index in range(count)]


def _values(spec: Any, place: str, problems: Problems) -> Sequence[Any] | None:
    if not isinstance(spec, dict):
        return spec if isinstance(spec, list) else [spec]
    unknown = [key for key in spec if key not in _SPEC_KEYS]
    for key in unknown:
        problems.add(f"{place}.{key}", f"unknown key. {suggest(key, _SPEC_KEYS[:3])}")
    if "values" in spec and "value" in spec:
        problems.add(place, "has both `values` and `value`. Keep one.")
    elif "value" in spec:
        return [spec["value"]]
    elif isinstance(spec.get("values"), list):
        return list(spec["values"])
    elif "values" in spec:
        problems.add(f"{place}.values", "must be a list.")
    elif spec.get("distribution", "constant") in _GRID_DISTRIBUTIONS and (steps := _steps(spec)) is not None:
        return steps
    elif not unknown:
        problems.add(place, "a grid cannot draw from a distribution. List the `values`.")
    return None


def read_axes(parameters: Mapping[str, Any], problems: Problems, prefix: str = "") -> Axes:
    """A fixed parameter is an axis of one value. W&B's nested parameters get dotted names."""
    axes: Axes = {}
    for key, spec in parameters.items():
        name = prefix + key
        if not key or key.startswith("-") or "=" in key or any(char.isspace() for char in key):
            problems.add(f"parameters.{name}", "a name has no spaces, no `=` and no leading hyphens.")
        if isinstance(spec, dict) and set(spec) == {"parameters"} and isinstance(spec["parameters"], dict):
            found = read_axes(spec["parameters"], problems, f"{name}.")
        else:
            values = _values(spec, f"parameters.{name}", problems)
            found = {name: values or [None]}
            if values is not None and not values:
                problems.add(f"parameters.{name}", "the axis is empty. Give it a value, or remove it.")
            elif values and len({identity(value) for value in values}) < len(values):
                problems.add(f"parameters.{name}", "a value is listed twice. To run it again, use `repeats`.")
        for repeated in found.keys() & axes.keys():
            problems.add(f"parameters.{repeated}", "this key is repeated. Keep one.")
        axes |= found
    return axes


def check_entries(axes: Axes, exclude: list[Configuration], include: list[Configuration], problems: Problems) -> None:
    for index, entry in enumerate(exclude):
        if not entry:
            problems.add(f"exclude[{index}]", "an empty entry would drop everything.")
        for name, value in entry.items():
            if name not in axes:
                problems.add(f"exclude[{index}].{name}", f"no such parameter. {suggest(name, axes)}")
            elif _as_listed(value, axes[name]) not in map(identity, axes[name]):
                log.warning("exclude[%d] drops nothing: %s is never %r.", index, name, mask(value, name))
    for index, entry in enumerate(include):
        for name in (name for name, values in axes.items() if len(values) > 1 and name not in entry):
            problems.add(f"include[{index}]", f"must set the axis {name!r}.")
        for name in entry.keys() - axes.keys():
            problems.add(f"include[{index}].{name}", f"no such parameter. {suggest(name, axes)}")


def size(axes: Axes) -> int:
    return math.prod(len(values) for values in axes.values())


def expand(
    axes: Axes, exclude: Sequence[Configuration] = (), include: Sequence[Configuration] = ()
) -> list[Configuration]:
    """The last axis changes fastest."""
    dropped: dict[tuple[str, ...], set[tuple[Any, ...]]] = {}
    for entry in exclude:
        dropped.setdefault(tuple(entry), set()).add(tuple(_as_listed(v, axes[name]) for name, v in entry.items()))
    product = (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
    kept = [
        configuration
        for configuration in product
        if not any(tuple(identity(configuration[name]) for name in names) in keys for names, keys in dropped.items())
    ]
    fixed = {name: values[0] for name, values in axes.items()}
    return kept + [fixed | entry for entry in include]
