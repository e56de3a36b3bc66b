"""Checks a grid file, and plans its runs."""

import difflib
import itertools
import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from cofcallbacks.capture import providers
from cofcallbacks.errors import InputError
from cofcallbacks.masking import mask, mask_command
from cofcallbacks.sweep import axes, command
from cofcallbacks.sweep.fingerprint import doubtful, sealed
from cofcallbacks.sweep.grid import Grid, validate
from cofcallbacks.sweep.plan import Plan, RunSpec, configuration_ids
from cofcallbacks.sweep.source import Problems, read_source
from cofcallbacks.sweep.sources import digest_of_files


def _module_files(folder: Path, name: str) -> list[str]:
    stem = name.replace(".", "/")
    return [str(file) for file in (folder / f"{stem}.py", folder / stem / "__main__.py") if file.is_file()]


def _program_files(grid: Grid, template: Sequence[str], folder: Path, problems: Problems) -> list[str]:
    """The files that are part of a run's id: the program, or else the script or module that the command starts."""
    if grid.program is None:
        # What follows the script is its arguments, which may name its outputs.
        last = next((index for index, item in enumerate(template) if item.endswith((".py", ".sh"))), len(template))
        named = template[: last + 1]
        scripts = [item for index, item in enumerate(named) if index < 2 or index == last]
        modules = [name for flag, name in itertools.pairwise(named) if flag == "-m"]
        files = [str(folder / item) for item in scripts if (folder / item).is_file()]
        return files + [file for name in modules for file in _module_files(folder, name)]
    program = folder / grid.program
    if "-m" in template and not program.is_file():  # W&B's way to name a module.
        return _module_files(folder, grid.program)
    if not program.is_file():
        near = difflib.get_close_matches(program.name, [path.name for path in program.parent.glob("*")], n=1)
        hint = f"Did you mean {near[0]!r}?" if near else "The path is relative to the grid file."
        problems.add("program", f"{program} does not exist. {hint}")
    return [str(program)]


def _check_executable(first: str, grid: Grid, folder: Path, problems: Problems) -> None:
    search_path = str(grid.env.get("PATH", os.environ.get("PATH", "")))
    # `setup` may put it on the PATH of a Slurm job.
    if "${" in first or grid.slurm.setup or shutil.which(folder / first if "/" in first else first, path=search_path):
        return
    problems.add("command[0]", f"{first!r} is not a program that can be run here.")


def _providers(grid: Grid, extra: Sequence[str], problems: Problems) -> list[str]:
    named = grid.providers.split(",") if isinstance(grid.providers, str) else grid.providers
    try:
        return providers.parse([*(providers.DEFAULT if named is None else named), *extra])
    except InputError as error:
        problems.add("providers", str(error))
        return []


def plan_grid(path: Path, extra_providers: Sequence[str] = ()) -> Plan:
    problems, folder = Problems(path), path.absolute().parent
    document = read_source(path, problems)
    if not isinstance(document, dict):
        hint = " A list is a cofrun config, which needs its template: -T SCRIPT." if isinstance(document, list) else ""
        raise InputError(f"{path}: a grid is an object with `program` and `parameters`.{hint}")
    grid = validate(document, problems)
    if grid.method.lower() != "grid":
        problems.add("method", f"{grid.method!r} is not supported. cof-sweep runs every combination: use `grid`.")
    if document.get("program") is None and not document.get("command"):
        problems.add("program", "this key, or `command`, is needed.")
    for name in (name for name in grid.env if not name or "=" in name):
        problems.add(f"env.{name}", "this is no name for a variable.")

    all_axes = axes.read_axes(grid.parameters, problems)
    axes.check_entries(all_axes, grid.exclude, grid.include, problems)
    template = [str(item) for item in grid.command] if grid.command else command.DEFAULT_COMMAND
    if grid.command:
        command.check(template, all_axes, "program" in document, problems)
        _check_executable(template[0], grid, folder, problems)
    files = _program_files(grid, template, folder, problems)
    chosen = _providers(grid, extra_providers, problems)
    problems.raise_any()
    axes.refuse_if_too_many((axes.size(all_axes) + len(grid.include)) * grid.repeats)

    env, digest = {name: str(value) for name, value in grid.env.items()}, digest_of_files(files)
    variables = env | command.variables(template)
    shown = [mask_command(template), mask(variables)]
    # Providers such as Valgrind change the numbers, so their runs are other runs.
    shared = [
        *shown,
        digest,
        *([] if set(chosen) == set(providers.DEFAULT) else [sorted(chosen)]),
        *sealed([*doubtful(template, shown=shown[0]), *doubtful(variables)], [shown, digest]),
    ]
    firsts: dict[str, RunSpec] = {}
    configurations = axes.expand(all_axes, grid.exclude, grid.include)[: grid.run_cap]
    for name, parameters in zip(configuration_ids(configurations, *shared), configurations, strict=True):
        line = command.build(template, grid.program, parameters, folder)
        limits = (grid.timeout_s, grid.end_stuck, grid.stuck_after_s)
        firsts[name] = RunSpec(name, 1, parameters, line, str(folder), chosen, files, digest, env, *limits)
    if not firsts:
        raise InputError(f"{path}: `exclude` drops every configuration.")
    return Plan(
        [replace(first, repeat=repeat) for repeat in range(1, grid.repeats + 1) for first in firsts.values()],
        {"name": grid.metric.name, "goal": grid.metric.goal},
        grid.slurm.model_dump(exclude_none=True),
    )
