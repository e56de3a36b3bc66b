"""Has a process recorded once it imports torch.

Python runs this at start-up, but only where `cof run` or `cof-sweep` has put this folder on PYTHONPATH. Workers of
torchrun and ddp_spawn inherit that. Nothing is imported until the process imports torch itself.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
import time
from types import ModuleType

_STARTED_S = time.perf_counter()


def _attach() -> None:
    try:
        from cofcallbacks.capture.attach import attach

        attach(_STARTED_S)
    except Exception as error:
        import contextlib

        # Our own way to print is in the package that could not be imported.
        with contextlib.suppress(OSError):
            os.write(
                2, os.fsencode(f"cofcallbacks: {sys.executable} is not recorded ({error}). Is it installed there?\n")
            )


class _AfterImport:
    def find_spec(
        self, name: str, path: list[str] | None = None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != "torch":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path, target)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                _attach()

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def _run_the_hidden_sitecustomize() -> None:
    here = os.path.dirname(__file__)  # noqa: PTH120  (pathlib would add 10 ms to every process's start)
    # Only what follows us on the path: another file like this one may stand before us, and have run us.
    later = sys.path[sys.path.index(here) + 1 :] if here in sys.path else []
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", later)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if os.environ.get("COF_PROVIDERS"):
    sys.meta_path.insert(0, _AfterImport())  # type: ignore[arg-type]
if os.environ.get("COF_OPENED"):
    importlib.import_module("cof_opened").start(os.environ["COF_OPENED"])
_run_the_hidden_sitecustomize()
