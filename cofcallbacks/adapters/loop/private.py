"""The private parts of torch, Fabric and Accelerate that a loop needs. tests/test_loop_private.py covers them."""

import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, ParamSpec, TypeVar

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_frames: Any = torch._C._dynamo.eval_frame
_set_eval_frame = _frames.set_eval_frame
_MODULE_CALL = Module._wrapped_call_impl.__code__
_OPTIMIZER_STEP = torch.optim.Optimizer.profile_hook_step(len).__code__
# Module.__call__ runs this attribute in place of the module, if it is not None. Module.compile() sets it.
CALL_IN_PLACE = "_compiled_call_impl"
COMPILE_CALLBACKS = "torch._dynamo.callback"
# Wrappers keep their model under these names: DDP and its kin, torch.compile, and Fabric.
_WRAPPED = ("module", "_orig_mod", "_forward_module")


def never_compiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """After a graph break, dynamo compiles each function that is called. This one it runs as it is.

    Not torch.compiler.disable, which loads dynamo, breaks the graph, and stops the compiling of what is called inside.
    """
    _set_skipped(function.__code__, True)
    return function


def _set_skipped(code: CodeType, is_skipped: bool) -> None:
    if hasattr(_frames, "set_code_exec_strategy"):
        own = _frames._FrameAction.SKIP if is_skipped else _frames._FrameAction.DEFAULT
        _frames.set_code_exec_strategy(code, _frames._FrameExecStrategy(own, _frames._FrameAction.DEFAULT))
    else:  # Before torch 2.7.
        (_frames.skip_code if is_skipped else _frames.reset_code)(code)


def let_optimizer_hooks_run() -> Callable[[], None]:
    """In a compiled step, dynamo would trace away the function that calls them. It holds no tensor work of its own."""
    _set_skipped(_OPTIMIZER_STEP, True)
    return lambda: _set_skipped(_OPTIMIZER_STEP, False)


def classes_that_dynamo_never_asks() -> list[type]:
    """Module's subclasses without a `__call__` of their own, such as transformers' layers have.

    Only through such a method does dynamo come to read CALL_IN_PLACE. It then compiles anew whenever that changes.
    """
    return [
        kind for kind in Module.__subclasses__() if "__call__" not in vars(kind) or kind.__name__ == "OptimizedModule"
    ]


@never_compiled
def unseen_by_dynamo(call: Callable[..., Result], *args: object) -> Result:
    before = _set_eval_frame(None)
    try:
        return call(*args)
    finally:
        _set_eval_frame(before)


class ModelCalls:
    """As an attribute of a class of modules, this has `around` make each module's call, unless `is_deaf`.

    A hook on a model would be pickled and copied with it. A global hook sends every module down torch's slow path,
    and dynamo traces it. This is on no instance, and all but Module.__call__ itself find the attribute as it was.
    """

    def __init__(self, around: Callable[[Module, Callable[..., object]], Callable[..., object]]) -> None:
        self._around = around
        self.is_deaf = self.was_pickled = False

    @never_compiled
    def __get__(self, module: Module | None, kind: type | None = None) -> object:
        if module is None:
            return None
        own = module.__dict__.get(CALL_IN_PLACE)
        if is_dynamo_compiling() or self.is_deaf or sys._getframe(1).f_code is not _MODULE_CALL:
            return own
        return self._around(module, own or module._call_impl)

    @never_compiled
    def __set__(self, module: Module, value: object) -> None:
        module.__dict__[CALL_IN_PLACE] = value

    def __delete__(self, module: Module) -> None:
        module.__dict__.pop(CALL_IN_PLACE, None)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """dill and cloudpickle copy a script's classes whole. The copy gets the None that it would have inherited."""
        self.was_pickled = True
        return type(None), ()


def optimizer_steps_under_way() -> int:
    """One optimizer's step may call another's, or its own base class's."""
    frame: FrameType | None = sys._getframe()
    count = 0
    while frame:
        count += frame.f_code is _OPTIMIZER_STEP
        frame = frame.f_back
    return count


@never_compiled
def is_bare(module: Module) -> bool:
    """Without parameters or parts, as a loss or an activation is."""
    return not (module._parameters or module._modules)


def unwrapped(module: Module) -> Module:
    while inner := [child for name, child in module._modules.items() if name in _WRAPPED and child is not None]:
        module = inner[0]
    return module


def is_set_up_by(fabric: object, module: Module) -> bool:
    strategy = vars(fabric).get("_strategy")
    # In Lightning 2.2 its wrapper holds only the strategy's precision.
    held = vars(module).get("_strategy") or vars(module).get("_precision")
    return held is not None and (held is strategy or held is getattr(strategy, "precision", None))


def prepared_models(accelerator: object) -> list[Module]:
    return getattr(accelerator, "_models", [])


def is_training_backward(kwargs: dict[str, object]) -> bool:
    """Of the arguments of the autograd engine's one entry. autograd.grad() fills no `.grad`."""
    return bool(kwargs.get("accumulate_grad"))
