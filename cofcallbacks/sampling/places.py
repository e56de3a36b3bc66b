"""Reads a stack: the innermost line of the user's code, the library call beneath it, and what kind of work that is."""

import functools
import os
import re
import sys
import sysconfig
from collections.abc import Iterable
from typing import NamedTuple

from cofcallbacks.sampling.frame import Frame, Stack
from cofcallbacks.sampling.source import Line, lines_of
from cofcallbacks.schema.code import IMPORT, LIBRARY, LOOP, MODEL, TRAINER, WAIT

_OURS = "cofcallbacks"
# Unlike our stand-ins, these never call the user's own work.
_OUR_WORK = ("cofcallbacks.recording", "cofcallbacks.adapters.loop.watch")
_STDLIB = sysconfig.get_path("stdlib") + "/"
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/")
# The code of `python -c` has the name that generated code has otherwise.
_GENERATED = re.compile(rf"<(?!stdin|ipython{'|string' * ('-c' in sys.orig_argv[:4])})|.*/torchinductor_")
_FILE, _FUNCTION = re.compile(r".*\.pyx?|<[^<>]{1,80}>[\w.]*"), re.compile(r"\w+|<[\w ]+>")
# These are libraries wherever they lie, as in a checkout that is installed for editing.
_FRAMEWORKS = (_OURS, "torch", "lightning", "pytorch_lightning", "transformers", "accelerate", "deepspeed", "trl")
_TRAINERS = re.compile(r"(lightning\.pytorch|pytorch_lightning)\.(loops|trainer\.trainer)|transformers\.trainer$")
_MODELS_WORK = re.compile(
    r"(torch|einops|triton|accelerate|deepspeed|peft|lightning\.fabric|lightning_fabric|transformers\.(models|loss))\b"
)
_TORCHS_PASSES = re.compile(r"torch\.(nn\.modules\.module|autograd|optim|_dynamo|utils\.data)\b")
_CHORES = re.compile(r"torchmetrics|torch\.(serialization|_tensor_str|profiler|utils\.tensorboard|\w+\.memory)\b")
_PEERS = re.compile(r"torch\.distributed\.(distributed_c10d|c10d_logger)")
# Reading a tensor waits for all that its device has queued.
_WAITS = (".item", ".cpu", ".tolist", ".numpy", ".synchronize")
_COMPREHENSIONS = ("<genexpr>", "<listcomp>", "<setcomp>", "<dictcomp>")
_ARITHMETIC = ("torch.", "math.", "einops.")


class Reading(NamedTuple):
    stack: Stack
    own: Frame | None
    call: str | None
    work: str | None


@functools.lru_cache(maxsize=8192)
def _library_module(file: str) -> str | None:
    """None for a file that is in no library."""
    if _GENERATED.match(file):
        return file.removeprefix("<frozen ").removesuffix(">") if file.startswith("<frozen") else "torch._dynamo"
    root = installed[0] if (installed := _INSTALLED.match(file)) else _checkout_of(file)
    root = root or (_STDLIB if file.startswith(_STDLIB) else None)
    return root and file.removeprefix(root).removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def _checkout_of(file: str) -> str | None:
    """The folder above the framework that holds the file."""
    for name in _FRAMEWORKS:
        origin = getattr(sys.modules.get(name), "__file__", None) if f"/{name}/" in file else None
        if origin and file.startswith(folder := origin.removesuffix("__init__.py")):
            return str(folder.removesuffix(f"{name}/"))
    return None


def is_users_file(file: str) -> bool:
    # A look at the memory asks this of every module that is loaded, and has little time.
    return "/site-packages/" not in file and _library_module(file) is None


@functools.lru_cache(maxsize=8192)
def is_sound(frame: Frame) -> bool:
    """py-spy reads a process that runs on. A frame that was freed meanwhile shows whatever text lies there now."""
    is_a_file = _FILE.fullmatch(frame.file) or os.path.isfile(frame.file)  # noqa: PTH113  (It may hold any character.)
    return bool(is_a_file and _FUNCTION.fullmatch(frame.function) and 0 <= frame.line < 1_000_000)


