"""Which lines and which hook a stretch of lost time belongs to."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import PurePath
from typing import NamedTuple

import pandas as pd

from cofcallbacks.analysis.advice.on_time import Evidence
from cofcallbacks.analysis.rows import Rows
from cofcallbacks.analysis.summary_types import Place
from cofcallbacks.schema.code import IMPORT, LOGGER, MAIN, TRAINER

LINE = ["file", "line", "function"]
_PLACES_MOST = 3
_SHARE_LEAST = 0.1
# Fewer say nothing of a share.
_SAMPLES_LEAST = 3


class Blame(NamedTuple):
    """Ready for a finding. All of it is empty where no line stands out."""

    where: Sequence[Place] = ()
    evidence: Sequence[Evidence] = ()
    figures: dict[str, float | str | None] = {}  # noqa: RUF012

    @property
    def share(self) -> float:
        return sum(place["share"] or 0.0 for place in self.where)

    @property
    def call(self) -> str:
        return str(self.figures.get("call") or "")


def place_name(file: str, line: int) -> str:
    return f"{PurePath(file).name}:{line}"


def blame(stacks: pd.DataFrame, among: pd.DataFrame | None = None) -> Blame:
    """The user's lines in `stacks`, each with its share of `among`, which by default is the same."""
    if stacks.empty:
        return Blame()
    total_s = float((stacks if among is None else among)["seconds"].sum())
    # The line that started the trainer is on every stack, and says nothing.
    own = stacks[stacks["file"].notna() & ~stacks["work"].isin([TRAINER, IMPORT])]
    lines = own.groupby(LINE, as_index=False)[["seconds", "samples"]].sum()
    lines = lines[(lines["seconds"] >= _SHARE_LEAST * total_s) & (lines["samples"] >= _SAMPLES_LEAST)]
    if lines.empty or not total_s:
        return Blame()
    where: list[Place] = [
        {"file": file, "line": int(line), "function": function, "share": round(min(1.0, seconds / total_s), 3)}
        for file, line, function, seconds, _ in lines.sort_values("seconds", ascending=False).to_numpy()[:_PLACES_MOST]
    ]
    first = where[0]
    calls = own[(own["file"] == first["file"]) & (own["line"] == first["line"])]
    calls_s = calls.groupby(calls["call"].fillna(""))["seconds"].sum()
    call = str(calls_s.idxmax()) or None
    figures = {"place": place_name(first["file"], first["line"]), "function": first["function"]}
    evidence = Evidence.AT_LINE_CALLING if call else Evidence.AT_LINE
    return Blame(where, [evidence], {**figures, "line_share": first["share"], "call": call})


class Costly(NamedTuple):
    """A callback's costliest hook in one phase, or all of a logger's calls there, on the rank where it takes most."""

    name: str
    hook: str
    kind: str
    phase: str
    rank: int
    calls: int
    time_s: float
    file: str | None
    line: int | None

    @property
    def owner(self) -> str:
        return self.name if self.kind == LOGGER else f"{self.name}.{self.hook}"


class Code:
    def __init__(self, rows: Rows) -> None:
        self._rows = rows

    @cached_property
    def stacks(self) -> pd.DataFrame:
        stacks = self._rows.table("stacks")
        return stacks.astype({"seconds": float, "python_s": float, "samples": float, "step": float, "last_step": float})

    def in_phase(self, phase: str, process: str = MAIN, rank: int | None = None) -> pd.DataFrame:
        stacks = self.stacks[(self.stacks["phase"] == phase) & (self.stacks["process"] == process)]
        return stacks if rank is None else stacks[stacks["rank"] == rank]

    @cached_property
    def hooks(self) -> list[Costly]:
        """The costliest first."""
        calls = self._rows.table("hook_calls").astype({"phase_s": float})
        if calls.empty:
            return []
        firsts = dict.fromkeys(("kind", "file", "line"), "first")
        hooks = calls.groupby(["rank", "name", "phase", "hook"], as_index=False).agg(
            {"calls": "sum", "phase_s": "sum", **firsts}
        )
        hooks["all_s"] = hooks.groupby(["rank", "name", "phase"])["phase_s"].transform("sum")
        hooks = hooks.sort_values(["all_s", "phase_s"], ascending=False).drop_duplicates(["name", "phase"])
        return [
            Costly(
                *(each["name"], each["hook"], each["kind"], each["phase"], int(each["rank"]), int(each["calls"])),
                each["all_s"],
                *((None, None) if pd.isna(each["file"]) else (each["file"], int(each["line"]))),
            )
            for each in hooks.to_dict("records")
        ]

    def hook_behind(self, phase: str, lost_s: float) -> Costly | None:
        """The one that alone takes at least half of that time."""
        return next((hook for hook in self.hooks if hook.phase == phase and hook.time_s >= lost_s / 2), None)

    def through(self, stacks: pd.DataFrame) -> Iterator[tuple[list[tuple[str, str]], float]]:
        """Each stack's files and functions, innermost first, with its seconds."""
        table = self._rows.table("frames")
        frames = {(row["rank"], row["frame"]): row for row in table.astype({"caller": float}).to_dict("records")}
        for rank, number, seconds in zip(stacks["rank"], stacks["frame"], stacks["seconds"], strict=True):
            stack: list[tuple[str, str]] = []
            while (frame := frames.get((rank, number))) and len(stack) < len(frames):
                stack.append((frame["file"], frame["function"]))
                number = frame["caller"]
            yield stack, seconds

    def within(self, hook: Costly, stacks: pd.DataFrame) -> pd.DataFrame:
        """Those of the stacks that pass through a hook of the user's."""
        stacks = stacks[stacks["rank"] == hook.rank]
        is_inside = [(hook.file, hook.hook) in stack for stack, _ in self.through(stacks)]
        return stacks[pd.Series(is_inside, index=stacks.index, dtype=bool)]
