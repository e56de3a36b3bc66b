"""Has each callback timed by name. The callbacks themselves are not touched, since they are copied and saved."""

from collections.abc import Iterator
from typing import Any

from cofcallbacks.adapters.hf.job import is_integration
from cofcallbacks.patching import Method, Patches
from cofcallbacks.recording.hook_times import Hook
from cofcallbacks.recording.recording import Recording
from cofcallbacks.schema.code import CALLBACK, LOGGER, PROGRESS_BAR


def _kind(callback: object) -> str:
    names = {base.__name__ for base in type(callback).__mro__}
    if names & {"ProgressCallback", "NotebookProgressCallback"}:
        return PROGRESS_BAR
    return LOGGER if is_integration(callback) or "PrinterCallback" in names else CALLBACK


class ByName:
    def __init__(self, recording: Recording, handler: Any, patches: Patches) -> None:
        self._recording, self._handler = recording, handler
        self._hooks: dict[tuple[type, str], Hook | None] = {}
        self._event, self._idle = "", set[tuple[object, ...]]()
        if "call_event" in vars(handler) or type(handler).call_event.__module__ != "transformers.trainer_callback":
            recording.record.lack("hooks", "the callback handler's call_event is not the one of transformers")
            return
        # The handler's own loop runs on this twin, which shares all its state but hands the callbacks out one by one.
        twin = type("Handler", (type(handler),), {"callbacks": property(self._in_turn)})
        self._twin: Any = object.__new__(twin)
        self._twin.__dict__ = vars(handler)
        patches.replace(handler, "call_event", self._call_event, type(handler).call_event)

    def _call_event(self, call_event: Method, event: str, *args: object, **kwargs: object) -> object:
        handler = self._handler
        # Most events have nothing to time, and need not pay for the twin.
        key = event, *map(type, handler.callbacks)
        if key in self._idle:
            return call_event(handler, event, *args, **kwargs)
        self._event = event
        control = call_event(self._twin, event, *args, **kwargs)
        if not any(self._hooks.get((kind, event), True) for kind in map(type, handler.callbacks)):
            self._idle.add(key)
        return control

    def _in_turn(self, twin: object) -> Iterator[object]:
        event, recording = self._event, self._recording
        for callback in self._handler.callbacks:
            if (key := (type(callback), event)) not in self._hooks:
                recording.guard(self._find, callback, event)
            if hook := self._hooks.get(key):
                hook.begin()
                try:
                    yield callback
                finally:
                    hook.end()
            else:
                yield callback

    def _find(self, callback: object, event: str) -> None:
        self._hooks[type(callback), event] = self._recording.hooks.of(callback, event, _kind(callback))
