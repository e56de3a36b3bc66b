"""`cofnsys`: tells Nsight Systems when to capture, and names regions for it. Without CUDA it does nothing."""

import functools
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from cofcallbacks.errors import is_disabled, log

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def _is_on() -> bool:
    return not is_disabled() and torch.cuda.is_available()


class CofNsys:
    _has_warned = False

    def start(self) -> None:
        # nsys must be told before the command starts whether to wait for this call.
        providers = os.environ.get("COF_PROVIDERS", "").split(",")
        if "nsys" in providers and "nsys-ranges" not in providers and not self._has_warned:
            self._has_warned = True
            log.warning(
                "cofcallbacks: the provider nsys captures the whole command. "
                "To capture only from cofnsys.start() to stop(), use the provider nsys-ranges."
            )
        if _is_on():
            torch.cuda.profiler.start()

    def stop(self) -> None:
        if _is_on():
            torch.cuda.profiler.stop()

    def nvtx(self, function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        @functools.wraps(function)
        def marked(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            if torch.compiler.is_dynamo_compiling() or not _is_on():
                return function(*args, **kwargs)
            with torch.cuda.nvtx.range(function.__qualname__):
                return function(*args, **kwargs)

        return marked


cofnsys = CofNsys()
