"""The providers: what each gives, what it needs, and which cannot share a run."""

import os
import shutil
from collections.abc import Iterable, Sequence

from cofcallbacks.callbacks.provided import PROVIDERS
from cofcallbacks.capture import nsight
from cofcallbacks.errors import InputError, Unavailable, suggest
from cofcallbacks.masking import known_secrets, mask_command
from cofcallbacks.sampling.spy import find_program

DEFAULT = ("time", "mem", "energy")
# A sweep compares times, so its runs go without the sampler.
DEFAULT_FOR_ONE_RUN = (*DEFAULT, "stacks")
VALGRIND = ("massif", "callgrind", "callgrind-steps", "cachegrind", "memcheck")
GIVES = {
    **{name: gives for name, (_, gives) in PROVIDERS.items()},
    "nsys-ranges": "the same, only from each cofnsys.start() to its stop()",
    "links": "bytes on network, InfiniBand and NVLink ports",
    "massif": "the heap over time",
    "callgrind": "instructions and calls by function",
    "cachegrind": "cache misses by function",
    "memcheck": "invalid accesses and leaks",
}


def missing_tool(name: str) -> str | None:
    if name in nsight.PROVIDERS:
        return nsight.problem()
    tools = ["valgrind", *(["callgrind_control"] if name == "callgrind-steps" else [])] if name in VALGRIND else []
    absent = [tool for tool in tools if not shutil.which(tool)]
    return f"{absent[0]} is not on PATH. Install it, for example with: apt-get install valgrind" if absent else None


def missing_sensor() -> str | None:
    from cofcallbacks.devices import nvml, rapl

    zones, cpu_problem = rapl.open_zones()
    try:
        nvml.gpu_at(0).open_energy()
    except Unavailable as gpu_problem:
        return None if zones else f"{gpu_problem}, and {cpu_problem}."
    return None


def missing_sampler() -> str | None:
    try:
        find_program()
    except Unavailable as problem:
        return f"{problem}."
    return None


def parse(names: Iterable[str]) -> list[str]:
    chosen = list(dict.fromkeys(name.strip().lower() for name in names if name.strip()))
    if not chosen:
        raise InputError("No provider is named. `cof list` shows them.")
    for name in chosen:
        if name not in GIVES:
            raise InputError(f"There is no provider {name!r}. {suggest(name, GIVES)}")
    wrappers = [name for name in chosen if name in (*VALGRIND, *nsight.PROVIDERS)]
    if len(wrappers) > 1:
        raise InputError(f"{wrappers[0]} and {wrappers[1]} each run the command themselves. Run it once for each.")
    if "profile" in chosen and set(chosen) & set(nsight.PROVIDERS):
        raise InputError("nsys and profile both need the GPU's one tracing interface. Run the command once for each.")
    return chosen


def check_can_run(names: Sequence[str], command: Sequence[str]) -> None:
    for name in names:
        if problem := missing_tool(name):
            raise InputError(f"The provider {name} cannot run: {problem}")
    if set(names) & set(nsight.PROVIDERS) and mask_command(command, known_secrets([], os.environ)) != list(command):
        raise InputError("nsys stores the command line, and this one holds a credential. Pass it in the environment.")
