"""The machine beside a rank: its loader's workers, its CPUs, and whoever else uses them."""

from cofcallbacks.schema.kinds import Facts, Row


class HostRow(Row):
    table = "host"
    # The step at the window's end.
    step: int
    start_s: float
    duration_s: float
    workers: int | None = None
    # What the workers hold that they do not share with the training process.
    workers_bytes: int | None = None
    # Of the window, how long the training thread was ready to run and had no CPU.
    cpu_wait_share: float | None = None
    # Of the CPUs that the process may use, how many were idle on average. No more than its cgroup's quota leaves.
    idle_cpus: float | None = None
    # How many this process and those that it started kept busy, and how many all others did, other ranks among them.
    own_cpus: float | None = None
    other_cpus: float | None = None
    # Of the window, for how long at most its cgroup had used up its quota. 0 without a quota.
    throttled_share: float | None = None
    # Other processes on its GPU, other ranks among them: all, those that computed, and their share of the GPU's time.
    gpu_processes: int | None = None
    gpu_busy_processes: int | None = None
    gpu_others_share: float | None = None


class HostFacts(Facts):
    key = "host"
    name: str | None = None
    # By its affinity, and by its cgroup's quota.
    usable_cpus: float | None = None
    # The numbers of those that its affinity allows.
    cpus: tuple[int, ...] = ()
    quota_cpus: float | None = None
    gpus: tuple[str, ...] = ()
    # False where the time line ran on a clock that was passed in. The host's windows are then of another time.
    shares_clock: bool = True


class SettingFacts(Facts):
    """What this rank's settings were seen to cost. It is kept out of `settings`, which runs are compared by."""

    key = "setting_costs"
    threads: int | None = None
    # The stacks that anomaly detection formatted, one for each node of the graph.
    anomaly_stacks: int = 0
    anomaly_s: float = 0.0
    empty_cache_calls: int = 0
    empty_cache_s: float = 0.0
    # Whether most of the weights seen at work were those of convolutions.
    convolves: bool = False
    # Whether the accelerator has units for TF32 and bf16.
    has_tf32_and_bf16: bool | None = None
    # On a CPU: how many times as long as in float32 a product of matrices takes, in the precision in use.
    precision_slowdown: float | None = None
    # Under find_unused_parameters: the parameters that got no gradient in the steps that DDP sampled, and what its
    # search takes after one forward pass.
    unused_parameters_bytes: int | None = None
    unused_search_s: float | None = None
