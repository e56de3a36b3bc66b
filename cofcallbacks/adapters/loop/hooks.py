"""Tells a listener when the functions in TARGETS, a model's call and an optimizer's step begin and end."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from cofcallbacks.adapters.loop import private
from cofcallbacks.adapters.loop.private import CALL_IN_PLACE, ModelCalls, never_compiled, unseen_by_dynamo
from cofcallbacks.adapters.loop.targets import TARGETS, Event
from cofcallbacks.importing import after_import
from cofcallbacks.patching import Method, Patches
from cofcallbacks.probes.torch_private import has_compiled, on_compile

# Told the call's result, or else its error.
End = Callable[[object, BaseException | None], None]
# Told an event with the call's arguments. It gives an End where it wants to hear of the call's end.
Listener = Callable[[Event, tuple[Any, ...], dict[str, Any]], End | None]


@never_compiled
def _tell_around(
    listener: Listener, event: Event, told: tuple[Any, ...], call: Method, /, *args: Any, **kwargs: Any
) -> Any:
    end = unseen_by_dynamo(listener, event, (*told, *args), kwargs)
    if end is None:
        return call(*args, **kwargs)
    try:
        result = call(*args, **kwargs)
    except BaseException as error:
        unseen_by_dynamo(end, None, error)
        raise
    unseen_by_dynamo(end, result, None)
    return result


class _Batches:
    """A loader's generator, whose every batch is a `fetch`."""

    def __init__(self, batches: Iterator[object], listener: Listener) -> None:
        self._batches, self._listener = batches, listener

    def __iter__(self) -> "_Batches":
        return self

    @never_compiled
    def __next__(self) -> object:
        return _tell_around(self._listener, "fetch", (self,), self._batches.__next__)

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "_batches"), name)


class Hooks:
    """Code that dynamo traces goes straight to the original, so a graph holds nothing of ours."""

    def __init__(self, listener: Listener, updated: Callable[[object], None]) -> None:
        """`updated` hears of the end of an optimizer's step, which torch tells through a hook of its own."""
        self._listener, self._updated = listener, updated
        self._patches, self._on_classes = Patches(), Patches()
        self._is_clear_of_dynamo = False
        self._called_classes: set[type] = set()
        # An optimizer that has stepped inside a graph. Dynamo repeats an assignment at each run, but no call.
        self.traced_update: object = None
        self.model_calls = ModelCalls(self._around_model)

    def install(self) -> None:
        self._patches.on_undo(self._on_classes.undo)
        self._patches.on_undo(private.let_optimizer_hooks_run())
        self._is_clear_of_dynamo = False
        if has_compiled():
            self._get_clear_of_dynamo()
        else:
            self._on_classes.put(Module, CALL_IN_PLACE, self.model_calls)
            self._patches.on_undo(after_import([private.COMPILE_CALLBACKS], self._wait_for_dynamo))
        self._patches.on_undo(register_optimizer_step_pre_hook(self._before_update).remove)
        self._patches.on_undo(register_optimizer_step_post_hook(self._after_update).remove)
        self._patches.on_undo(after_import(TARGETS, self._patch))

    def undo(self) -> None:
        self._patches.undo()

    def _wait_for_dynamo(self, module: ModuleType) -> None:
        self._patches.on_undo(on_compile(self._get_clear_of_dynamo))

    def _get_clear_of_dynamo(self, *details: object) -> None:
        """Not from the start, since it leaves out a model with its own `__call__` that has yet to be called."""
        if self._is_clear_of_dynamo:
            return
        self._is_clear_of_dynamo = True
        self._on_classes.undo()
        for kind in (*private.classes_that_dynamo_never_asks(), *self._called_classes):
            self._listen_to_class(kind)

        def subclassed(kind: type[Module], /, **options: object) -> None:
            super(Module, kind).__init_subclass__(**options)
            self._listen_to_class(kind)

        self._on_classes.put(Module, "__init_subclass__", classmethod(subclassed))

    def _listen_to_class(self, kind: type) -> None:
        if not any(vars(base).get(CALL_IN_PLACE) is self.model_calls for base in kind.__mro__):
            with contextlib.suppress(TypeError, AttributeError):  # A class that takes no attribute.
                self._on_classes.put(kind, CALL_IN_PLACE, self.model_calls)

    def _listen_again(self) -> None:
        """Where cloudpickle loads a class that exists already, it writes the pickled attributes over ours."""
        for kind in self._called_classes:
            if vars(kind).get(CALL_IN_PLACE, self) is None:
                self._listen_to_class(kind)

    @never_compiled
    def _around_model(self, module: Module, call: Method) -> Method:
        if private.is_bare(module):
            return call
        self._called_classes.add(type(module))
        return partial(_tell_around, self._listener, "call", (module,), call)

    @never_compiled
    def _before_update(self, optimizer: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not is_dynamo_compiling():
            unseen_by_dynamo(self._listener, "update", args, kwargs)

    @never_compiled
    def _after_update(self, optimizer: object, args: object, kwargs: object) -> None:
        if is_dynamo_compiling():
            self.traced_update = optimizer
        else:
            unseen_by_dynamo(self._updated, optimizer)
            if self.model_calls.was_pickled:
                unseen_by_dynamo(self._listen_again)

    def _patch(self, module: ModuleType) -> None:
        for path, event in TARGETS[module.__name__].items():
            class_name, _, name = path.rpartition(".")
            owner = getattr(module, class_name, None) if class_name else module
            # A version that lacks one has another that marks the same phase.
            if (original := getattr(owner, name, None)) is not None:
                self._patches.put(owner, name, self._stand_in(event, original))

    def _stand_in(self, event: Event, original: Method) -> Method:
        listener = self._listener

        @functools.wraps(original)
        @never_compiled
        def told(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return original(*args, **kwargs)
            if event == "batches":
                return _tell_around(listener, "iterate", args, lambda: _Batches(original(*args, **kwargs), listener))
            return _tell_around(listener, event, (), original, *args, **kwargs)

        return told
