"""Names a model's modules, and gives repeated blocks one name."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from torch.nn import Module, ModuleList

from cofcallbacks.probes.modules.private import WRAPPED


class Named(NamedTuple):
    module: Module
    path: str
    # The path, with a star for the number of each repeated block.
    rolled_up: str


def _unwrapped(module: Module, is_root: bool = False) -> Module:
    children = dict(module.named_children())
    # DDP and its kin call it `module`. Further down, that is a name which users give too.
    names = [*WRAPPED, *(["module"] if is_root and len(children) == 1 else [])]
    return next((_unwrapped(children[name], is_root) for name in names if name in children), module)


def _below(parent: Module, path: str, rolled_up: str, seen: set[int]) -> Iterator[Named]:
    children = {name: _unwrapped(child) for name, child in parent.named_children()}
    kinds = [type(child) for name, child in children.items() if name.isdecimal()]
    repeats = len(kinds) > 1 and len(set(kinds)) == 1
    for name, child in children.items():
        if id(child) not in seen:
            seen.add(id(child))
            named = Named(child, path + name, rolled_up + ("*" if repeats and name.isdecimal() else name))
            yield named
            yield from _below(child, f"{named.path}.", f"{named.rolled_up}.", seen)


def named_modules(model: Module) -> Iterator[Named]:
    """The model has its class's name. A loop's models come as a list, and of several, each one's parts bear it too."""
    is_a_list = isinstance(model, ModuleList) and type(model).forward is Module.forward
    roots = [_unwrapped(root, is_root=True) for root in (model.children() if is_a_list else [model])]
    parts = {id(part) for root in roots for part in root.modules() if part is not root}
    roots = [root for root in roots if id(root) not in parts]
    seen = set(map(id, roots))
    turns: Counter[str] = Counter()
    for root in roots:
        turns[kind := type(root).__name__] += 1
        name = kind if turns[kind] == 1 else f"{kind}#{turns[kind]}"
        prefix = f"{name}." if len(roots) > 1 else ""
        yield Named(root, name, name)
        yield from _below(root, prefix, prefix, seen)
