"""Takes a plan to its ranking: what is left to run, running it, and the answer."""

import contextlib
import errno
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from cofcallbacks.analysis.ranking import is_ours
from cofcallbacks.capture.providers import check_can_run
from cofcallbacks.report import sweep_table
from cofcallbacks.report.content import plural
from cofcallbacks.report.terminal import console, plain, print_listing
from cofcallbacks.schema.sweep import Result
from cofcallbacks.sweep import folder, local, slurm, staleness
from cofcallbacks.sweep.dropped import why_dropped
from cofcallbacks.sweep.gpus import slot_environments
from cofcallbacks.sweep.plan import Plan, RunSpec
from cofcallbacks.sweep.progress import SweepProgress, output_may_close
from cofcallbacks.sweep.results import Results
from cofcallbacks.sweep.supervisor import STOPS

_ROWS_PRINTED = 200
_READ_ONLY = (errno.EACCES, errno.EPERM, errno.EROFS)
_RERUNS_MOST = 2
# After so many reruns in a row that were disturbed too, the machine is taken to stay busy.
_VAIN_RERUNS_MOST = 3


class Options(NamedTuple):
    jobs: int
    on_slurm: bool
    fail_fast: bool
    retry_failed: bool
    busy_limit: float


class _Stopped(BaseException):
    def __init__(self, number: int) -> None:
        self.number = number


@contextlib.contextmanager
def _stops_raising() -> Iterator[None]:
    def stop(number: int, frame: object) -> None:
        for each in STOPS:
            signal.signal(each, signal.SIG_IGN)  # A second Ctrl-C must not leave runs behind.
        raise _Stopped(number)

    # Under nohup, a hang-up is ignored, and stays so.
    handled = [number for number in STOPS if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, stop) for number in handled}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def summarise_sweep(results: Results, by_run: dict[str, Result] | None = None) -> None:
    by_run = by_run or results.of_runs()
    ranked, out = results.ranked(by_run), console()
    written = f"Written to {results.output / folder.SUMMARY}"
    try:
        results.write_summary(ranked)
    except OSError as error:
        if error.errno not in _READ_ONLY:
            raise
        written = f"{results.output} cannot be written ({error.strerror}), so {folder.SUMMARY} is left as it was."
    else:
        for name, configuration in results.configurations.items():
            for run_id in configuration["runs"]:
                results.write_hparams(name, run_id, by_run[run_id])
    listing = sweep_table.ranking(ranked, results.metric)
    print_listing(out, listing._replace(rows=listing.rows[:_ROWS_PRINTED]))
    more = [f"... and {len(ranked) - _ROWS_PRINTED:,} more."] if len(ranked) > _ROWS_PRINTED else []
    for line in (
        *more,
        "",
        *sweep_table.notes(ranked, results.metric),
        written,
    ):
        out.print(plain(line), soft_wrap=True)


def _say(text: str) -> None:
    print(plain(text), file=sys.stderr)


