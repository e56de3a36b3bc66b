"""A summary under construction, in which a null cannot be entered without its reason."""

import math
from typing import Any


class Figures:
    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.unmeasured: dict[str, str] = {}

    def __getitem__(self, key: str) -> Any:
        return self.values[key]

    def put(self, key: str, value: Any, reason_if_null: str) -> None:
        if value is None or (isinstance(value, float) and not math.isfinite(value)):
            self.lack(reason_if_null, key)
        else:
            self.values[key] = value

    def lack(self, reason: str, *keys: str) -> None:
        for key in keys:
            self.values[key] = None
            self.unmeasured[key] = reason
