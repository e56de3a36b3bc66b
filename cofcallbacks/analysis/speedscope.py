"""The sampled stacks in speedscope's file format."""

from typing import Any

from cofcallbacks.analysis.captured import records
from cofcallbacks.analysis.run import Run
from cofcallbacks.errors import CofError
from cofcallbacks.schema import VERSION

_SCHEMA = "https://www.speedscope.app/file-format-schema.json"
_LOST = {"function": "(not in the record)", "file": None, "line": None, "caller": None}


class _Frames:
    """Each rank numbers its own tree of frames. speedscope has one list, with each line of code once."""

    def __init__(self, run: Run) -> None:
        self._tree = {(row["segment"], row["rank"], row["frame"]): row for row in records(run.table("frames"))}
        self._indices: dict[tuple[Any, ...], int] = {}

    def stack(self, segment: int, rank: int, innermost: int) -> list[int]:
        """The outermost frame first."""
        stack: dict[int, int] = {}
        number = innermost
        while number is not None and number not in stack:  # A damaged record may have a cycle.
            frame = self._tree.get((segment, rank, number), _LOST)
            code = frame["function"] or "?", frame["file"], frame["line"]
            stack[number], number = self._indices.setdefault(code, len(self._indices)), frame["caller"]
        return list(stack.values())[::-1]

    def listed(self) -> list[dict[str, Any]]:
        keys = ("name", "file", "line")
        return [{key: part for key, part in zip(keys, code, strict=True) if part is not None} for code in self._indices]


def _why_none(run: Run) -> str:
    remedy = "Run it with `cof run -p time,mem,stacks`." if run.rows.was_launched else "Add CofStacks()."
    reason = run.rows.unmeasured("stacks") or run.summary["unmeasured"].get("stacks")
    return f"{run.path} has no sampled stacks" + (f": {reason}." if reason else f". {remedy}")


def speedscope_file(run: Run) -> dict[str, Any]:
    """A profile for each rank, process and phase. Samples are sums, so their order is not that of time."""
    stacks = run.table("stacks")
    if stacks.empty:
        raise CofError(_why_none(run))
    frames, profiles = _Frames(run), []
    by_profile: dict[tuple[Any, ...], list[dict[str, Any]]] = {}
    keys = ["segment", "rank", "process", "phase"]
    for row in records(stacks.groupby([*keys, "frame"])["seconds"].sum().reset_index()):
        by_profile.setdefault(tuple(row[key] for key in keys), []).append(row)
    for (segment, rank, process, phase), rows in by_profile.items():
        samples = sorted((frames.stack(segment, rank, row["frame"]), row["seconds"]) for row in rows)
        profiles.append(
            {
                "type": "sampled",
                "name": (f"segment {segment}, " if len(run.segments) > 1 else "") + f"rank {rank}, {process}, {phase}",
                "unit": "seconds",
                "startValue": 0,
                "endValue": sum(time_s for _, time_s in samples),
                "samples": [stack for stack, _ in samples],
                "weights": [time_s for _, time_s in samples],
            }
        )
    return {
        "$schema": _SCHEMA,
        "name": run.path.name,
        "exporter": f"cofcallbacks@{VERSION}",
        "activeProfileIndex": max(range(len(profiles)), key=lambda index: profiles[index]["endValue"]),
        "shared": {"frames": frames.listed()},
        "profiles": profiles,
    }
