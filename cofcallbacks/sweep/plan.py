"""What a sweep is to run. This module stays light, since every run's supervisor imports it."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from cofcallbacks.masking import mask


def _digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:12]


def configuration_ids(configurations: Iterable[dict[str, Any]], *shared: Any) -> Iterator[str]:
    """A new credential changes no id. Configurations that differ in nothing else are told apart by their order."""
    alike: dict[str, dict[str, int]] = {}
    for parameters in configurations:
        name = _digest(mask(parameters), *shared)
        places = alike.setdefault(name, {})
        place = places.setdefault(_digest(parameters), len(places))
        yield _digest(name, place) if place else name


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
    # Written into the run's folder before it starts, by name.
    scripts: dict[str, str] = field(default_factory=dict)

    @property
    def id(self) -> str:
        return run_id(self.configuration, self.repeat)


@dataclass
class Plan:
    # Repeats are the outermost loop, so that drift spreads over all configurations.
    runs: list[RunSpec]
    metric: dict[str, Any] = field(default_factory=lambda: {"name": "samples_per_s", "goal": None})
    slurm: dict[str, Any] = field(default_factory=dict)
    # What --list shows and --range chooses from: a label, and the configurations behind it.
    choices: list[tuple[str, list[str]]] = field(default_factory=list)
