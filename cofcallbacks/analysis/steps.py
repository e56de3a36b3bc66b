"""What analysis keeps of a segment's steps, and how it comes from rows that are all at hand."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cofcallbacks.analysis.held_up import move_waits
from cofcallbacks.schema import DATA, GENERATION, OPTIMIZER, warmup_steps
from cofcallbacks.schema.tables import LAG_PHASES

# A table's columns, as plain floats and flags. Only `rank` and `step` are integers. One without any value may lack.
Numbers = dict[str, NDArray[Any]]

COUNTS = ("micro_batches", "samples", "tokens", "padded_tokens", "generated_tokens", "elements")
_FLAGS = ("epoch_start", "compiled", "profiled", "non_finite")


class Layout(NamedTuple):
    phases: tuple[str, ...]
    on_device: bool
    framework: str | None
    has_stacks: bool

    @property
    def times(self) -> list[str]:
        return [f"{name}_s" for name in ("step", *self.phases)]

    @property
    def amounts(self) -> list[str]:
        """The columns whose sum means something."""
        hosts = [f"host_{name}" for name in self.times] if self.on_device else ["host_step_s"]
        return [*COUNTS, *self.times, *hosts, "gc_s", "own_s"]

    @property
    def columns(self) -> list[str]:
        lags = [f"lag_{phase}_s" for phase in LAG_PHASES if self.on_device]
        return ["step", "start_s", *self.amounts, *lags, *_FLAGS]

    @property
    def usual_columns(self) -> list[str]:
        """Each takes time to parse. The others are needed only for a step without events, and to judge stacks."""
        rare = {*(f"host_{name}" for name in self.times[1:]), f"lag_{DATA}_s", f"lag_{OPTIMIZER}_s"}
        return [name for name in self.columns if self.has_stacks or name not in rare]


class Steps(NamedTuple):
    """In a short record, each of these tables has a row for each rank and step. A long one's are condensed."""

    # Rows as they were written, with `warm_up` and `steady`. Those that are `sampled` are an even sample of whole
    # steps, and the steady ones among them come first. The rest are the first and last steps, and the slow ones.
    # `weight` is how many steps a step stands for.
    kept: pd.DataFrame
    # Each row is the sum of `weight` rows of one rank, up to `step`. They agree in `steady`, in whether they have a
    # `step_s` and each count, and in whether they generated.
    sums: pd.DataFrame
    # Each row has the phases' sums over `weight` neighbouring rows, and `step` and `step_s` of the slowest.
    course: pd.DataFrame
    # `rank`, `start_s` and `host_step_s` of stretches of steady steps.
    stretches: pd.DataFrame
    # `step` and `own_s`, wherever our own cost was enough to hold up another rank.
    own_costs: pd.DataFrame
    epoch_starts: pd.DataFrame
    # The longest steady step, and the longest of each phase in one.
    longest_s: "pd.Series[float]"
    # How many steps have a row of each kind, on any rank.
    with_a_row: Counter[str]
    phase_spans: pd.DataFrame


def generates(steps: pd.DataFrame) -> "pd.Series[bool]":
    """Which of the steps do. Often one generates for the next few too."""
    has_tokens, time = steps["generated_tokens"] > 0, f"{GENERATION}_s"
    return has_tokens | (steps[time] > 0) if time in steps else has_tokens


def marked(numbers: Numbers, layout: Layout, first_step: int, last_step: int) -> pd.DataFrame:
    """With the further columns of `Steps.kept`, and in its order. It reorders the arrays."""
    steps = dict(numbers)
    steps["warm_up"] = steps["step"] < first_step + warmup_steps(last_step - first_step + 1)
    # One rank that compiles or profiles holds up all the others.
    disturbed = np.isin(steps["step"], steps["step"][steps["compiled"] | steps["profiled"]])
    steps["steady"] = ~steps["warm_up"] & ~disturbed & ~np.isnan(steps["step_s"])
    # Swapping the few other rows to the end makes the steady ones a slice, which needs no copy.
    edge = int(steps["steady"].sum())
    early, late = np.flatnonzero(~steps["steady"][:edge]), edge + np.flatnonzero(steps["steady"][edge:])
    for column in steps.values():
        column[early], column[late] = column[late], column[early]
    # The empty columns share their memory. Nothing that is done to them gives them a value.
    empty = dict.fromkeys(layout.columns, np.full(len(disturbed), np.nan))
    further = {"sampled": np.ones_like(disturbed), "weight": np.ones_like(steps["step"])}
    return pd.DataFrame(empty | steps | further, copy=False)


def without_waits(steps: pd.DataFrame, spans: pd.DataFrame, layout: Layout) -> pd.DataFrame:
    """As `move_waits`, for the phases that can hold a wait."""
    # Only Accelerate's loaders hold a collective. Any other's wait is its own, even while another rank is late.
    loads_alone = layout.framework not in ("accelerate", "transformers")
    return move_waits(steps, spans, [phase for phase in layout.phases if not (loads_alone and phase == DATA)])


def _with_a_row(steps: pd.DataFrame) -> Counter[str]:
    generating = generates(steps)
    kinds = {
        "steady": steps["steady"],
        "without samples": steps["samples"].isna(),
        "without tokens": steps["tokens"].isna(),
        "generating": generating,
        "generating uncounted": generating & steps["generated_tokens"].isna(),
    }
    cells, numbers = pd.factorize(steps["step"].to_numpy())

    def count(is_so: "pd.Series[bool]") -> int:
        return len(numbers) if is_so.all() else int(np.count_nonzero(np.bincount(cells[is_so.to_numpy()])))

    return Counter(any=len(numbers), **{kind: count(is_so) for kind, is_so in kinds.items()})


def in_full(steps: pd.DataFrame, phase_spans: pd.DataFrame, layout: Layout) -> Steps:
    """`steps` are marked, and without their waits."""
    steady = steps.iloc[: steps["steady"].sum()]
    return Steps(
        kept=steps,
        sums=steps,
        course=steps,
        stretches=steady,
        own_costs=steps,
        epoch_starts=steps.loc[steps["epoch_start"], ["rank", "step"]],
        longest_s=pd.Series(
            {name: np.fmax.reduce(steady[name].to_numpy(), initial=np.nan) for name in layout.times}, dtype=float
        ),
        with_a_row=_with_a_row(steps),
        phase_spans=phase_spans,
    )


def all_of(numbers: Numbers, spans: pd.DataFrame, layout: Layout) -> Steps:
    first, last = (int(numbers["step"].min()), int(numbers["step"].max())) if len(numbers["step"]) else (0, 0)
    steps = marked(numbers, layout, first, last)
    return in_full(steps, without_waits(steps, spans, layout), layout)
