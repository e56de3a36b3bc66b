"""What each module of the model cost in the profiler's window."""

from cofcallbacks.schema.kinds import Row


class ModuleRow(Row):
    table = "modules"
    name: str
    type: str
    calls: int
    forward_s: float | None = None
    backward_s: float | None = None
    activation_bytes: int | None = None
