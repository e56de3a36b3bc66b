"""Where a look begins: the model, the locals of the running functions, and the globals of the user's modules."""

import dis
import inspect
import sys
import types
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import PurePath
from typing import Any, NamedTuple

from cofcallbacks.probes.holders.objects import Attributes, is_a, named, of_class
from cofcallbacks.sampling.places import is_users_file

_OURS = str(PurePath(__file__).parents[1]) + "/"
_NAMESPACE = vars(types.ModuleType)["__dict__"]


class Root(NamedTuple):
    # The same from look to look.
    key: int
    name: str
    is_users: bool
    # A frame, or a module's globals.
    source: Any

    def variables(self) -> Attributes:
        return locals_of(self.source) if is_a(self.source, types.FrameType) else named(self.source)


def _globals_of(module: object) -> dict[str, Any]:
    """Not `vars`, which would make a lazy module load."""
    return _NAMESPACE.__get__(module) if is_a(module, types.ModuleType) else {}


def package_of(kind: type) -> str:
    module = of_class(kind, "__module__")
    return module.partition(".")[0] if type(module) is str else ""


def is_users_class(kind: type) -> bool:
    module = of_class(kind, "__module__")
    if type(module) is not str or module not in sys.modules:
        return type(module) is str and module != "" and package_of(kind) not in sys.modules
    file = _globals_of(sys.modules[module]).get("__file__")
    return module == "__main__" or (type(file) is str and is_users_file(file))


def _takes_its_locals(code: types.CodeType) -> bool:
    """By `locals()`, or by `vars()` without an argument."""
    if "vars" not in code.co_names:
        return "locals" in code.co_names
    pairs = pairwise(each for each in dis.get_instructions(code) if each.opname != "PUSH_NULL")
    return any(name.argval in ("locals", "vars") and "CALL" in call.opname and not call.arg for name, call in pairs)


def locals_of(frame: types.FrameType) -> Attributes:
    """Before Python 3.13, `f_locals` leaves a copy on the frame, which would keep each value alive."""
    if frame.f_trace is not None or not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return []  # A debugger writes that copy back into the variables.
    if sys.version_info < (3, 13) and _takes_its_locals(frame.f_code):
        return []  # It holds that very copy, and would find it changed.
    copy = frame.f_locals
    found = list(copy.items())
    # Three references are the frame's, ours and the argument. A fourth is somebody who has taken it from the frame.
    if type(copy) is dict and sys.getrefcount(copy) <= 3:
        code = frame.f_code
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            copy.pop(name, None)
    return [(name, value) for name, value in found if type(name) is str]


def frames_from(frame: types.FrameType | None) -> list[types.FrameType]:
    """Outermost first."""
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def frames_of_error() -> list[types.FrameType]:
    """Those of the error that is being handled, or that has ended the script. They still have their locals."""
    trace = sys.exc_info()[2] or getattr(sys, "last_traceback", None)
    frames = []
    while trace is not None:
        frames.append(trace.tb_frame)
        trace = trace.tb_next
    return frames


def _module_root(namespace: dict[str, Any]) -> Root:
    name, file = namespace.get("__name__"), namespace.get("__file__")
    name = PurePath(file).stem if name == "__main__" and type(file) is str else name
    return Root(id(namespace), name.rpartition(".")[2] if type(name) is str else "globals", True, namespace)


def running(frames: Sequence[types.FrameType]) -> Iterator[Root]:
    for frame in frames:
        code = frame.f_code
        if not code.co_filename.startswith(_OURS):
            if is_users := is_users_file(code.co_filename):
                yield _module_root(frame.f_globals)
            yield Root(id(code), code.co_name, is_users, frame)


def imported() -> Iterator[Root]:
    for module in list(sys.modules.values()):
        namespace = _globals_of(module)
        # torch.ops and torch.classes claim files without a folder.
        if type(file := namespace.get("__file__")) is str and "/" in file and is_users_file(file):
            yield _module_root(namespace)
