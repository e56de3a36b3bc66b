"""Adds callbacks to a trainer that lacks them. tests/test_private_apis.py covers the patched names."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from cofcallbacks.callbacks.base import CofCallback
from cofcallbacks.errors import give_up
from cofcallbacks.importing import after_import
from cofcallbacks.patching import Method, Patches

_TRAINER_MODULES = (
    "lightning.pytorch.trainer.connectors.callback_connector",
    "pytorch_lightning.trainer.connectors.callback_connector",
    "transformers.trainer_callback",
)


def missing(wanted: Sequence[CofCallback], present: Sequence[object]) -> list[CofCallback]:
    return [new for new in wanted if not any(map(new.is_covered_by, present))]


class Attacher:
    """At each call of the trainer, not at its construction: scripts add their own callbacks late, too."""

    def __init__(self, wanted: Callable[[], Sequence[CofCallback]], patches: Patches) -> None:
        self._wanted, self._patches = wanted, patches
        patches.on_undo(after_import(_TRAINER_MODULES, self._patch))

    def _patch(self, module: ModuleType) -> None:
        if handler := getattr(module, "CallbackHandler", None):
            for hook in ("on_train_begin", "on_prediction_step"):
                self._patches.put(handler, hook, self._before_hook(getattr(handler, hook)))
            return
        connector = module._CallbackConnector
        attach_model_callbacks = connector._attach_model_callbacks

        def attach_ours_too(own: Any) -> None:
            attach_model_callbacks(own)
            own.trainer.callbacks = own._reorder_callbacks([*own.trainer.callbacks, *self._new_for(own.trainer)])

        self._patches.put(connector, "_attach_model_callbacks", attach_ours_too)

    def _before_hook(self, call_hooks: Method) -> Method:
        @functools.wraps(call_hooks)
        def attach_first(handler: Any, *args: Any, **kwargs: Any) -> Any:
            handler.callbacks.extend(self._new_for(handler))
            return call_hooks(handler, *args, **kwargs)

        return attach_first

    def _new_for(self, owner: Any) -> list[CofCallback]:
        try:
            new = missing(self._wanted(), owner.callbacks)
        except Exception as error:
            give_up("attaching the callbacks", error)
            return []
        for callback in new:
            self._patches.on_undo(functools.partial(_detach, weakref.ref(owner), weakref.ref(callback)))
        return new


def _detach(owner: "weakref.ref[Any]", callback: "weakref.ref[CofCallback]") -> None:
    with contextlib.suppress(AttributeError, ValueError):  # The trainer is gone, or the script has removed it.
        owner().callbacks.remove(callback())  # type: ignore[union-attr]
