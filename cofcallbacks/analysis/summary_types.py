"""The shape of a summary. docs/summary.md says what each key means."""

from typing import Any, Literal, TypedDict, cast

from cofcallbacks.analysis.job_types import WholeJob
from cofcallbacks.schema.status import Setting


class Spread(TypedDict):
    mean: float
    p50: float
    p95: float
    max: float


class _Advised(TypedDict, total=False):
    # Only after running out of memory.
    advice: str


class Failure(_Advised):
    rank: int | None
    step: int | None
    phase: str | None
    error: str
    traceback: str | None


class LaterFailure(Failure):
    segment: int
    stage: str | None
    status: str


Live = Literal["running", "stuck", "dead"]


class Progress(TypedDict):
    step: int
    total_steps: int | None
    eta_s: float | None
    step_s: float | None
    samples_per_s: float | None
    tokens_per_s: float | None
    # As text where it is not finite.
    loss: float | str | None


class RankNow(TypedDict):
    rank: int
    host: str | None
    pid: int | None
    step: int
    phase: str
    since_s: float | None
    state: str
    silent_s: float | None


class GpuPeak(TypedDict):
    index: int
    peak_bytes: int
    limit_bytes: int


class _DeviceMemory(TypedDict, total=False):
    allocator_retries: int
    snapshot: str
    devices: list[GpuPeak]


class Memory(_DeviceMemory):
    rank: int
    ma_bytes: int
    mm_bytes: int
    mr_bytes: int
    rss_bytes: int
    source: str | None
    limit_bytes: int | None
    peak_phase: str | None
    peak_step: int | None
    parameters_bytes: int | None
    gradients_bytes: int | None
    optimizer_bytes: int | None
    activations_bytes: int | None
    # The loader's workers, and what they did not share with the training process, when that was most.
    workers: int | None
    workers_bytes: int | None


class _SecondSensor(TypedDict, total=False):
    power_integral_j: float
    sensors_disagree: bool


class EnergyDevice(_SecondSensor):
    device: str
    kind: str
    method: str
    shared: bool
    energy_j: float
    covered_s: float
    whole: bool


class MfuBasis(TypedDict):
    per: str
    flops: float
    source: str
    peak_flops: float
    peak_source: str


class GpuActivity(TypedDict):
    span_s: float
    idle_s: float
    compute_s: float
    comm_s: float
    overlap: float | None


class Place(TypedDict):
    file: str
    line: int
    function: str
    # Of the cost that the finding is about.
    share: float | None


class WordedChange(TypedDict):
    setting: str
    now: Setting
    proposed: Setting


class WordedFinding(TypedDict):
    kind: str
    rank: int | None
    speedup: float | None
    steady_speedup: float | None
    evidence: str
    advice: str
    where: list[Place] | None
    owner: str | None
    change: WordedChange | None
    figures: dict[str, float | str | None]


class Digest(TypedDict):
    """What the summary of a run and that of a trace have in common."""

    gpu: GpuActivity | None
    # Each capture table's top rows, with that table's columns.
    captured: dict[str, Any]
    findings: list[WordedFinding]
    unmeasured: dict[str, str]


class TraceSummary(Digest):
    trace: str
    rank: int
    kernels: int
    comm_kernels: int


class Summary(Digest):
    format: int
    segments: int
    segment: int
    framework: str | None
    stage: str | None
    calls: int
    ranks: int
    missing_ranks: list[int]
    clock: str
    status: str
    complete: bool
    live: Live | None
    progress: Progress | None
    now: list[RankNow]
    failure: Failure | None
    later_failure: LaterFailure | None
    later_unfinished: int | None
    later_live: Live | None
    steps: int
    wall_s: float | None
    time_s: dict[str, float | None]
    step_s: Spread | None
    phase_s: dict[str, Spread]
    # By phase (validation, startup and their like), the seconds of each part: loader, model, outputs, metrics, ...
    inside_s: dict[str, dict[str, float]]
    samples: int | None
    samples_per_s: float | None
    tokens: int | None
    tokens_per_s: float | None
    generated_tokens: int | None
    generated_tokens_per_s: float | None
    mfu: float | None
    mfu_basis: MfuBasis | None
    own_cost_s: float | None
    peak_memory_bytes: int | None
    memory: Memory | None
    energy_devices: list[EnergyDevice]
    dram_energy_j: float | None
    energy_j: float | None
    power_w: float | None
    energy_j_estimate: dict[str, float] | None
    j_per_step_estimate: float | None
    j_per_sample: float | None
    j_per_token: float | None
    co2_g: float | None
    job: WholeJob | None
    probes: dict[str, object]
    metrics: dict[str, Setting]
    settings: dict[str, Setting]
    environment: dict[str, Any]
    launcher: dict[str, Any] | None


def figure(summary: Summary | Memory | GpuActivity, name: str) -> float | None:
    """A number whose key is known only when the program runs."""
    return cast(float | None, summary.get(name))
