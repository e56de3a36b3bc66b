from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cofcallbacks import stderr
from cofcallbacks.cli.options import AsJson, print_json
from cofcallbacks.errors import CofError, InputError
from cofcallbacks.schema.requests import PROFILED_STEPS, PROFILED_STEPS_MOST

if TYPE_CHECKING:
    from cofcallbacks.schema.requests import Answer


def profile(
    path: Annotated[Path, typer.Argument(metavar="RUN", help="A running job's record. RUN:N is its segment N.")],
    steps: Annotated[
        int, typer.Option(min=1, max=PROFILED_STEPS_MOST, metavar="N", help="How many steps.")
    ] = PROFILED_STEPS,
    timeout_s: Annotated[
        float | None, typer.Option("--timeout", metavar="SECONDS", help="Give up after so long. Default: wait.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Have a running job profile its next steps, on all ranks."""
    from cofcallbacks.analysis.live import is_alive
    from cofcallbacks.capture.profiling import ask
    from cofcallbacks.store import paths
    from cofcallbacks.store.run_name import split_segment

    path, choice = split_segment(path)
    if choice == "all":
        raise InputError("Only one segment can be profiled. Give its number, or none for the one that is running.")
    if timeout_s is not None and not timeout_s > 0:
        raise InputError(f"--timeout takes a positive number of seconds, not {timeout_s:g}.")
    # A later run moves the link `latest`.
    record = paths.find_record(path.resolve() if path.is_symlink() else path, prefer=is_alive)
    segment, answers = ask(record, choice, steps, timeout_s, lambda line: stderr.write(f"cof: {line}\n"))
    _show(record, segment.number, steps, answers, as_json)


def _show(record: Path, segment: int, steps: int, answers: "dict[int, Answer]", as_json: bool) -> None:
    from cofcallbacks.report.terminal import console, plain

    refused = {rank: answer.why_not for rank, answer in answers.items() if not answer.trace}
    if len(refused) == len(answers):
        raise CofError(plain(f"The job cannot be profiled: {next(iter(refused.values()))}."))

    from cofcallbacks.report.requested import outcome, print_outcome

    found = outcome(record, segment, answers)
    if as_json:
        print_json(found)
    else:
        print_outcome(console(), record, found, steps)
    if refused:
        raise typer.Exit(1)
