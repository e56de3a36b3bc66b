"""What a rank says of itself while it runs: its heartbeat, its pace, and where its threads stood when it got stuck."""

from msgspec import Struct

from cofcallbacks.schema.kinds import Row

STUCK_AFTER_S = 30.0
# Takes the place of the 30 s in a script that passes no `stuck_after_s`.
STUCK_AFTER_VARIABLE = "COF_STUCK_AFTER_S"
# Beside `main` and `worker`: a process that has fallen silent, as another on its machine saw it.
SILENT = "silent"
# What a thread was doing: waiting for other ranks, for its loader or for its device, or anything else.
COLLECTIVE, LOADER, DEVICE, OWN_WORK = "collective", "loader", "device", "own_work"
# Of a worker that has nothing to load, and of a process under SIGSTOP.
IDLE, STOPPED = "idle", "stopped"


class Process(Struct, frozen=True):
    host: str
    pid: int
    # The same for two processes only if a pid means the same to both. None where that cannot be told.
    machine: str | None = None
    # A pid is given out again. With this, it names one process.
    start_ticks: int | None = None


class Heartbeat(Struct, omit_defaults=True):
    """Only durations, so that no reader's clock comes into it."""

    process: Process
    # In this phase, and since the last progress: a validation makes some with each batch.
    since_s: float
    idle_s: float
    # It is overdue once `idle_s` passes this. None while no limit applies, as under a debugger.
    limit_s: float | None
    # The limit where nothing gives it longer.
    least_s: float = STUCK_AFTER_S
    # Once it is overdue: the `wait` of its rows in `hangs`, and what its training thread does.
    wait: int | None = None
    doing: str | None = None
    # It has asked the other ranks, and none of them is merely slow.
    is_stuck: bool = False
    # Only where an error or a signal has ended that wait: how long it had lasted.
    waited_s: float | None = None
    # By phase, the time that has no row yet.
    open_s: dict[str, float] = {}
    # Of the rank's folder, which tells a copy.
    inode: int | None = None


class Pace(Struct, omit_defaults=True):
    """Of one rank. The rates and the loss are those of its last steps."""

    steps_done: int
    total_steps: int | None = None
    # Those of a resumed loop's earlier processes. Like its rows, the two counts above leave them out.
    steps_before: int = 0
    eta_s: float | None = None
    step_s: float | None = None
    samples_per_s: float | None = None
    tokens_per_s: float | None = None
    loss: float | None = None
    # The mean of each phase in those steps.
    phase_s: dict[str, float] = {}


class HangRow(Row):
    """One thread, when its rank became overdue."""

    table = "hangs"
    # Counts the times that this rank was overdue.
    wait: int
    step: int
    phase: str
    start_s: float
    process: str
    pid: int
    thread: str
    # The thread that trains, or that loads in a worker.
    is_main: bool
    # Only for a silent process, which is another rank's.
    silent_rank: int | None = None
    state: str | None = None
    doing: str | None = None
    # The innermost frame of the user's code, and the library's function beneath it.
    file: str | None = None
    line: int | None = None
    function: str | None = None
    call: str | None = None
    # A frame a line, the outermost first.
    stack: str | None = None
    why_unread: str | None = None


class WaitRow(Row):
    """A rank that was overdue has gone on."""

    table = "waits"
    wait: int
    step: int
    phase: str
    start_s: float
    duration_s: float
    # Otherwise it only waited for a rank that was still at work.
    was_stuck: bool


class LastCollectiveRow(Row):
    """For each process group, when the rank became overdue: the first collective that is not done, or else the last."""

    table = "last_collectives"
    wait: int
    group: str
    # How many the rank had begun in this group, up to this one.
    number: int
    op: str
    is_done: bool
    # Of those still in the Flight Recorder: how many were like it, and how many of these followed the same one.
    like_it: int
    like_it_here: int
    bytes: int | None = None
