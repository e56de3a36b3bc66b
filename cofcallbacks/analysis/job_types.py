"""The shape of a summary's `job`. docs/restarts.md says what each key means."""

from typing import TypedDict


class JobSegment(TypedDict):
    record: str
    segment: int
    status: str
    start_s: float | None
    wall_s: float
    # Since the end of the one before.
    down_s: float | None
    # As the job counts them. None where it made no step, or its place in the job is not known.
    first_step: int | None
    last_step: int | None
    redone_steps: int | None
    energy_j: float | None


class Saving(TypedDict):
    # The restarts that lost steps, and the running time for each.
    failures: int
    between_failures_s: float | None
    checkpoints: int
    checkpoint_s: float | None
    every_steps: int | None
    best_every_steps: int | None
    best_every_s: float | None
    # What that would have saved, to be expected.
    gain_s: float | None


class WholeJob(TypedDict):
    wall_s: float | None
    restarts: int | None
    down_s: float | None
    steps: int | None
    redone_steps: int | None
    goodput: float | None
    energy_j: float | None
    # kept_steps, redone_steps, startup, checkpoint, validation, other and down. They add up to `wall_s`.
    time_s: dict[str, float] | None
    saving: Saving | None
    segments: list[JobSegment]
