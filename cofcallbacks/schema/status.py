"""A segment's manifest, and the status of each part that writes into it."""

from typing import Any, Literal, TypeVar

from msgspec import Struct, convert

from cofcallbacks.schema.facts import Facts
from cofcallbacks.schema.live import Heartbeat, Pace
from cofcallbacks.schema.tables import Columns

Status = Literal["completed", "unfinished", "interrupted", "failed", "oom"]
Setting = bool | int | float | str | None
SomeFacts = TypeVar("SomeFacts", bound=Facts)

# Keys of `unmeasured`, beside the probes' names. Some are followed by a dot and the part, as in `energy.cpu`.
RECORDING, RECORD, COUNTING, DEVICE_CLOCK, LOGGER = "recording", "record", "counting", "device_clock", "logger"
HANGS, LAST_STEP = "hangs", "progress.total_steps"


class Manifest(Struct):
    format: int
    start_s: float | None = None
    # None, and the stage `command`, where only a launcher recorded.
    framework: str | None = None
    stage: str | None = None
    ranks: int | None = None
    data_ranks: int | None = None
    clock: str = "host"
    device_kind: str = "cpu"
    environment: dict[str, Any] = {}


class Failure(Struct):
    step: int
    phase: str
    error: str
    traceback: str | None = None
    time_s: float | None = None


class RankStatus(Struct, omit_defaults=True):
    status: Status
    step: int
    phase: str
    elapsed_s: float
    failure: Failure | None = None
    calls: int = 1
    trained: bool = False
    # By `cof run` or a sweep, so the script itself may know nothing of us.
    launched: bool = False
    # The part of `startup` before the trainer or the loop was first seen, which is mostly imports.
    launch_s: float = 0.0
    # Its steps' phases beyond STEP_PHASES, and the tables beyond TABLES.
    phases: tuple[str, ...] = ()
    tables: dict[str, Columns] = {}
    # The phases that its adapter could not see, each with the reason. Their time lies in other phases.
    unseen: dict[str, str] = {}
    unmeasured: dict[str, str] = {}
    why_uncounted: dict[str, str] = {}
    settings: dict[str, Setting] = {}
    metrics: dict[str, Setting] = {}
    facts: dict[str, Any] = {}
    record_failure: str | None = None
    # Format 1 has none of these.
    ranks: int | None = None
    own_cost_s: float | None = None
    time_s: float | None = None
    flush_interval_s: float | None = None
    rows: dict[str, int] | None = None
    beat: Heartbeat | None = None
    pace: Pace | None = None

    def facts_of(self, kind: type[SomeFacts]) -> SomeFacts | None:
        return convert(self.facts[kind.key], kind) if kind.key in self.facts else None


class LauncherStatus(Struct):
    """Written by `cof run` and `cof-sweep`, once the command has ended."""

    status: Status
    exit_code: int | None = None
    duration_s: float | None = None
    error: str | None = None
    command: list[str] = []
    providers: list[str] = []
    unmeasured: dict[str, str] = {}
    # The tools whose output was read, even where it had no row.
    parsed: list[str] = []
    # Only where no rank recorded: the largest process's peak, and the devices that the energy's total must cover.
    peak_memory_bytes: int | None = None
    energy_devices: list[str] = []
