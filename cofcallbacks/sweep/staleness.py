"""Which results came from other code, configs or packages than the newest ones."""

import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from cofcallbacks.schema.sweep import Result, Seen, Sources
from cofcallbacks.sweep.sources import ABSENT, UNKNOWN, digest_if_source, installed

NOT_RECORDED = "the code that was used is not recorded"


def _by_age(results: Iterable[Seen]) -> list[Seen]:
    return sorted((result for result in results if "sources" in result), key=lambda result: result["ended_s"])


def _outputs(results: Iterable[Seen]) -> set[str]:
    """What the runs write is no input. A file that changes during every run is theirs; a person's edit hits a few."""
    used: list[Sources] = [sources for result in results for sources in result["sources"]]
    readers = Counter(name for sources in used for name in sources["files"])
    changes = Counter(name for sources in used for name in set(sources["perhaps_written"]))
    always_changed = {name for name, count in changes.items() if count >= readers[name]}
    return always_changed | {name for sources in used for name in sources["written"]}


def _edited(results: Sequence[Result], cwd: str, before: Mapping[str, float]) -> dict[str, float]:
    """When each saved-back config was last found edited. One that all runs leave alike is no output of theirs."""
    left: dict[str, set[str]] = {}
    for result in _by_age(results):
        for name, digest in (pair for each in result["sources"] for pair in each.get("saved_back", {}).items()):
            if result["ended_s"] > before.get(name, 0.0):
                left.setdefault(name, set()).add(digest)
    # By the runs' own clocks, which need not be this machine's.
    latest_s = max((result["ended_s"] for result in _by_age(results)), default=0.0)
    settled = {name: digests.pop() for name, digests in left.items() if len(digests) == 1}
    return {**before, **{name: latest_s for name, d in settled.items() if d != digest_if_source(Path(cwd, name))}}


def look_now(results: Sequence[Result], cwd: str, looked: Seen) -> Seen:
    """Today's state of all that these runs used. `looked` is the last such."""
    used: list[Sources] = [sources for result in _by_age(results) for sources in result["sources"]]
    digests = {name: digest_if_source(Path(cwd, name)) for name in {name for each in used for name in each["files"]}}
    # A file outside the project may have been temporary, or be on the nodes alone.
    files = {name: d for name, d in digests.items() if d and not (d == ABSENT and name.startswith("../"))}
    latest = next((sources for sources in reversed(used) if sources["sites"]), None)
    found = [installed(site) for site in latest["sites"]] if latest else []
    packages = {}
    for name, version in {name: version for each in used for name, version in each["packages"].items()}.items():
        if versions := [site[name][0] for site in found if name in site]:
            packages[name] = version if version in versions else versions[0]
    sources = Sources(files=files, written=[], perhaps_written=[], packages=packages, sites=[])
    return {"ended_s": time.time(), "sources": [sources], "edited_s": _edited(results, cwd, looked.get("edited_s", {}))}


def stale_runs(results: Mapping[str, Result], looked: Seen) -> dict[str, str]:
    """Each with its reason. `looked` is what the launcher last found on the disk."""
    outputs = _outputs(_by_age(results.values()))
    files: dict[str, str] = {}
    packages: dict[str, str] = {}
    for seen in _by_age([looked, *results.values()]):
        for sources in seen["sources"]:
            files |= sources["files"]
            packages |= sources["packages"]

    def differences(sources: Sources, ended_s: float) -> list[str]:
        read = ((name, digest) for name, digest in sources["files"].items() if name not in outputs)
        edited = (name for name, time_s in looked.get("edited_s", {}).items() if ended_s <= time_s)
        return [
            *(f"{name} has changed" for name in edited if name in sources["files"]),
            *(f"{name} has changed" for name, digest in read if digest == UNKNOWN or digest != files[name]),
            *(
                f"{name} went from {v} to {packages[name]}"
                for name, v in sources["packages"].items()
                if v != packages[name]
            ),
        ]

    any_known = any("sources" in result for result in results.values())
    stale = {}
    for run_id, result in results.items():
        if found := [text for sources in result.get("sources", ()) for text in differences(sources, result["ended_s"])]:
            stale[run_id] = found[0]
        elif any_known and lacks_sources(result):
            stale[run_id] = NOT_RECORDED
    return stale


def lacks_sources(result: Result) -> bool:
    """As in format 1. Such results rank among themselves, but never beside new ones."""
    return "exit_code" in result and "sources" not in result


def cannot_be_checked(result: Result) -> bool:
    """Nothing would show an edit since this run, so it ranks only beside the runs of its own launch."""
    return lacks_sources(result) or any(sources.get("unheard") for sources in result.get("sources", ()))
