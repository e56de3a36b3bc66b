"""A sweep's manifest, and the result of each of its runs. docs/sweep.md describes the folder."""

from typing import Any, TypedDict


class Metric(TypedDict):
    name: str
    goal: str | None


class Configuration(TypedDict):
    parameters: dict[str, Any]
    runs: list[str]


class _Seldom(TypedDict, total=False):
    # The configs that the run read and then wrote, as it left them.
    saved_back: dict[str, str]
    # It trained, and none of its processes told what it opened.
    unheard: bool


class Sources(_Seldom):
    """Paths are relative to the folder in which the run starts, so that a project can move."""

    files: dict[str, str]
    # What the run wrote, and what changed during the run without our seeing who wrote it.
    written: list[str]
    perhaps_written: list[str]
    packages: dict[str, str]
    sites: list[str]


class Seen(TypedDict, total=False):
    """The code, configs and packages as a run used them, or as the launcher last found them on the disk."""

    ended_s: float
    sources: list[Sources]
    # When each config that the runs save back was last found edited.
    edited_s: dict[str, float]


class SweepManifest(TypedDict, total=False):
    """Empty before the first launch. Format 1 has neither `busy_limit` nor `looked`."""

    format: int
    metric: Metric
    busy_limit: float
    looked: Seen
    configurations: dict[str, Configuration]


class Result(Seen, total=False):
    """Each has its `status`, and the rest as far as the run got."""

    status: str
    error: str | None
    exit_code: int | None
    duration_s: float
    # The one with the launcher's part, and all that this start of the command wrote.
    segment: int
    segments: list[int]
    # The share of its CPU time that other work took: while it was measured, and in all.
    lost_share: float | None
    lost_share_of_run: float | None
    log: str
    log_from_byte: int
    # Never stored: they are added when a completed run is read.
    figures: dict[str, float | None]
    logged: dict[str, float]
    disturbed_share: float | None
