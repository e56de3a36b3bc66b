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
    # Of the CPUs that the process may use, how many were idle on average.
    idle_cpus: float | None = None


class HostFacts(Facts):
    key = "host"
    name: str | None = None
    # By its affinity, and by its cgroup's quota.
    usable_cpus: float | None = None
