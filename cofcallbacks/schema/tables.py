"""The record's tables. `segment` and `rank` come from a file's place, not from its rows."""

from collections.abc import Iterable
from typing import ClassVar, Literal, get_args

from msgspec import Struct, structs

from cofcallbacks.schema import BACKWARD, DATA, FORWARD, OPTIMIZER, STEP_PHASES

SqlType = Literal["BIGINT", "DOUBLE", "VARCHAR", "BOOLEAN"]
Columns = dict[str, SqlType]

_SQL_TYPES: dict[type, SqlType] = {int: "BIGINT", float: "DOUBLE", str: "VARCHAR", bool: "BOOLEAN"}
LAG_PHASES = (DATA, FORWARD, BACKWARD, OPTIMIZER)


class Row(Struct, omit_defaults=True):
    """Its first field is never null, which is how a reader tells it from a torn line."""

    table: ClassVar[str]

    @classmethod
    def columns(cls) -> Columns:
        return {field.name: _SQL_TYPES[(get_args(field.type) or (field.type,))[0]] for field in structs.fields(cls)}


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


class KernelRow(Row):
    table = "kernels"
    name: str
    kind: str
    start_s: float
    duration_s: float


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
        **dict.fromkeys((*times, *(f"lag_{phase}_s" for phase in LAG_PHASES), "gc_s", "own_s"), "DOUBLE"),
        **dict.fromkeys(("epoch_start", "compiled", "profiled"), "BOOLEAN"),
    }


_MEASURED = (SpanRow, MemoryRow, EnergyRow, OpRow, KernelRow, CollectiveRow)
_LAUNCHERS = (LinkRow, MassifRow, CallgrindRow, CachegrindRow, MemcheckRow)
# Those that every reader knows. A rank's status declares any other table that it wrote.
TABLES = {"steps": step_columns(STEP_PHASES)} | {row.table: row.columns() for row in (*_MEASURED, *_LAUNCHERS)}
