"""Why finished runs of a folder are not among those that the grid has today."""

from collections import Counter
from pathlib import Path
from typing import Any

from cofcallbacks.errors import InputError
from cofcallbacks.masking import mask
from cofcallbacks.schema import FORMAT
from cofcallbacks.schema.sweep import SweepManifest
from cofcallbacks.store import paths
from cofcallbacks.sweep import folder
from cofcallbacks.sweep.axes import identity
from cofcallbacks.sweep.plan import Plan


def _program_digest(run: Path) -> str | None:
    try:
        return paths.read_json(run / "config.json").get("program_digest")
    except (InputError, OSError):
        return None


def why_dropped(output: Path, manifest: SweepManifest, plan: Plan) -> Counter[str]:
    """How many runs each reason accounts for. `manifest` is that of the last launch."""
    planned = {spec.id for spec in plan.runs}
    names = {spec.configuration for spec in plan.runs}
    dropped = [
        (name, entry["parameters"], run)
        for name, entry in manifest.get("configurations", {}).items()
        for run in (folder.run_dir(output, run_id) for run_id in entry["runs"] if run_id not in planned)
        if folder.read_result(run)["status"] == "completed"
    ]
    listed = {identity(mask(spec.parameters)) for spec in plan.runs} if dropped else set()

    def reason(name: str, parameters: dict[str, Any], run: Path) -> str:
        if name in names:
            return "the grid has fewer repeats"
        if manifest.get("format", FORMAT) < FORMAT:
            return (
                "an older cofcallbacks made the ids, which change with an edit, and also where the grid or the program "
                "has a credential, or a value such as 0.10 or `no` that now arrives as typed"
            )
        if _program_digest(run) not in (None, plan.runs[0].program_digest):
            return "the program has changed"
        if identity(parameters) in listed:
            return "the command, `env`, the providers or a masked value has changed"
        return "the grid has other parameters"

    return Counter(reason(*each) for each in dropped)
