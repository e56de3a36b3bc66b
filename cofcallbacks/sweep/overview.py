"""A sweep in a few words, for `cof runs`. It reads no run's rows."""

import csv
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from cofcallbacks.analysis.live import RUNNING, STUCK, listen, liveness
from cofcallbacks.analysis.overview import READING_ERRORS, Listed, blank
from cofcallbacks.store import paths
from cofcallbacks.store.reader import read_segment
from cofcallbacks.sweep import folder


def _best(sweep: Path, figure: str) -> float | None:
    """That of the configuration which was ranked first."""
    with suppress(OSError, ValueError, csv.Error), (sweep / folder.SUMMARY).open(encoding="utf-8", newline="") as file:
        return next((float(row.get(figure) or "") for row in csv.DictReader(file) if row.get("rank") == "1"), None)
    return None


def _listed(sweep: Path) -> Listed:
    configurations = folder.read_manifest(sweep)["configurations"].values()
    runs = [folder.run_dir(sweep, run) for configuration in configurations for run in configuration["runs"]]
    statuses = {run: folder.read_result(run)["status"] for run in runs}
    numbers = {run: paths.segment_numbers(run) for run in runs if statuses[run] == "pending"}
    begun = {run: read_segment(run, each[-1]) for run, each in numbers.items() if each}
    listen(begun.values())
    statuses |= {run: liveness(segment).live or "pending" for run, segment in begun.items()}
    counts = Counter(statuses.values())
    worst = (STUCK, RUNNING, "dead", *reversed(folder.STATUSES))
    config = next((run / "config.json" for run in runs if (run / "config.json").exists()), None)
    command = paths.read_json(config).get("command") if config else None
    return blank(sweep, "sweep") | {
        "start_s": (config or sweep / paths.SWEEP_MANIFEST).stat().st_mtime,
        "command": shlex.join(command) if command else None,
        "status": next((status for status in worst if status in counts), "pending"),
        "samples_per_s": _best(sweep, "samples_per_s"),
        "tokens_per_s": _best(sweep, "tokens_per_s"),
        "step_s": _best(sweep, "step_s"),
        "runs": dict(counts),
    }


def list_sweeps(sweeps: Sequence[Path]) -> Iterator[Listed]:
    for sweep in sweeps:
        try:
            yield _listed(sweep)
        except READING_ERRORS as error:
            yield blank(sweep, "sweep", error)
