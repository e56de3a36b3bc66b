"""What a sweep is to run. This module stays light, since every run's supervisor imports it."""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from cofcallbacks.masking import mask
from cofcallbacks.schema.sweep import Metric
from cofcallbacks.sweep.fingerprint import doubtful, sealed


def _digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:12]


def configuration_ids(configurations: Sequence[dict[str, Any]], *shared: Any) -> list[str]:
    """A new credential changes no id, unless it is all that tells two configurations apart."""
    # Values that are hidden are sealed one by one, so that a large grid pays for each only once.
    names = [
        _digest(shown, *shared, *(seal for value in doubtful(each, shown=shown) for seal in sealed([value], shared)))
        for each in configurations
        for shown in [mask(each)]
    ]
    alike = Counter(name for name, _ in set(zip(names, map(_digest, configurations), strict=True)))

    def by_credentials(parameters: dict[str, Any]) -> list[list[str]]:
        hidden = (value for name, value in sorted(parameters.items()) if mask(value, name) != value)
        return [sealed([json.dumps(value, sort_keys=True)], shared) for value in hidden]

    pairs = zip(names, configurations, strict=True)
    return [_digest(name, by_credentials(each)) if alike[name] > 1 else name for name, each in pairs]


def run_id(configuration: str, repeat: int) -> str:
    return f"{configuration}-{repeat}"


@dataclass
class RunSpec:
    """All that a supervisor needs. It may hold credentials, so it is never stored as it is."""

    configuration: str
    repeat: int
    parameters: dict[str, Any]
    command: list[str]
    cwd: str
    providers: list[str]
    program_files: list[str]
    program_digest: str
    env: dict[str, str] = field(default_factory=dict)
    timeout_s: float | None = None
    end_stuck: bool = False
    stuck_after_s: float | None = None
    # Written into the run's folder before it starts, by name.
    scripts: dict[str, str] = field(default_factory=dict)

    @property
    def id(self) -> str:
        return run_id(self.configuration, self.repeat)


@dataclass
class Plan:
    # Repeats are the outermost loop, so that drift spreads over all configurations.
    runs: list[RunSpec]
    metric: Metric = field(default_factory=lambda: Metric(name="samples_per_s", goal=None))
    slurm: dict[str, Any] = field(default_factory=dict)
    # What --list shows and --range chooses from: a label, and the configurations behind it.
    choices: list[tuple[str, list[str]]] = field(default_factory=list)
