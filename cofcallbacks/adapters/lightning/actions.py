"""Listens to the actions that Lightning names to its profiler, such as `[Strategy]DDPStrategy.training_step`."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from cofcallbacks.patching import Method, Patches
from cofcallbacks.recording.hook_times import Hook

Handler = Callable[[], None]


class _Action:
    """Also a context manager, in place of the generator that `Profiler.profile` makes. That earns 70 µs a step."""

    __slots__ = ("_actions", "_name", "on_start", "on_stop")

    def __init__(self, actions: "Actions", name: str) -> None:
        self._actions, self._name = actions, name
        self.on_start: Handler | None = None
        self.on_stop: Handler | None = None

    def __enter__(self) -> str:
        if self.on_start:
            try:
                self.on_start()
            except Exception as own_error:
                self._actions.on_fault(own_error)
        return self._name

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self.on_stop:
            try:
                if error is not None:
                    self._actions.on_unwinding(error)
                self.on_stop()
            except Exception as own_error:
                self._actions.on_fault(own_error)


def _both(first: Handler | None, second: Handler | None) -> Handler | None:
    if first is None or second is None:
        return first or second

    def both() -> None:
        first()
        second()

    return both


class Actions(dict[str, _Action]):
    """By full name. A handler is named by the hook, or by the owner and the hook, as in `Strategy.training_step`."""

    def __init__(
        self,
        on_unwinding: Callable[[BaseException], None],
        on_fault: Callable[[Exception], None],
        hook_of: Callable[[str], Hook | None],
    ) -> None:
        self.on_unwinding, self.on_fault, self._hook_of = on_unwinding, on_fault, hook_of
        self._starts: Mapping[str, Handler] = {}
        self._stops: Mapping[str, Handler] = {}

    def use(self, starts: Mapping[str, Handler], stops: Mapping[str, Handler]) -> None:
        self._starts, self._stops = starts, stops
        for name, action in list(self.items()):  # Some are under way.
            self._assign(name, action)

    def __missing__(self, name: str) -> _Action:
        action = self[name] = _Action(self, name)
        self._assign(name, action)
        return action

    def _assign(self, name: str, action: _Action) -> None:
        owner, hook = name.partition("]")[0].lstrip("["), name.rpartition(".")[2]
        action.on_start = self._starts.get(f"{owner}.{hook}") or self._starts.get(hook)
        action.on_stop = self._stops.get(f"{owner}.{hook}") or self._stops.get(hook)
        try:
            timed = self._hook_of(name) if self._stops else None
        except Exception as own_error:
            self.on_fault(own_error)
            return
        if timed:
            action.on_start, action.on_stop = _both(action.on_start, timed.begin), _both(timed.end, action.on_stop)

    def listen_to(self, profiler: Any, patches: Patches, in_training_step: bool = False) -> None:
        """`in_training_step`: Lightning's hooks run inside it, where torch.compile would trace ours."""
        is_idle = type(profiler).__name__ == "PassThroughProfiler"
        own_start, own_stop = (None, None) if is_idle else (profiler.start, profiler.stop)

        def start(action_name: str) -> None:
            self[action_name].__enter__()
            if own_start:
                own_start(action_name)

        def stop(action_name: str) -> None:
            if own_stop:
                own_stop(action_name)
            self[action_name].__exit__(*sys.exc_info())

        shield: Callable[..., Method] = torch.compiler.disable if in_training_step else lambda function: function
        patches.replace(profiler, "start", shield(start))
        patches.replace(profiler, "stop", shield(stop))
        if is_idle and not in_training_step:
            patches.replace(profiler, "profile", self.__getitem__)
