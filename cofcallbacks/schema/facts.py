"""What the probes know of a whole run, beside their rows. Each is kept in the rank's status, under its `key`."""

from msgspec import Struct

from cofcallbacks.schema.code import AgeingFacts
from cofcallbacks.schema.holders import HolderFacts
from cofcallbacks.schema.host import HostFacts, SettingFacts
from cofcallbacks.schema.kinds import Facts as Facts
from cofcallbacks.schema.requests import RequestFacts


class GpuPeak(Struct):
    index: int
    peak_bytes: int
    limit_bytes: int


class MemoryFacts(Facts):
    key = "memory"
    source: str | None = None
    limit_bytes: int | None = None
    host_limit_bytes: int | None = None
    # None where the segment never passed the peak that it inherited.
    peak_bytes: int | None = None
    inherited_peak_bytes: int | None = None
    peak_phase: str | None = None
    peak_step: int | None = None
    # Where an evaluation set the peak: what it had been until an evaluation first raised it.
    training_peak_bytes: int | None = None
    parameters_bytes: int | None = None
    gradients_bytes: int | None = None
    optimizer_bytes: int | None = None
    activations_bytes: int | None = None
    allocator_retries: int | None = None
    # Only where the process uses several.
    devices: tuple[GpuPeak, ...] = ()
    snapshot: str | None = None


class FlopsFacts(Facts):
    """`flops` for each unit that `per` names: `steps`, or a column of that table."""

    key = "flops"
    per: str
    flops: float
    source: str
    peak_flops: float
    peak_source: str


class EnergyFacts(Facts):
    key = "energy"
    # Those that the total must cover.
    devices: tuple[str, ...] = ()
    carbon_g_per_kwh: float | None = None


class GpuActivity(Struct):
    span_s: float
    idle_s: float
    compute_s: float
    comm_s: float
    overlap: float | None


class ProfileFacts(Facts):
    """Of the latest window."""

    key = "profile"
    trace: str | None = None
    gpu: GpuActivity | None = None


class CommFacts(Facts):
    key = "comm"
    overflowed: int = 0


# Those that every reader knows.
FACTS = (
    MemoryFacts,
    FlopsFacts,
    EnergyFacts,
    ProfileFacts,
    RequestFacts,
    CommFacts,
    HostFacts,
    SettingFacts,
    HolderFacts,
    AgeingFacts,
)
