"""What --list shows, what --range picks, and what --dry-run prints."""

import re
import shlex

from cofcallbacks.errors import InputError
from cofcallbacks.masking import mask
from cofcallbacks.sweep.command import as_text
from cofcallbacks.sweep.folder import shown_command
from cofcallbacks.sweep.plan import Plan, RunSpec


def choices(plan: Plan) -> list[tuple[str, list[str]]]:
    """The files of an input folder, or else the configurations."""
    firsts = (run for run in plan.runs if run.repeat == 1)
    return plan.choices or [
        (" ".join(f"{name}={as_text(value)}" for name, value in mask(run.parameters).items()), [run.configuration])
        for run in firsts
    ]


def pick(plan: Plan, ranges: str | None) -> list[RunSpec]:
    if ranges is None:
        return plan.runs
    offered = choices(plan)
    picked: set[str] = set()
    for part in ranges.split(","):
        bounds = re.fullmatch(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?", part)
        first, last = (int(bounds[1]), int(bounds[2] or bounds[1])) if bounds else (1, 0)
        if not first <= last < len(offered):
            raise InputError(f"--range {part!r}: give numbers from 0 to {len(offered) - 1}, as in 0,1-3. See --list.")
        picked.update(name for _, names in offered[first : last + 1] for name in names)
    return [run for run in plan.runs if run.configuration in picked]


def shell_line(spec: RunSpec) -> str:
    variables = [f"{name}={shlex.quote(value)}" for name, value in mask(spec.env).items()]
    return " ".join([*variables, shlex.join(shown_command(spec))])
