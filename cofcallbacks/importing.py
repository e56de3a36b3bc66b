"""Acts on a module once somebody has imported it, without importing it."""

import contextlib
import importlib.abc
import sys
from collections.abc import Callable, Collection, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

from cofcallbacks.errors import give_up


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, names: Collection[str], act: Callable[[ModuleType], None]) -> None:
        self._names, self._act = names, act

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._names:
            return None
        # The finders after us, so that another one like us, which wants the same module, is served too.
        later = sys.meta_path[sys.meta_path.index(self) + 1 :] if self in sys.meta_path else [PathFinder]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and isinstance(spec.loader, SourceFileLoader):  # Other loaders serve many modules each.
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if self in sys.meta_path:
                    self.act(module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec

    def act(self, module: ModuleType) -> None:
        try:
            self._act(module)
        except Exception as error:
            give_up(f"following {module.__name__}", error)


def after_import(names: Collection[str], act: Callable[[ModuleType], None]) -> Callable[[], None]:
    """At once for the modules that are loaded already. Returns the way to stop waiting for the others."""
    finder = _Finder(names, act)
    sys.meta_path.insert(0, finder)
    for module in filter(None, map(sys.modules.get, names)):
        finder.act(module)

    def stop() -> None:
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(finder)

    return stop
