"""Adds the providers' callbacks to a trainer that lacks them. tests/test_private_apis.py covers the patched names."""

import functools
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from cofcallbacks.callbacks.base import CofCallback
from cofcallbacks.callbacks.public import CofComm, CofEnergy, CofMem, CofProfiler, CofTimer
from cofcallbacks.errors import give_up, is_disabled
from cofcallbacks.recording.probe import Probe


class CofNvtx(CofCallback):
    def __init__(self) -> None:
        super().__init__(None)

    def probes(self) -> list[Probe]:
        from cofcallbacks.probes.tools import NvtxProbe

        return [NvtxProbe()]


class CofCallgrind(CofCallback):
    def __init__(self) -> None:
        super().__init__(None)

    def probes(self) -> list[Probe]:
        from cofcallbacks.probes.tools import CallgrindProbe

        return [CallgrindProbe()]


_CALLBACKS: dict[str, type[CofCallback]] = {
    "time": CofTimer,
    "mem": CofMem,
    "energy": CofEnergy,
    "profile": CofProfiler,
    "comm": CofComm,
    "nsys": CofNvtx,
    "callgrind-steps": CofCallgrind,
}


def _missing(callbacks: list[Any]) -> list[CofCallback]:
    wanted = [] if is_disabled() else os.environ.get("COF_PROVIDERS", "").split(",")
    # Nsight holds the GPU's one tracing interface, so collectives cannot be profiled beside it.
    makers: dict[str, Callable[..., CofCallback]] = {**_CALLBACKS}
    if "nsys" in wanted:
        makers["comm"] = functools.partial(CofComm, durations=False)
    try:
        return [
            makers[name]()
            for name, kind in _CALLBACKS.items()
            if name in wanted and not any(isinstance(callback, kind) for callback in callbacks)
        ]
    except Exception as error:
        give_up("attaching the callbacks", error)
        return []


def attach_to(module: ModuleType) -> None:
    """At each call of the trainer, not at its construction: scripts add their own callbacks late, too."""
    if hasattr(module, "CallbackHandler"):
        for hook in ("on_train_begin", "on_prediction_step"):
            setattr(module.CallbackHandler, hook, _before_hook(getattr(module.CallbackHandler, hook)))
        return
    connector = module._CallbackConnector
    attach_model_callbacks = connector._attach_model_callbacks

    def attach_ours_too(self: Any) -> None:
        attach_model_callbacks(self)
        callbacks = self.trainer.callbacks
        self.trainer.callbacks = self._reorder_callbacks([*callbacks, *_missing(callbacks)])

    connector._attach_model_callbacks = attach_ours_too


def _before_hook(call_hooks: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call_hooks)
    def attach_first(self: Any, *args: Any, **kwargs: Any) -> Any:
        self.callbacks.extend(_missing(self.callbacks))
        return call_hooks(self, *args, **kwargs)

    return attach_first
