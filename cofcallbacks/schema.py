"""The record's vocabulary: phases, statuses, tables and the format version."""

VERSION = "0.2.0"
FORMAT = 2

KIB, MIB, GIB = 2**10, 2**20, 2**30

DATA = "data"
H2D = "h2d"
FORWARD = "forward"
BACKWARD = "backward"
FORWARD_BACKWARD = "forward_backward"
OPTIMIZER = "optimizer"
OTHER = "other"
STARTUP = "startup"
VALIDATION = "validation"
TEST = "test"
PREDICT = "predict"
CHECKPOINT = "checkpoint"

STEP_PHASES = (DATA, H2D, FORWARD, BACKWARD, FORWARD_BACKWARD, OPTIMIZER, OTHER)
PHASES = (STARTUP, *STEP_PHASES[:-1], VALIDATION, TEST, PREDICT, CHECKPOINT, OTHER)

# Best first. A rank that failed explains the ranks that were interrupted or killed after it.
STATUSES = ("completed", "unfinished", "interrupted", "failed", "oom")

_INT, _FLOAT, _TEXT, _FLAG = "BIGINT", "DOUBLE", "VARCHAR", "BOOLEAN"


def _columns(kind: str, names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), kind)


# Columns by table, with their SQL types. `segment` and `rank` come from a file's place, not from its rows.
TABLES: dict[str, dict[str, str]] = {
    "steps": {
        "step": _INT,
        "start_s": _FLOAT,
        **_columns(_INT, "micro_batches samples tokens padded_tokens"),
        **{f"{clock}{name}_s": _FLOAT for clock in ("", "host_") for name in ("step", *STEP_PHASES)},
        **{f"lag_{name}_s": _FLOAT for name in (DATA, FORWARD, BACKWARD, OPTIMIZER)},
        **_columns(_FLOAT, "gc_s own_s"),
        **_columns(_FLAG, "epoch_start compiled profiled"),
    },
    "spans": {
        "step": _INT,
        **_columns(_TEXT, "kind name"),
        **_columns(_FLOAT, "start_s duration_s host_duration_s own_s"),
    },
    "memory": {
        "step": _INT,
        "start_s": _FLOAT,
        **_columns(_TEXT, "phase source label"),
        **_columns(_INT, "ma_bytes mm_bytes mr_bytes rss_bytes phase_peak_bytes"),
        "resting": _FLAG,
    },
    "energy": {
        "step": _INT,
        **_columns(_TEXT, "device kind method"),
        "shared": _FLAG,
        **_columns(_FLOAT, "start_s duration_s energy_j power_integral_j utilization temperature_c"),
        **_columns(_FLOAT, "sm_clock_mhz sm_clock_max_mhz power_limit_w default_power_limit_w"),
        "throttle": _TEXT,
    },
    "ops": {"name": _TEXT, "calls": _INT, **_columns(_FLOAT, "self_cpu_s total_cpu_s self_device_s")},
    "kernels": {**_columns(_TEXT, "name kind"), **_columns(_FLOAT, "start_s duration_s")},
    "collectives": {
        "step": _INT,
        "start_s": _FLOAT,
        **_columns(_TEXT, "phase op dtype group"),
        **_columns(_INT, "bytes group_size"),
        **_columns(_FLOAT, "duration_s bus_share bus_bytes_per_s"),
    },
    "links": {
        **_columns(_TEXT, "link kind scope host"),
        "step": _INT,
        **_columns(_FLOAT, "start_s duration_s"),
        **_columns(_INT, "sent_bytes received_bytes"),
    },
    "massif": {**_columns(_INT, "pid time heap_bytes extra_bytes"), "is_peak": _FLAG},
    "callgrind": {"function": _TEXT, **_columns(_INT, "calls self_instructions"), "top_caller": _TEXT},
    "cachegrind": {"function": _TEXT, **_columns(_INT, "instructions d1_misses ll_misses")},
    "memcheck": {**_columns(_TEXT, "kind what function file"), "line": _INT},
}

_WARMUP_STEPS_MOST = 5


def warmup_steps(steps: int) -> int:
    """How many of a segment's first steps stay out of its statistics: a fifth, rounded up, and five at most."""
    return min(_WARMUP_STEPS_MOST, -(-steps // 5))