class _Sweep:
    def __init__(self, plan: Plan, chosen: Sequence[RunSpec], output: Path, options: Options) -> None:
        self._plan, self._chosen, self._output, self._options = plan, chosen, output, options
        self._slots = [] if options.on_slurm else slot_environments(options.jobs, chosen[0].env)
        name = plan.metric["name"]
        self._ranks_by_time = is_ours(name) and name != "peak_memory_bytes"
        self._vain_reruns = 0

    def _run_dir(self, spec: RunSpec) -> Path:
        return folder.run_dir(self._output, spec.id)

    def _left_to_run(self, by_run: dict[str, Result]) -> list[RunSpec]:
        submitted = {spec.id for spec in slurm.left_on_slurm(self._chosen, self._output).values()}

        def is_left(result: Result) -> bool:
            may_retry = result["status"] in folder.FAILURES or result.get("disturbed_share")
            return result["status"] in folder.UNFINISHED or bool(may_retry and self._options.retry_failed)

        if any(is_left(by_run[spec.id]) for spec in self._chosen):  # New results are about to join the old ones.
            for run_id in [run_id for run_id, result in by_run.items() if staleness.cannot_be_checked(result)]:
                by_run[run_id] = {"status": "stale", "error": staleness.NOT_RECORDED}
                folder.forget_result(folder.run_dir(self._output, run_id))
                folder.write_result(folder.run_dir(self._output, run_id), by_run[run_id])
        left, reasons = [], []
        for spec in self._chosen:
            result, run = by_run[spec.id], self._run_dir(spec)
            if is_left(result) and result["status"] in ("stale", "incomplete", *folder.FAILURES):
                reasons += [result["error"]] if result["status"] == "stale" else []
                folder.forget_result(run)
            is_out = self._options.on_slurm and spec.id in submitted
            left += [spec] if is_left(result) or is_out else []
        if reasons:
            _say(f"Running {plural(len(reasons), 'stale run')} again: {reasons[0]}.")
        if kept := len(self._chosen) - len(left):
            _say(f"{kept} of {len(self._chosen)} runs are already finished, and are kept.")
        return left

    def _run(
        self, specs: Sequence[RunSpec], is_rerun: bool, results: Results, progress: SweepProgress
    ) -> list[RunSpec]:
        """Returns the runs that deserve another start. A rerun runs alone, as its neighbours may be the cause."""
        if self._options.on_slurm:
            ending = slurm.run_on_slurm(specs, self._output, self._plan.slurm, self._options.jobs)
        else:
            ending = local.run_locally(specs, self._output, self._slots[:1] if is_rerun else self._slots)
        disturbed = []
        with contextlib.closing(ending):
            for spec in ending:
                result = results.of_run(spec.id, latest=True)
                results.write_hparams(spec.configuration, spec.id, results.of_run(spec.id))
                folder.append_history(self._output, spec, result["status"])
                progress.ended(spec, self._run_dir(spec), result)
                if self._options.fail_fast and result["status"] in folder.FAILURES:
                    self._cancel()
                    return []
                disturbed += [spec] if result.get("disturbed_share") else []
                if is_rerun:
                    self._vain_reruns = self._vain_reruns + 1 if result.get("disturbed_share") else 0
                stops_early = result["status"] == "pending" or self._vain_reruns >= _VAIN_RERUNS_MOST
                if stops_early and not self._options.on_slurm:
                    return []
        if not self._ranks_by_time or self._vain_reruns >= _VAIN_RERUNS_MOST:
            return []
        by_run = results.of_runs() if disturbed else {}
        return [spec for spec in disturbed if by_run[spec.id]["status"] == "completed"]

    def _cancel(self) -> None:
        if self._options.on_slurm:
            slurm.cancel(self._chosen, self._output)

    def run(self) -> int:
        before = folder.read_manifest(self._output)
        earlier = [folder.read_result(self._run_dir(spec)) for spec in self._plan.runs]
        looked = staleness.look_now(earlier, self._chosen[0].cwd, before.get("looked", {}))
        for reason, count in why_dropped(self._output, before, self._plan).items():
            _say(f"Leaving {plural(count, 'finished run')} on disk and out of the ranking: {reason}.")
        folder.write_manifest(self._output, self._plan, self._options.busy_limit, looked)
        results = Results(self._output)
        by_run = results.of_runs()
        left = self._left_to_run(by_run)
        has_work = bool(left)
        shown = sweep_table.varied([spec.parameters for spec in self._plan.runs])
        progress = SweepProgress(len(left), shown, folder.secrets_in_shell(self._plan.slurm.get("setup", [])))
        exit_status = 0
        with _stops_raising():
            try:
                with progress:
                    left = self._run(left, False, results, progress)
                    for _ in range(_RERUNS_MOST):
                        if left:
                            progress.again(len(left))
                            left = self._run(left, True, results, progress)
            except _Stopped as stopped:
                exit_status = 128 + stopped.number
                if stopped.number == signal.SIGINT:
                    self._cancel()
            finally:
                if self._options.on_slurm and (jobs := slurm.left_on_slurm(self._chosen, self._output)):
                    _say(f"Slurm still has {plural(len(jobs), 'job')} of this sweep. The same command picks them up.")
        by_run = results.of_runs() if has_work else by_run
        summarise_sweep(results, by_run)
        return max(exit_status, self._conclude(by_run))

    def _conclude(self, by_run: dict[str, Result]) -> int:
        statuses = {by_run[spec.id]["status"] for spec in self._chosen}
        if statuses.intersection(folder.UNFINISHED):
            _say("Not all runs are finished. Run the same command again to go on.")
        if statuses.intersection(folder.FAILURES):
            _say("Some runs failed. --retry-failed runs them again.")
        if self._ranks_by_time and any(by_run[spec.id].get("disturbed_share") for spec in self._chosen):
            _say("Some runs stayed disturbed. Once the machine is quiet, --retry-failed runs them again.")
        return int(statuses != {"completed"})


def run_sweep(plan: Plan, chosen: Sequence[RunSpec], output: Path, options: Options) -> int:
    """The exit status."""
    if options.on_slurm:
        slurm.check_available()
    else:
        check_can_run(chosen[0].providers, chosen[0].command)
    with output_may_close():
        sweep = _Sweep(plan, chosen, output, options)
        with folder.sole_launcher(output):
            return sweep.run()
