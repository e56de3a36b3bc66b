"""Which code the time went to: sampled stacks, the calls of callbacks and loggers, and recompiles.

They are stored as they come. `lines` and `hooks` are their sums, which a reader makes.
"""

from msgspec import Struct

from cofcallbacks.schema.kinds import Facts, Row

MAIN, WORKER = "main", "worker"
# What a line was doing: it had called the trainer's loop, torch's operators, those in a loop over data, an import,
# something that waits for the device or for other processes, or some other library.
TRAINER, MODEL, LOOP, IMPORT, WAIT, LIBRARY = "trainer", "model", "loop", "import", "wait", "library"
CALLBACK, LOGGER, PROGRESS_BAR, MODULE = "callback", "logger", "progress_bar", "module"


class FrameRow(Row):
    """A node in the tree of all stacks. A stack is the way from its innermost frame through the callers."""

    table = "frames"
    frame: int
    function: str
    file: str
    line: int
    caller: int | None = None


class StackRow(Row):
    table = "stacks"
    # The steps that it was seen in. A first step, or a very slow one, has rows of its own.
    step: int
    last_step: int
    phase: str
    process: str
    frame: int
    samples: int
    seconds: float
    # The innermost frame of the user's code, where the stack has one.
    file: str | None = None
    line: int | None = None
    function: str | None = None
    call: str | None = None
    work: str | None = None
    # The part of `seconds` in which the interpreter ran, and not a library's compiled code.
    python_s: float | None = None


class LineRow(Row):
    table = "lines"
    phase: str
    process: str
    file: str
    line: int
    function: str
    seconds: float
    samples: int
    call: str | None = None


class HookCallsRow(Row):
    table = "hook_calls"
    # The last step that it covers.
    step: int
    name: str
    hook: str
    kind: str
    phase: str
    calls: int
    seconds: float
    # The part of `seconds` that stayed in `phase`. A callback may save a checkpoint, or validate.
    phase_s: float
    file: str | None = None
    line: int | None = None


class HookRow(Row):
    table = "hooks"
    name: str
    kind: str
    calls: int
    seconds: float
    costliest: str


class RecompileRow(Row):
    table = "recompiles"
    step: int
    file: str
    line: int
    function: str
    # In dynamo's words.
    reason: str


class PiledHook(Struct):
    """The newest hook of the module or the weights that have the most."""

    function: str
    file: str | None
    line: int | None


class AgeingFacts(Facts):
    """What is known to slow a run down as it goes on."""

    key = "ageing"
    first_hooks: int = 0
    last_hooks: int = 0
    piled: PiledHook | None = None
    # The most that was seen, in a sample of the weights, their gradients or the optimizer's state.
    denormal_share: float = 0.0
