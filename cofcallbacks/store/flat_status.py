"""Migrates a rank's status from its first form, which had the facts at the top level and keys in English."""

from typing import Any

from cofcallbacks.schema.facts import CommFacts, EnergyFacts, FlopsFacts, MemoryFacts, ProfileFacts
from cofcallbacks.schema.status import COUNTING, DEVICE_CLOCK, LOGGER, RECORD

_WHOLE_FACTS = (MemoryFacts.key, FlopsFacts.key)
_FIELDS = {
    "energy_devices": (EnergyFacts.key, "devices"),
    "carbon_g_per_kwh": (EnergyFacts.key, "carbon_g_per_kwh"),
    "trace": (ProfileFacts.key, "trace"),
    "gpu": (ProfileFacts.key, "gpu"),
    "collectives_overflowed": (CommFacts.key, "overflowed"),
}
_KEYS = {
    "the run record": RECORD,
    "the record's TensorBoard file": f"{LOGGER}.{RECORD}",
    "counting samples and tokens": COUNTING,
    "the device's clock": DEVICE_CLOCK,
    "logging to the record's TensorBoard file": f"{LOGGER}.{RECORD}",
    "cpu energy": "energy.cpu",
    "memory_snapshot": "memory.snapshot",
    "collectives": "comm.overflow",
}
_PREFIXES = {"logging to ": LOGGER, "energy of ": "energy"}


def _key(old: str) -> str:
    by_prefix = (f"{new}.{old.removeprefix(words)}" for words, new in _PREFIXES.items() if old.startswith(words))
    return _KEYS.get(old) or next(by_prefix, old)


def migrated(status: dict[str, Any]) -> dict[str, Any]:
    """A status of today leaves out `facts` where it has none, and comes through unchanged."""
    if "facts" in status:
        return status
    facts = {key: status[key] for key in _WHOLE_FACTS if status.get(key) is not None}
    for old, (key, field) in _FIELDS.items():
        if status.get(old) is not None:
            facts.setdefault(key, {})[field] = status[old]
    unmeasured = status.get("unmeasured", {})
    if isinstance(unmeasured, dict):
        unmeasured = {_key(old): reason for old, reason in unmeasured.items()}
    return status | {"facts": facts, "unmeasured": unmeasured}
