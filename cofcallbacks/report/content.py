"""A summary as labelled text, the same for the terminal and the page."""

import re
from pathlib import Path
from typing import Any, NamedTuple, cast

from cofcallbacks.analysis.advice.sentences import Note
from cofcallbacks.analysis.advice.voice import Voice
from cofcallbacks.analysis.generation import NO_GENERATION
from cofcallbacks.analysis.memory import SPLIT, fullest_gpu, is_the_hosts
from cofcallbacks.analysis.summary_types import Digest, Failure, GpuActivity, Memory, Summary, figure
from cofcallbacks.analysis.wording import duration, number, size
from cofcallbacks.schema import DATA
from cofcallbacks.schema.code import MAIN
from cofcallbacks.schema.status import COUNTING, DEVICE_CLOCK, LOGGER, RECORD

LINES = "Costliest lines, with their share of the phase"
MODULES = "Modules in the profiled steps, each with its children"

_PARTS = {
    RECORD: "the run record",
    COUNTING: "counting samples and tokens",
    DEVICE_CLOCK: "the device's clock",
    f"{LOGGER}.{RECORD}": "logging to the record's TensorBoard file",
    "device_times": "device times",
    "energy.cpu": "cpu energy",
    "energy.gpu": "GPU energy",
    "memory.snapshot": "memory snapshot",
    "comm.overflow": "collectives",
}
_BRIEF_PHASES = 5
_GROUPS = {LOGGER: "logging to", "energy": "energy of"}


