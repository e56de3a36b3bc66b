"""Takes a plan to its ranking: what is left to run, running it, and the answer."""

import contextlib
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from cofcallbacks.capture.providers import check_can_run
from cofcallbacks.report import sweep_table
from cofcallbacks.report.terminal import console, plain, print_listing
from cofcallbacks.sweep import folder, local, slurm
from cofcallbacks.sweep.plan import Plan, RunSpec
from cofcallbacks.sweep.progress import SweepProgress
from cofcallbacks.sweep.results import Results

_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_ROWS_PRINTED = 200


class _Stopped(BaseException):
    def __init__(self, number: int) -> None:
        self.exit_status = 128 + number


@contextlib.contextmanager
def _stops_raising() -> Iterator[None]:
    def stop(number: int, frame: Any) -> None:
        for each in _STOPS:
            signal.signal(each, signal.SIG_IGN)  # A second Ctrl-C must not leave runs behind.
        raise _Stopped(number)

    # Under nohup, a hang-up is ignored, and stays so.
    handled = [number for number in _STOPS if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, stop) for number in handled}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def summarise_sweep(results: Results) -> None:
    ranked, out = results.ranked(), console()
    results.write_summary(ranked)
    for name, configuration in results.configurations.items():
        for run_id in configuration["runs"]:
            results.write_hparams(name, run_id)
    listing = sweep_table.ranking(ranked, results.metric)
    print_listing(out, listing._replace(rows=listing.rows[:_ROWS_PRINTED]))
    more = [f"... and {len(ranked) - _ROWS_PRINTED:,} more."] if len(ranked) > _ROWS_PRINTED else []
    for line in (
        *more,
        "",
        *sweep_table.notes(ranked, results.metric),
        f"Written to {results.output / folder.SUMMARY}",
    ):
        out.print(plain(line), soft_wrap=True)


def _left_to_run(chosen: Sequence[RunSpec], output: Path, retry_failed: bool) -> list[RunSpec]:
    left = []
    for spec in chosen:
        run = folder.run_dir(output, spec.id)
        status = folder.read_result(run)["status"]
        if retry_failed and status in folder.FAILURES:
            folder.forget_result(run)
        elif status == "completed" or status in folder.FAILURES:
            continue
        left.append(spec)
    if kept := len(chosen) - len(left):
        print(f"{kept} of {len(chosen)} runs are already finished, and are kept.", file=sys.stderr)
    return left


def run_sweep(
    plan: Plan,
    chosen: Sequence[RunSpec],
    output: Path,
    *,
    jobs: int,
    on_slurm: bool,
    fail_fast: bool,
    retry_failed: bool,
) -> int:
    """The exit status."""
    if on_slurm:
        slurm.check_available()
    else:
        check_can_run(chosen[0].providers, chosen[0].command)
    slots = [] if on_slurm else local.slot_environments(jobs, chosen[0].env)
    with folder.sole_launcher(output):
        folder.write_manifest(output, plan)
        left, results = _left_to_run(chosen, output, retry_failed), Results(output)
        ending = (
            slurm.run_on_slurm(left, output, plan.slurm, jobs) if on_slurm else local.run_locally(left, output, slots)
        )
        progress = SweepProgress(len(left), sweep_table.varied([spec.parameters for spec in plan.runs]))
        exit_status = 0
        try:
            with _stops_raising(), progress, contextlib.closing(ending):
                for spec in ending:
                    result = results.of_run(spec.id)
                    results.write_hparams(spec.configuration, spec.id)
                    folder.append_history(output, spec, result["status"])
                    progress.ended(spec, folder.run_dir(output, spec.id), result)
                    if result["status"] == "pending" or (fail_fast and result["status"] in folder.FAILURES):
                        break
        except _Stopped as stopped:
            exit_status = stopped.exit_status
        summarise_sweep(results)
        statuses = {results.of_run(spec.id)["status"] for spec in chosen}
    if statuses & {"pending", "interrupted"}:
        print("Not all runs are finished. Run the same command again to go on.", file=sys.stderr)
    if statuses.intersection(folder.FAILURES):
        print("Some runs failed. --retry-failed runs them again.", file=sys.stderr)
    return exit_status or int(statuses != {"completed"})
