"""The bookkeeping of open windows, which the live and the replaying monitor share."""

from typing import Generic, TypeVar

State = TypeVar("State")


class OpenWindows(Generic[State]):
    def __init__(self) -> None:
        self._states: dict[str, State] = {}

    def open(self, key: str, state: State) -> None:
        if key in self._states:
            raise ValueError(f"The window {key!r} is already open. End it first, or use another key.")
        self._states[key] = state

    def close(self, key: str) -> State:
        if key not in self._states:
            raise ValueError(f"The window {key!r} is not open. Call begin_window({key!r}) first.")
        return self._states.pop(key)
