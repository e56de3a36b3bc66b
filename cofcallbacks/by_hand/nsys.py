"""`cofnsys`: tells Nsight Systems when to capture, and names regions for it. Without CUDA it does nothing."""

import functools
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from cofcallbacks.devices.choice import available_vendor
from cofcallbacks.devices.vendor import Vendor
from cofcallbacks.errors import is_disabled, log

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def _vendor() -> Vendor | None:
    return None if is_disabled() else available_vendor()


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
        if vendor := _vendor():
            vendor.start_profiler()

    def stop(self) -> None:
        if vendor := _vendor():
            vendor.stop_profiler()

    def nvtx(self, function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        @functools.wraps(function)
        def marked(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            if torch.compiler.is_dynamo_compiling() or not (vendor := _vendor()):
                return function(*args, **kwargs)
            with vendor.named_range(function.__qualname__):
                return function(*args, **kwargs)

        return marked


cofnsys = CofNsys()
