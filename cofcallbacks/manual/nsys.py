"""`cofnsys`: tells Nsight Systems when to capture, and names regions for it. Without CUDA it does nothing."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class CofNsys:
    def start(self) -> None:
        if torch.cuda.is_available():
            torch.cuda.profiler.start()

    def stop(self) -> None:
        if torch.cuda.is_available():
            torch.cuda.profiler.stop()

    def nvtx(self, function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        @functools.wraps(function)
        def marked(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            if torch.compiler.is_dynamo_compiling() or not torch.cuda.is_available():
                return function(*args, **kwargs)
            with torch.cuda.nvtx.range(function.__qualname__):
                return function(*args, **kwargs)

        return marked


cofnsys = CofNsys()
