"""What each module of the model cost in the profiler's window."""

from cofcallbacks.schema.kinds import Row


class ModuleRow(Row):
    table = "modules"
    name: str
    type: str
    # These three are sums over the window, and the times include the module's children.
    calls: int
    forward_s: float | None = None
    backward_s: float | None = None
    # The most that one pass saved for backward.
    activation_bytes: int | None = None
    request: int | None = None
