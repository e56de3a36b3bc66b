"""Collects the runs' figures, ranks them, and writes summary.csv and the HParams events."""

import csv
import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from cofcallbacks.analysis.ranking import FIGURES, Candidate, is_ours, rank
from cofcallbacks.errors import InputError
from cofcallbacks.schema.sweep import Result
from cofcallbacks.store import paths
from cofcallbacks.store.cells import defuse
from cofcallbacks.sweep import folder
from cofcallbacks.sweep.attempt import NotWhole
from cofcallbacks.sweep.command import as_text
from cofcallbacks.sweep.kept_figures import figures_of
from cofcallbacks.sweep.staleness import stale_runs

_FIRST = ("status", "rank", "tie", "repeats", "step_s", "samples_per_s", "samples_per_s_ci95")
_LAST = ("duration_s", "metric_ci95", "pareto", "disturbed", "id", "reason")
COLUMNS = tuple(dict.fromkeys((*_FIRST, *FIGURES, *_LAST)))


def parameter_columns(configurations: Iterable[dict[str, Any]], logged: Iterable[str]) -> dict[str, str]:
    """Each parameter's column. SQL ignores case, so a name is taken in any case."""
    taken = {name.lower() for name in (*COLUMNS, *logged, "run", "repeat")}
    return {name: f"param.{name}" if name.lower() in taken else name for each in configurations for name in each}


class Results:
    def __init__(self, output: Path) -> None:
        if not paths.is_sweep(output):
            raise InputError(f"{output} is no sweep's folder: it has no {paths.SWEEP_MANIFEST}.")
        self.output = output
        manifest = folder.read_manifest(output)
        self.metric = manifest["metric"]
        self.configurations = manifest["configurations"]
        self._busy_limit = manifest.get("busy_limit", 1.0)
        self._looked = manifest.get("looked", {})

    def of_run(self, run_id: str, latest: bool = False) -> Result:
        """The run's result, with `figures` and `logged` if it completed. `latest`: even if a quieter start counts."""
        run = folder.run_dir(self.output, run_id)
        result = folder.read_attempt(run) if latest else folder.read_result(run)
        if result["status"] != "completed":
            return result
        try:
            result["figures"], result["logged"] = figures_of(run, result)
        except (NotWhole, OSError) as error:
            result["status"], result["error"] = "incomplete", str(error)
        by_duration = self.metric["name"] == "duration_s"
        lost_share = (result.get("lost_share_of_run") if by_duration else result.get("lost_share")) or 0.0
        return {**result, "disturbed_share": lost_share if lost_share > self._busy_limit else None}

    def of_runs(self) -> dict[str, Result]:
        """Every run's result. Only side by side does it show which came from other code."""
        results = {run_id: self.of_run(run_id) for entry in self.configurations.values() for run_id in entry["runs"]}
        for run_id, reason in stale_runs(results, self._looked).items():
            if results[run_id]["status"] not in folder.UNFINISHED:
                results[run_id] = {"status": "stale", "error": reason}
        return results

    def ranked(self, by_run: dict[str, Result] | None = None) -> list[Candidate]:
        """`by_run`: what `of_runs` has just given."""
        candidates, by_run = [], by_run or self.of_runs()
        for name, configuration in self.configurations.items():
            results = [by_run[run_id] for run_id in configuration["runs"]]
            worst = max(results, key=lambda result: folder.STATUSES.index(result["status"]))
            done = [result for result in results if result["status"] == "completed"]
            # A busy machine spoils times, but not what the script logged.
            quiet = [result for result in done if not result["disturbed_share"]]
            figures, logged = [result["figures"] for result in quiet or done], [result["logged"] for result in done]
            has_failed = worst["status"] in folder.FAILURES
            candidate = Candidate(name, configuration["parameters"], worst["status"], has_failed, figures, logged)
            candidate.reason = worst.get("error")
            candidate.disturbed = bool(done and not quiet)
            candidates.append(candidate)
        return rank(candidates, self.metric)

    def rows(self, ranked: list[Candidate]) -> list[dict[str, Any]]:
        """summary.csv's rows."""
        logged = dict.fromkeys(name for candidate in ranked for repeat in candidate.logged for name in repeat)
        columns = parameter_columns((candidate.parameters for candidate in ranked), logged)
        rows = []
        for candidate in ranked:
            speed = candidate.estimate("samples_per_s")
            by_metric = candidate.estimate(self.metric["name"], logged=not is_ours(self.metric["name"]))
            ours = {name: candidate.mean(name) for name in (*FIGURES, "duration_s")} | vars(candidate)
            ours |= {"repeats": len(candidate.figures), "samples_per_s_ci95": speed and speed.ci95}
            ours["metric_ci95"] = by_metric and by_metric.ci95
            ours["peak_memory_bytes"] = ours["peak_memory_bytes"] and round(ours["peak_memory_bytes"])
            row = {column: candidate.parameters.get(name) for name, column in columns.items()}
            row |= {name: ours[name] for name in COLUMNS}
            rows.append(row | {f"logged.{n}" if n in COLUMNS else n: candidate.mean(n, logged=True) for n in logged})
        return rows

    def write_summary(self, ranked: list[Candidate]) -> None:
        rows, text = self.rows(ranked), io.StringIO()
        writer = csv.writer(text)
        writer.writerow(map(defuse, rows[0]))
        writer.writerows([None if value is None else defuse(as_text(value)) for value in row.values()] for row in rows)
        paths.write_atomically(self.output / folder.SUMMARY, text.getvalue())

    def write_hparams(self, configuration: str, run_id: str, result: Result) -> None:
        """Beside the run's curves. Repeats share a trial id, so that the HParams tab shows them as one row."""
        place = folder.run_dir(self.output, run_id) / paths.TENSORBOARD
        name = f"{int(result.get('ended_s', 0)) + 1}.hparams"
        if result["status"] == "completed" and any(place.glob(f"*.{name}")):
            return
        for outdated in place.glob("*.hparams"):
            outdated.unlink()
        if result["status"] != "completed":
            return
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb

        from cofcallbacks.store.events import EventFile

        parameters = self.configurations[configuration]["parameters"]
        values = {key: v if isinstance(v, bool | int | float) else as_text(v) for key, v in parameters.items()}
        events = EventFile(place, name)
        events.add_summary(hparams_pb(values, trial_id=configuration))
        figures = result["logged"] | result["figures"]
        events.add_scalars({f"cof_sweep/{key}": value for key, value in figures.items() if value is not None}, 0)
        events.close()
