"""The two commands, and the one place where an expected error becomes a message and an exit status."""

import io
import sys
from typing import Annotated

import typer

from cofcallbacks import stderr
from cofcallbacks.cli import compare, env, export, profile, providers, read, report, run, runs, sql, sweep, ui, watch
from cofcallbacks.errors import CofError
from cofcallbacks.schema import VERSION


def _app() -> typer.Typer:
    # rich's help pages take longer to import than all the rest, and its tracebacks would show local secrets.
    return typer.Typer(
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        no_args_is_help=True,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"cofcallbacks {VERSION}")
        raise typer.Exit


app = _app()


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """See where a PyTorch run's time, memory and energy go."""


app.command("run", context_settings={"allow_interspersed_args": False})(run.run)
app.command()(watch.watch)
app.command("list")(providers.providers)
app.command()(runs.runs)
app.command()(profile.profile)
for _command in (sweep.sweep, read.read, compare.compare, report.report, ui.ui, sql.sql, export.export, env.env):
    app.command()(_command)

sweep_app = _app()
sweep_app.command()(sweep.sweep)


def _main(command: typer.Typer, name: str) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names are the user's text, whatever the terminal's locale.
    try:
        command(prog_name=name)
    except CofError as error:
        stderr.write(f"{name}: {error}\n")
        sys.exit(error.exit_status)
    except OSError as error:
        stderr.write(f"{name}: {error}\n")
        sys.exit(1)


def cof() -> None:
    _main(app, "cof")


def cof_sweep() -> None:
    _main(sweep_app, "cof-sweep")
