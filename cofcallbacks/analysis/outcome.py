"""How a segment ended: the worst of what its ranks and its launcher say."""

from typing import Any

from cofcallbacks.schema import STATUSES
from cofcallbacks.store.reader import Segment


def status_of(segment: Segment) -> str:
    statuses = [status["status"] for status in segment.statuses.values()]
    if segment.launcher:
        statuses.append(segment.launcher["status"])
    if segment.missing_ranks or not statuses:
        statuses.append("unfinished")
    return str(max(statuses, key=STATUSES.index))


def failure_of(segment: Segment) -> dict[str, Any] | None:
    """The first rank to fail. The others only lose their connection to it."""
    failed = [(rank, status) for rank, status in segment.statuses.items() if "failure" in status]
    if failed:
        rank, status = min(failed, key=lambda it: (-STATUSES.index(it[1]["status"]), it[1]["failure"]["time_s"]))
        return {"rank": rank, **{key: status["failure"][key] for key in ("step", "phase", "error", "traceback")}}
    if not segment.launcher.get("error"):
        return None
    # The launcher saw the process die. A rank that never said goodbye shows where.
    silent = [(rank, status) for rank, status in segment.statuses.items() if status["status"] == "unfinished"]
    place: dict[str, Any] = dict.fromkeys(("rank", "step", "phase"))
    if silent:
        rank, status = min(silent, key=lambda it: it[1]["elapsed_s"])
        place = {"rank": rank, "step": status["step"], "phase": status["phase"]}
    return {**place, "error": segment.launcher["error"], "traceback": None}