class Listing(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


class PlacedFailure(NamedTuple):
    """`place` says in words where the run failed."""

    place: str
    error: str
    traceback: str | None
    advice: str | None


def is_numeric(table: Listing, column: int) -> bool:
    """Such a column is aligned on the right."""
    return all(re.fullmatch(r"|-|-?[\d.,]+(e[-+]\d+|%| .{1,18})?", row[column]) for row in table.rows)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def nearby(path: str | Path) -> str:
    """Relative to the working folder, where it lies below that."""
    try:
        return str(Path(path).relative_to(Path.cwd()))
    except (ValueError, OSError):
        return str(path)


def line_of_code(file: str, line: int, function: str) -> str:
    return f"{nearby(file)}:{line} in {function}"


def headline(summary: Summary) -> str:
    parts = [(summary["live"] or summary["status"]) + ("" if summary["complete"] else " (incomplete record)")]
    if summary["ranks"]:
        parts += (
            [plural(summary["steps"], "step")] if summary["stage"] == "fit" else [summary["stage"] or "no manifest"]
        )
        parts += [plural(summary["calls"], "call")] if summary["calls"] > 1 else []
        parts += [plural(summary["ranks"], "rank"), *([] if summary["clock"] == "host" else ["timed on the device"])]
    if summary["wall_s"] is not None:
        parts.insert(1, duration(summary["wall_s"]))
    if summary["segments"] > 1:
        parts.append(f"segment {summary['segment']} of {summary['segments']}")
    return ", ".join(parts)


def failure_place(failure: Failure, status: str) -> str:
    verb = {"oom": "out of memory", "interrupted": "interrupted"}.get(status, "failed")
    where = [
        f"{word} {place}"
        for word, place in (("at step", failure["step"]), ("in", failure["phase"]))
        if place is not None
    ]
    if where and failure["traceback"] is None:  # It was killed, and this is where it stood when it last wrote.
        where[0] = f"last seen {where[0]}"
    return ", ".join([verb if failure["rank"] is None else f"{verb} on rank {failure['rank']}", *where])


def failures(summary: Summary) -> list[PlacedFailure]:
    """The latest first."""
    found: list[tuple[str, Failure]] = []
    if later := summary["later_failure"]:
        stage = f" ({later['stage']})" if later["stage"] else ""
        place = f"Later, in segment {later['segment']}{stage}: {failure_place(later, later['status'])}"
        found.append((place, later))
    if failure := summary["failure"]:
        place = failure_place(failure, summary["status"])
        found.append((place[0].upper() + place[1:], failure))
    return [PlacedFailure(place, each["error"], each["traceback"], each.get("advice")) for place, each in found]


def later_note(summary: Summary) -> str | None:
    """For figures that are not of the latest thing that the user ran."""
    if not summary["later_failure"] and not summary["later_unfinished"]:
        return None
    note = f"The figures are of the earlier segment {summary['segment']}."
    if summary["later_unfinished"]:
        later, live = summary["later_unfinished"], summary["later_live"]
        if live == "stuck":
            return f"Segment {later} is stuck; --segment {later} shows where. {note}"
        return f"Segment {later} {'is still running' if live else 'has no ending'}. {note}"
    return note


def no_step_notice(summary: Summary) -> tuple[str, str] | None:
    """A heading and its text, for a recording of a training that has no step."""
    if summary["stage"] == "command":
        return "No training step was seen", "The figures are of the command as a whole."
    if summary["stage"] != "fit" or summary["steps"] or not summary["complete"]:
        return None
    if summary["status"] == "unfinished":
        return "No step has been written", f"The run is {summary['live']}." if summary["live"] else "It has no ending."
    if summary["status"] != "completed":
        return "No step was written", "The run ended before that."
    return "No step was seen", Voice(summary["framework"], {}).say([Note.NO_STEP])


def is_clean(summary: Summary) -> bool:
    """Whether we may say "No findings": the run ended well or is getting on, and we have seen all of it."""
    goes_well = summary["status"] == "completed" or summary["live"] == "running"
    saw_it_all = summary["complete"] and summary["step_s"] and not later_note(summary)
    return bool(goes_well and saw_it_all and not summary["findings"])


def no_findings(summary: Summary) -> str:
    return f"No findings{' so far' if summary['live'] == 'running' else ''}: nothing stands out in this run."


def phases(summary: Summary) -> Listing:
    rows = []
    for phase, total_s in summary["time_s"].items():
        spread = summary["phase_s"].get(phase)
        per_step = [duration(spread["p50"]), duration(spread["p95"])] if spread else ["", ""]
        if total_s and summary["wall_s"]:
            rows.append([phase, duration(total_s), f"{total_s / summary['wall_s']:.1%}", *per_step])
        elif total_s is None and spread:
            rows.append([phase, "-", "-", *per_step])
    if step_s := summary["step_s"]:
        rows.append(["whole step", "", "", duration(step_s["p50"]), duration(step_s["p95"])])
    return Listing("Time", ["phase", "total", "share", "median step", "slowest 5%"], rows)


def facts_in_brief(summary: Summary) -> list[tuple[str, str]]:
    """With the phases, for where their table has no room."""
    wall_s, step_s, lines = summary["wall_s"], summary["step_s"], dict(facts(summary))
    shares = {phase: time_s / wall_s for phase, time_s in summary["time_s"].items() if time_s and wall_s}
    largest = sorted(shares.items(), key=lambda each: -each[1])[:_BRIEF_PHASES]
    time = ", ".join(f"{phase} {share:.0%}" for phase, share in largest if share >= 0.005)
    step = [step_s and f"median {duration(step_s['p50'])}", lines.pop("speed", None)]
    lines = {"time": time, "whole step": "; ".join(part for part in step if part)} | lines
    return [(label, text) for label, text in lines.items() if text and label != "split"]


def inside(summary: Summary) -> list[tuple[str, str]]:
    """The parts of validation, start-up and their like, the longest first."""
    found = []
    for phase, parts_s in summary.get("inside_s", {}).items():
        parts = sorted(((part, time_s) for part, time_s in parts_s.items() if time_s), key=lambda each: -each[1])
        found.append((phase, ", ".join(f"{part.replace('_', '-')} {duration(time_s)}" for part, time_s in parts)))
    return [(f"in {phase}", text) for phase, text in found if text]


def _memory_facts(memory: Memory, peak_bytes: int | None) -> list[tuple[str, str]]:
    text = f"{size(memory['ma_bytes'])} in use at the end"
    if not is_the_hosts(memory["source"]):
        text += f", {size(memory['mm_bytes'])} at most, {size(memory['mr_bytes'])} reserved"
    elif peak_bytes:
        text += f"; peak resident {size(peak_bytes)}"
    else:
        text += f", {size(memory['mm_bytes'])} at most"
    if memory["peak_phase"]:
        text += f"; peak set in {memory['peak_phase']} at step {memory['peak_step']}"
    split = [f"{part} {size(count)}" for part in SPLIT if (count := figure(memory, f"{part}_bytes")) is not None]
    snapshot = [("snapshot", memory["snapshot"])] if "snapshot" in memory else []
    if gpu := fullest_gpu(memory):
        fill = f"GPU {gpu['index']} peaked at {size(gpu['peak_bytes'])} of its {size(gpu['limit_bytes'])}"
        text += f"; summed over {len(memory['devices'])} GPUs, and {fill}"
    workers, workers_bytes = figure(memory, "workers"), figure(memory, "workers_bytes")
    if workers:
        text += f"; {plural(int(workers), 'loader worker')}" + (f" with {size(workers_bytes)}" if workers_bytes else "")
    return [("memory", text), *([("split", ", ".join(split))] if split else []), *snapshot]


def _energy_fact(summary: Summary) -> str:
    units = {"energy_j": "J", "power_w": "W", "j_per_sample": "J/sample", "j_per_token": "J/token", "co2_g": "g CO2"}
    known = {unit: value for key, unit in units.items() if (value := figure(summary, key)) is not None}
    figures = ", ".join(f"{number(value)} {unit}" for unit, value in known.items())
    names = [
        device["device"]
        + (" (shared)" if device["shared"] else "")
        + (" (its counter and its power disagree)" if device.get("sensors_disagree") else "")
        for device in summary["energy_devices"]
    ]
    return f"{figures}; over {', '.join(names) if len(names) <= 4 else plural(len(names), 'device')}"


def _generation_fact(summary: Summary) -> str:
    figures = {"tokens": summary["generated_tokens"], "tokens/s while generating": summary["generated_tokens_per_s"]}
    return ", ".join(f"{number(value)} {unit}" for unit, value in figures.items() if value is not None)


def gpu_fact(gpu: GpuActivity) -> str:
    times_s = {"span": gpu["span_s"], "idle": gpu["idle_s"], "compute": gpu["compute_s"], "comm": gpu["comm_s"]}
    text = ", ".join(f"{name} {duration(time_s)}" for name, time_s in times_s.items())
    return text if gpu["overlap"] is None else f"{text}, overlap {gpu['overlap']:.1%}"


def facts(summary: Summary) -> list[tuple[str, str]]:
    rates = {"samples/s": summary["samples_per_s"], "tokens/s": summary["tokens_per_s"]}
    speeds = [f"{number(rate)} {unit}" for unit, rate in rates.items() if rate]
    if summary["mfu"] is not None and summary["mfu_basis"]:
        speeds.append(f"MFU {summary['mfu']:.1%} of {summary['mfu_basis']['peak_flops'] / 1e12:g} TFLOPS")
    lines = [("speed", ", ".join(speeds))] if speeds else []
    # Where no phase has a total, or there is no step, the reason is another, and is given elsewhere.
    if summary["steps"] and summary["time_s"][DATA] is None and any(summary["time_s"].values()):
        lines.insert(0, (DATA, f"not seen: {summary['unmeasured'][f'time_s.{DATA}']}"))
    if generation := _generation_fact(summary):
        lines.append(("generation", generation))
    if summary["memory"]:
        lines += _memory_facts(summary["memory"], summary["peak_memory_bytes"])
    elif peak_bytes := summary["peak_memory_bytes"]:
        lines.append(("memory", f"peak resident {size(peak_bytes)}, in the command's largest process"))
    if summary["energy_j"] is not None:
        lines.append(("energy", _energy_fact(summary)))
    if summary["gpu"]:
        lines.append(("GPU", gpu_fact(summary["gpu"])))
    if summary["wall_s"] and (own_cost_s := summary["own_cost_s"] or 0) >= max(0.5, 0.01 * summary["wall_s"]):
        lines.append(("measuring", f"took {duration(own_cost_s)} of this time, which no finding counts"))
    return lines


def _cell(column: str, value: Any) -> str:
    if value is None:
        return "-"
    if column.endswith("bytes_per_s"):
        return f"{size(value)}/s"
    if column.endswith("bytes"):
        return size(value)
    if column == "share":
        return f"{value:.0%}"
    if column.endswith("_s"):
        return duration(value)
    return f"{value:,.0f}" if isinstance(value, int | float) and column != "line" else str(value)


def listing(title: str, records: list[dict[str, Any]]) -> Listing:
    columns = [column for column in records[0] if any(record[column] is not None for record in records)]
    header = [
        c.removesuffix("_bytes_per_s").removesuffix("_bytes").removesuffix("_s").replace("_", " ") for c in columns
    ]
    return Listing(title, header, [[_cell(column, record[column]) for column in columns] for record in records])


def _line(line: dict[str, Any]) -> dict[str, Any]:
    return {
        "phase": line["phase"] + ("" if line["process"] == MAIN else f" ({line['process']})"),
        "share": line["share"],
        "time_s": line["seconds"],
        "line": line_of_code(line["file"], line["line"], line["function"]),
        "calling": line["call"],
    }


def _hook(hook: dict[str, Any]) -> dict[str, Any]:
    return {"name": hook["name"], "calls": hook["calls"], "time_s": hook["seconds"], "mostly_in": hook["costliest"]}


def captured(summary: Digest) -> list[Listing]:
    digests = summary["captured"]
    callgrind = digests.get("callgrind", {})
    tables = {
        LINES: [_line(line) for line in digests.get("lines", ())],
        "Callbacks and loggers": [_hook(hook) for hook in digests.get("hooks", ())],
        MODULES: digests.get("modules"),
        "Operators, by self time": digests.get("ops"),
        "Kernels": digests.get("kernels"),
        "Collectives, over all ranks": digests.get("collectives"),
        "Links": digests.get("links"),
        "Heap (massif)": [digests["massif"]] if "massif" in digests else None,
        "Costliest functions (callgrind)": callgrind.get("costliest"),
        "Most-called functions (callgrind)": callgrind.get("most_called"),
        "Cache misses (cachegrind)": digests.get("cachegrind"),
        "Errors (memcheck)": digests.get("memcheck") or ([{"errors": 0}] if "memcheck" in digests else None),
    }
    return [listing(title, records) for title, records in tables.items() if records]


def _part_in_words(key: str) -> str:
    """A figure keeps its key, which is what to look for in the summary."""
    group, _, part = key.partition(".")
    return _PARTS.get(key) or (f"{_GROUPS[group]} {part}" if part and group in _GROUPS else key)


def unmeasured(summary: Digest) -> list[tuple[str, str]]:
    """Each reason once, with the figures that it explains."""
    names_by_reason: dict[str, list[str]] = {}
    # Missing rows lead the summary, and most runs are not meant to generate.
    reasons = {name: why for name, why in summary["unmeasured"].items() if name != "rows" and why != NO_GENERATION}
    if not any(cast(Summary, summary).get("time_s", {}).values()):  # A trace has none.
        reasons = {name.partition(".")[0] if name.startswith("time_s.") else name: why for name, why in reasons.items()}
    for name, reason in reasons.items():
        names_by_reason.setdefault(reason, []).append(_part_in_words(name))
    return [(", ".join(names), reason) for reason, names in names_by_reason.items()]
