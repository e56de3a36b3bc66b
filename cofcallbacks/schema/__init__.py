"""The record's vocabulary: phases, statuses and the format version."""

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
GENERATION = "generation"
REWARD = "reward"

# Every reader knows these. A rank's status lists any other that its steps had: generation, reward, or a user's own.
STEP_PHASES = (DATA, H2D, FORWARD, BACKWARD, FORWARD_BACKWARD, OPTIMIZER, OTHER)
SPAN_PHASES = (STARTUP, VALIDATION, TEST, PREDICT, CHECKPOINT)
PHASES = (STARTUP, *STEP_PHASES[:-1], VALIDATION, TEST, PREDICT, CHECKPOINT, OTHER)

# The parts of an evaluation or of start-up. Their time stays with that phase.
LOADER, MODEL, OUTPUTS, METRICS = PARTS = ("loader", "model", "outputs", "metrics")

# Best first. A rank that failed explains the ranks that were interrupted or killed after it.
STATUSES = ("completed", "unfinished", "interrupted", "failed", "oom")

# A loss on a device is looked at in one step of so many, since each look is a copy.
LOSS_CHECK_STEPS = 10

_WARMUP_STEPS_MOST = 5


def warmup_steps(steps: int) -> int:
    """How many of a segment's first steps stay out of its statistics: a fifth, rounded up, and five at most."""
    return min(_WARMUP_STEPS_MOST, -(-steps // 5))
