"""Collects the runs' figures, ranks them, and writes summary.csv and the HParams events."""

import csv
import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from cofcallbacks.analysis.ranking import FIGURES, Candidate, is_ours, rank
from cofcallbacks.analysis.rows import Rows
from cofcallbacks.analysis.summary import summarise
from cofcallbacks.errors import InputError
from cofcallbacks.store import paths
from cofcallbacks.store.cells import defuse
from cofcallbacks.store.reader import read_segment
from cofcallbacks.sweep import folder
from cofcallbacks.sweep.command import as_text

_FIRST = ("status", "rank", "tie", "repeats", "step_s", "samples_per_s", "samples_per_s_ci95")
_LAST = ("duration_s", "metric_ci95", "pareto", "id")
COLUMNS = tuple(dict.fromkeys((*_FIRST, *FIGURES, *_LAST)))


def parameter_columns(configurations: Iterable[dict[str, Any]], logged: Iterable[str]) -> dict[str, str]:
    """Each parameter's column. SQL ignores case, so a name is taken in any case."""
    taken = {name.lower() for name in (*COLUMNS, *logged, "run", "repeat")}
    return {name: f"param.{name}" if name.lower() in taken else name for each in configurations for name in each}


class Results:
    def __init__(self, output: Path) -> None:
        if not folder.is_sweep(output):
            raise InputError(f"{output} is no sweep's folder: it has no {folder.MANIFEST}.")
        self.output = output
        manifest = folder.read_manifest(output)
        self.metric: dict[str, Any] = manifest["metric"]
        self.configurations: dict[str, dict[str, Any]] = manifest["configurations"]
        self._finished: dict[str, dict[str, Any]] = {}

    def of_run(self, run_id: str) -> dict[str, Any]:
        """The run's result, with `figures` and `logged` if it completed."""
        if run_id in self._finished:
            return self._finished[run_id]
        run = folder.run_dir(self.output, run_id)
        result = folder.read_result(run)
        if result["status"] == "completed":
            figures: dict[str, Any] = {"duration_s": result["duration_s"]}
            result |= {"figures": figures, "logged": {}}
            segment = read_segment(run, result["segment"])
            if segment.statuses:
                summary = summarise(Rows(segment), segment.number, with_findings=False)
                figures |= {name: summary[name] for name in FIGURES} | {"step_s": (summary["step_s"] or {}).get("mean")}
            # A script often logs its score in a test or an evaluation that follows the training.
            for number in range(segment.number, max(paths.segment_numbers(run)) + 1):
                result["logged"] |= read_segment(run, number).statuses.get(0, {}).get("metrics", {})
            result["logged"] = {name: value for name, value in result["logged"].items() if value - value == 0}
            self._finished[run_id] = result
        return result

    def ranked(self) -> list[Candidate]:
        candidates = []
        for name, configuration in self.configurations.items():
            results = [self.of_run(run_id) for run_id in configuration["runs"]]
            status = max((result["status"] for result in results), key=folder.STATUSES.index)
            done = [result for result in results if result["status"] == "completed"]
            figures, logged = [result["figures"] for result in done], [result["logged"] for result in done]
            has_failed = status in folder.FAILURES
            candidates.append(Candidate(name, configuration["parameters"], status, has_failed, figures, logged))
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

    def write_hparams(self, configuration: str, run_id: str) -> None:
        """Beside the run's curves. Repeats share a trial id, so that the HParams tab shows them as one row."""
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb

        from cofcallbacks.store.events import EventFile

        result, place = self.of_run(run_id), folder.run_dir(self.output, run_id) / paths.TENSORBOARD
        name = f"{int(result.get('ended_s', 0)) + 1}.hparams"
        if result["status"] != "completed" or any(place.glob(f"*.{name}")):
            return
        parameters = self.configurations[configuration]["parameters"]
        values = {key: v if isinstance(v, bool | int | float) else as_text(v) for key, v in parameters.items()}
        events = EventFile(place, name)
        events.add_summary(hparams_pb(values, trial_id=configuration))
        figures = result["logged"] | result["figures"]
        events.add_scalars({f"cof_sweep/{key}": value for key, value in figures.items() if value is not None}, 0)
        events.close()
