import enum
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from cofcallbacks.cli.stuck import EndStuck, StuckAfter
from cofcallbacks.errors import InputError

if TYPE_CHECKING:
    from cofcallbacks.sweep.plan import Plan


class Executor(str, enum.Enum):
    local = "local"
    slurm = "slurm"


def sweep(
    grid: Annotated[Path | None, typer.Argument(metavar="GRID", help="A grid, in JSON or YAML.")] = None,
    output: Annotated[
        Path | None, Option("--output", "--output_dir", "-o", metavar="DIR", help="Default: cof_sweeps/<grid name>.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the commands, and run nothing.")] = False,
    jobs: Annotated[int, Option("--jobs", "-j", min=1, help="Runs at a time, each on its own GPUs.")] = 1,
    fail_fast: Annotated[bool, Option("--fail-fast", help="Stop at the first run that fails.")] = False,
    retry_failed: Annotated[
        bool, Option("--retry-failed", help="Run the failed and the disturbed runs again.")
    ] = False,
    busy_limit: Annotated[
        float,
        Option(
            min=0,
            max=1,
            metavar="SHARE",
            envvar="COF_SWEEP_BUSY_LIMIT",
            help="A run is disturbed where other work takes more of its CPU time.",
        ),
    ] = 0.1,
    end_stuck: EndStuck = False,
    stuck_after_s: StuckAfter = None,
    executor: Annotated[Executor, Option(help="Where the runs go.")] = Executor.local,
    nsys: Annotated[bool, Option("--nsys", "-n", help="Run each under Nsight Systems.")] = False,
    summary: Annotated[
        Path | None, Option("--summary", "-s", metavar="DIR", help="Print and write a folder's ranking again.")
    ] = None,
    show_list: Annotated[bool, Option("--list", "-l", help="Number the configurations, or -i's files.")] = False,
    ranges: Annotated[str | None, Option("--range", "-r", metavar="0,1-3", help="Run only these of --list.")] = None,
    schema: Annotated[bool, Option("--schema", help="Print the grid's JSON Schema.")] = False,
    file: Annotated[Path | None, Option("--file", "-f", metavar="CONFIG", help="A cofrun config.")] = None,
    input_dir: Annotated[Path | None, Option("--input_dir", "-i", metavar="DIR", help="A folder of them.")] = None,
    template: Annotated[Path | None, Option("--template-file", "-T", metavar="SCRIPT", help="Their template.")] = None,
    test: Annotated[bool, Option("--test", "-t", help="Only write each run's folder and scripts.")] = False,
) -> None:
    """Run each configuration of a grid, and rank them."""
    if schema:
        print((Path(__file__).parents[1] / "sweep/grid.schema.json").read_text(), end="")
        return
    if summary:
        from cofcallbacks.sweep.launch import summarise_sweep
        from cofcallbacks.sweep.results import Results

        summarise_sweep(Results(summary))
        return
    sources = [path for path in (grid, file, input_dir) if path]
    if len(sources) != 1:
        raise InputError("Give one grid, as in `cof-sweep grid.json`. `cof-sweep --help` shows the other ways.")
    output = output or Path("cof_sweeps", sources[0].resolve().stem)
    configs = _configs_in(input_dir) if input_dir else sources
    if show_list and input_dir:
        _print_numbered([config.name for config in configs])
        return

    from cofcallbacks.sweep import choosing, folder

    plan = _plan(configs, template, output, ["nsys"] if nsys else [], bool(input_dir))
    chosen = choosing.pick(plan, ranges)
    for spec in chosen:
        spec.end_stuck, spec.stuck_after_s = end_stuck or spec.end_stuck, stuck_after_s or spec.stuck_after_s
    if show_list:
        _print_numbered([label for label, _ in choosing.choices(plan)])
    elif dry_run:
        print(f"{len(chosen):,} runs, in {chosen[0].cwd}:", file=sys.stderr)
        print("\n".join(map(choosing.shell_line, chosen)))
    elif test:
        with folder.sole_launcher(output):
            for spec in chosen:
                folder.prepare_run(folder.run_dir(output, spec.id), spec)
                folder.append_history(output, spec, "written")
                print(folder.run_dir(output, spec.id))
    else:
        from cofcallbacks.sweep.launch import Options, run_sweep

        options = Options(jobs, executor is Executor.slurm, fail_fast, retry_failed, busy_limit)
        raise typer.Exit(run_sweep(plan, chosen, output, options))


def _configs_in(folder: Path) -> list[Path]:
    configs = sorted(path for path in folder.glob("*") if path.suffix.lower() == ".json" and path.name[0] != ".")
    if not configs:
        raise InputError(f"{folder} holds no .json config.")
    return configs


def _print_numbered(labels: list[str]) -> None:
    print("\n".join(f"{number}  {label}" for number, label in enumerate(labels)))


def _plan(configs: list[Path], template: Path | None, output: Path, extra: list[str], from_folder: bool) -> "Plan":
    from cofcallbacks.sweep.from_cofrun import plan_cofrun
    from cofcallbacks.sweep.from_grid import plan_grid

    if template:
        plan = plan_cofrun(configs, template, output, extra)
        plan.choices = plan.choices if from_folder else []
        return plan
    if from_folder:
        raise InputError("-i takes cofrun configs, which need their template: -T SCRIPT.")
    return plan_grid(configs[0], extra)
