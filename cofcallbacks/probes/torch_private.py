"""The private parts of torch that the probes need. tests/test_private_apis.py fails when one moves."""

import contextlib
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch


def on_compile(listener: Callable[..., None]) -> Callable[[], None]:
    """Call `listener` when dynamo starts to compile. Returns the way to stop that. Every optimizer loads dynamo."""
    handler = getattr(sys.modules.get("torch._dynamo.callback"), "callback_handler", None)
    if handler:
        handler.register_start_callback(listener)

    def stop() -> None:
        with contextlib.suppress(ValueError):  # torch.compiler.reset() has dropped it.
            if handler:
                handler.remove_start_callback(listener)

    return stop


def has_compiled() -> bool:
    return bool(getattr(getattr(sys.modules.get("torch._dynamo.convert_frame"), "input_codes", None), "seen", None))


def uses_dynamo() -> bool:
    """Whether torch.compile has been given anything, even if that has yet to run."""
    backends = getattr(sys.modules.get("torch._dynamo.eval_frame"), "cached_backends", {})
    # Keeping dynamo out of a function, as optimizers do, adds None.
    return any(map(callable, backends.values())) or has_compiled()


def guard_failures() -> dict[CodeType, list[str]]:
    """By function, why each of its compiled forms has failed to fit, in order."""
    failures = getattr(sys.modules.get("torch._dynamo.utils"), "guard_failures", {})
    return {code: list(reasons) for code, reasons in list(failures.items())}


def hooks_on(module: torch.nn.Module) -> list[Any]:
    return [module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks]


def hooks_on_tensor(tensor: torch.Tensor) -> list[Any]:
    return [tensor._backward_hooks or {}]


def profiler_is_on() -> bool:
    return bool(torch._C._autograd._profiler_enabled())


def before_any_profiler(make_way: Callable[[], None]) -> Callable[[], None]:
    """Call `make_way` when somebody prepares a profiler, since only one can run. Returns the way to stop that."""
    profile: Any = torch.autograd.profiler.profile
    prepare = profile._prepare_trace

    def prepare_trace(self: Any) -> None:
        make_way()
        prepare(self)

    profile._prepare_trace = prepare_trace
    return lambda: setattr(profile, "_prepare_trace", prepare)


def group_size(name: str) -> int | None:
    resolve: Any = torch._C._distributed_c10d._resolve_process_group
    try:
        return int(resolve(name).size())
    except RuntimeError:  # The group has been destroyed since.
        return None
