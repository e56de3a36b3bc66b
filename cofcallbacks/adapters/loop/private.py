"""The private parts of torch, Fabric and Accelerate that following a loop needs. tests/test_private_apis.py fails when one moves."""

import sys
from collections.abc import Callable
from types import FrameType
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
FABRIC_MODULE = "_FabricModule"
# Wrappers keep their model under these names: DDP and its kin, torch.compile, and Fabric.
_WRAPPED = ("module", "_orig_mod", "_forward_module")


def never_compiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """After a graph break, dynamo compiles each function that is called. This one it runs as it is.

    Not torch.compiler.disable, which loads dynamo, breaks the graph, and stops the compiling of what is called inside.
    """
    if hasattr(_frames, "set_code_exec_strategy"):
        strategy = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT)
        _frames.set_code_exec_strategy(function.__code__, strategy)
    else:  # Before torch 2.7.
        _frames.skip_code(function.__code__)
    return function


@never_compiled
def unseen_by_dynamo(call: Callable[..., Result], *args: object) -> Result:
    before = _set_eval_frame(None)
    try:
        return call(*args)
    finally:
        _set_eval_frame(before)


class ModelCalls:
    """As an attribute of the class Module, this has `around` make each module's call, unless `is_deaf`.

    A hook on a model would be pickled and copied with it. A global hook sends every module down torch's slow path,
    and dynamo traces it. This is on no instance, and all but Module.__call__ itself find the attribute as it was.
    """

    def __init__(self, around: Callable[[Module, Callable[..., object]], Callable[..., object]]) -> None:
        self._around = around
        self.is_deaf = False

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


def optimizer_steps_under_way() -> int:
    """One optimizer's step may call another's, or its own base class's."""
    frame: FrameType | None = sys._getframe()
    count = 0
    while frame:
        count += frame.f_code is _OPTIMIZER_STEP
        frame = frame.f_back
    return count


def unwrapped(module: Module) -> Module:
    while inner := [child for name in _WRAPPED if (child := module._modules.get(name)) is not None]:
        module = inner[0]
    return module


def prepared_models(accelerator: object) -> list[Module]:
    return getattr(accelerator, "_models", [])


def is_training_backward(kwargs: dict[str, object]) -> bool:
    """Of the arguments of the autograd engine's one entry. autograd.grad() fills no `.grad`."""
    return bool(kwargs.get("accumulate_grad"))
