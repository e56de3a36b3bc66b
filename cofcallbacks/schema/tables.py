"""The record's tables. `segment` and `rank` come from a file's place, not from its rows."""

from collections.abc import Iterable

from cofcallbacks.schema import BACKWARD, DATA, FORWARD, OPTIMIZER, STEP_PHASES
from cofcallbacks.schema.code import FrameRow, HookCallsRow, HookRow, LineRow, RecompileRow, StackRow
from cofcallbacks.schema.host import HostRow
from cofcallbacks.schema.kinds import Columns as Columns
from cofcallbacks.schema.kinds import Row as Row
from cofcallbacks.schema.kinds import SqlType as SqlType
from cofcallbacks.schema.live import HangRow, LastCollectiveRow, WaitRow
from cofcallbacks.schema.modules import ModuleRow

LAG_PHASES = (DATA, FORWARD, BACKWARD, OPTIMIZER)


class SpanRow(Row):
    table = "spans"
    step: int
    kind: str
    name: str
    start_s: float | None = None
    duration_s: float | None = None
    host_duration_s: float | None = None
    own_s: float | None = None
    compiled: bool | None = None
    # Within an evaluation: its wait for batches, the model, keeping the outputs, and the metrics.
    loader_s: float | None = None
    model_s: float | None = None
    outputs_s: float | None = None
    metrics_s: float | None = None


class MemoryRow(Row):
    table = "memory"
    step: int
    start_s: float
    phase: str
    source: str
    label: str | None = None
    ma_bytes: int | None = None
    mm_bytes: int | None = None
    mr_bytes: int | None = None
    rss_bytes: int | None = None
    phase_peak_bytes: int | None = None
    resting: bool | None = None


class EnergyRow(Row):
    table = "energy"
    step: int
    device: str
    kind: str
    method: str
    shared: bool
    start_s: float
    duration_s: float
    energy_j: float
    power_integral_j: float | None = None
    utilization: float | None = None
    temperature_c: float | None = None
    sm_clock_mhz: float | None = None
    sm_clock_max_mhz: float | None = None
    power_limit_w: float | None = None
    default_power_limit_w: float | None = None
    throttle: str | None = None


class OpRow(Row):
    table = "ops"
    name: str
    calls: int
    self_cpu_s: float
    total_cpu_s: float | None = None
    self_device_s: float | None = None
    # Which `cof profile` asked for the window. None for CofProfiler's own.
    request: int | None = None


class KernelRow(Row):
    table = "kernels"
    name: str
    kind: str
    start_s: float
    duration_s: float
    request: int | None = None


class CollectiveRow(Row):
    table = "collectives"
    step: int
    start_s: float
    phase: str | None = None
    op: str | None = None
    dtype: str | None = None
    group: str | None = None
    bytes: int | None = None
    group_size: int | None = None
    duration_s: float | None = None
    bus_share: float | None = None
    bus_bytes_per_s: float | None = None


class TimedCollectiveRow(CollectiveRow):
    """From the profiler. A reader merges these into `collectives`."""

    table = "collective_times"


class LinkRow(Row):
    table = "links"
    link: str
    kind: str
    scope: str
    host: str
    step: int | None = None
    start_s: float | None = None
    duration_s: float | None = None
    sent_bytes: int | None = None
    received_bytes: int | None = None


class MassifRow(Row):
    table = "massif"
    pid: int
    time: int
    heap_bytes: int
    extra_bytes: int
    is_peak: bool


class CallgrindRow(Row):
    table = "callgrind"
    function: str
    calls: int
    self_instructions: int
    top_caller: str | None


class CachegrindRow(Row):
    table = "cachegrind"
    function: str
    instructions: int
    d1_misses: int
    ll_misses: int


class MemcheckRow(Row):
    table = "memcheck"
    kind: str
    what: str
    function: str | None
    file: str | None
    line: int | None


def step_columns(phases: Iterable[str]) -> Columns:
    """`steps` has no class, since it has two columns for each phase that a run's steps had."""
    times = [f"{clock}{name}_s" for clock in ("", "host_") for name in ("step", *phases)]
    return {
        "step": "BIGINT",
        "start_s": "DOUBLE",
        **dict.fromkeys(("micro_batches", "samples", "tokens", "padded_tokens", "generated_tokens"), "BIGINT"),
        "elements": "BIGINT",
        **dict.fromkeys((*times, *(f"lag_{phase}_s" for phase in LAG_PHASES), "gc_s", "own_s", "loss"), "DOUBLE"),
        **dict.fromkeys(("epoch_start", "compiled", "profiled", "non_finite"), "BOOLEAN"),
    }


_MEASURED = (SpanRow, MemoryRow, EnergyRow, OpRow, KernelRow, ModuleRow, CollectiveRow, HostRow)
_CODE = (LineRow, StackRow, FrameRow, HookRow, HookCallsRow, RecompileRow, HangRow, LastCollectiveRow, WaitRow)
_LAUNCHERS = (LinkRow, MassifRow, CallgrindRow, CachegrindRow, MemcheckRow)
# Those that every reader knows. A rank's status declares any other table that it wrote.
TABLES = {"steps": step_columns(STEP_PHASES)} | {row.table: row.columns() for row in (*_MEASURED, *_CODE, *_LAUNCHERS)}
# These have no file. A reader sums them up from another table.
SUMS = {LineRow.table: StackRow.table, HookRow.table: HookCallsRow.table}