class Reader:
    def __init__(self, own_modules: Iterable[str] = (), on_device: bool = False) -> None:
        """`own_modules`: their packages are the user's even where they are installed."""
        spec = getattr(sys.modules.get("__main__"), "__spec__", None)
        tops = {name.partition(".")[0] for name in (*own_modules, *([spec.name] if spec else []))}
        self._own = tops - {*_FRAMEWORKS, *sys.stdlib_module_names, "pytest", "ipykernel_launcher"}
        self._on_device = on_device

    def module(self, file: str) -> str | None:
        """None for the user's code."""
        module = _library_module(file)
        return None if module is None or module.partition(".")[0] in self._own else module

    def read(self, stack: Stack) -> Reading:
        modules = [self.module(frame.file) for frame in stack]
        at = max((index for index, module in enumerate(modules) if module is None), default=-1)
        beneath = [(str(module), frame) for module, frame in zip(modules[at + 1 :], stack[at + 1 :], strict=True)]
        # An import's or a compiler's inner frames are countless, and tell the user nothing.
        ends = (n for n, (module, _) in enumerate(beneath) if module.startswith(("importlib", "torch._dynamo.convert")))
        beneath = beneath[: next(ends, len(beneath)) + 1]
        stack, own = stack[: at + 1 + len(beneath)], _named(stack, at) if at >= 0 else None
        is_ours = bool(beneath) and beneath[-1][0].startswith(_OURS)
        is_ours = is_ours or any(module.startswith(_OUR_WORK) for module, _ in beneath)
        beneath = [(module, frame) for module, frame in beneath if not module.startswith(_OURS)]
        line = lines_of(own.file).get(own.line, Line()) if own else Line()
        call, work = _beneath(beneath) if beneath else self._in_the_line(line)
        if is_ours:
            work = TRAINER
        return Reading(stack, own, call, LOOP if line.is_looped and work in (None, MODEL) else work)

    def waits_for_work(self, stack: Stack) -> bool:
        """Whether its innermost line calls `wait`, as on a collective that was begun with async_op."""
        calls = lines_of(stack[-1].file).get(stack[-1].line, Line()).calls if stack else ()
        return ".wait" in calls and self.module(stack[-1].file) != "threading"

    def _in_the_line(self, line: Line) -> tuple[str | None, str | None]:
        if self._on_device and (wait := next((call for call in line.calls if call.endswith(_WAITS)), None)):
            return wait, WAIT
        named = [call for call in line.calls if not call.startswith(".")]
        # Of several, the stack does not say which one runs.
        call = named[0] if len(set(named)) == 1 and not line.has_matmul else None
        is_arithmetic = line.has_matmul or any(name.startswith(_ARITHMETIC) for name in named)
        return call, LIBRARY if named and not is_arithmetic else None


def _named(stack: Stack, at: int) -> Frame:
    """A comprehension's frame counts as part of the function that holds it, as it is from Python 3.12 on."""
    own = stack[at]
    holders = (frame for frame in stack[at::-1] if frame.function not in _COMPREHENSIONS or frame.file != own.file)
    holder = next(holders, own)
    return own._replace(function=holder.function) if holder.file == own.file else own


def _beneath(beneath: list[tuple[str, Frame]]) -> tuple[str, str]:
    modules = [module for module, _ in beneath]
    # A module's call and a decorator's wrapper say nothing. What they call does.
    telling = (pair for pair in beneath if not pair[1].function.startswith(("_", "wrap", "decorate", "inner")))
    module, frame = next(telling, beneath[0])
    call = f"{module}.{frame.function}"
    if modules[-1].startswith("importlib"):
        return "import", IMPORT
    if any(map(_TRAINERS.match, modules)):
        return call, TRAINER
    if any(map(_PEERS.match, modules)) or beneath[-1][1].function == "synchronize":
        return call, WAIT
    if any(map(_CHORES.match, modules)):
        return call, LIBRARY
    return call, MODEL if _MODELS_WORK.match(modules[0]) or any(map(_TORCHS_PASSES.match, modules)) else LIBRARY
