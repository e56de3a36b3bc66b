"""What an object of any kind holds by name, and whose code it is."""

import gc
import itertools
import types
from typing import Any, NamedTuple

import torch

from cofcallbacks.probes.holders import objects, roots
from cofcallbacks.probes.holders.objects import Attributes, is_a, of_class
from cofcallbacks.sampling.places import is_users_file


class Kind(NamedTuple):
    name: str | None
    is_users: bool = False
    is_metric: bool = False
    is_dataset: bool = False
    is_ours: bool = False


class Reader:
    """It remembers classes by their ids, so it must not outlive a look."""

    def __init__(self) -> None:
        self._layouts = objects.Layouts()
        self._classes: dict[int, Kind] = {}

    def read(self, value: Any) -> tuple[Kind, Attributes]:
        if is_a(value, types.FunctionType):
            is_users = is_users_file(value.__code__.co_filename)
            return Kind(value.__code__.co_name, is_users), objects.captured(value) if is_users else []
        if is_a(value, types.GeneratorType):
            is_users, frame = is_users_file(value.gi_code.co_filename), value.gi_frame
            return Kind(value.gi_code.co_name, is_users), roots.locals_of(frame) if frame and is_users else []
        if type(value) is itertools.cycle:  # It keeps its whole first pass, in a list that only the collector shows.
            return Kind("cycle"), [("cycle", held) for held in gc.get_referents(value) if type(held) is list]
        if is_a(value, types.MethodType):
            return Kind(None), [("self", value.__self__)]
        if is_a(value, type):
            holder = self._holder(value)
            return holder, objects.named(dict(of_class(value, "__dict__"))) if holder.is_users else []
        holder = self._holder(type(value))
        if holder.is_ours or is_a(value, types.ModuleType):
            return holder, []
        return holder, self._layouts.attributes(value) + [("class", type(value))] * holder.is_users

    def _holder(self, kind: type) -> Kind:
        if id(kind) not in self._classes:
            bases = of_class(kind, "__mro__")
            packages = {roots.package_of(base) for base in bases}
            self._classes[id(kind)] = Kind(
                of_class(kind, "__name__"),
                roots.is_users_class(kind),
                is_metric=bool(packages & {"torchmetrics", "torcheval"}),
                is_dataset=any(base is torch.utils.data.Dataset for base in bases),
                is_ours=roots.package_of(kind) == "cofcallbacks",
            )
        return self._classes[id(kind)]
