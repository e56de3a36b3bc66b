"""Runs a command under a Valgrind tool, and parses what the tool wrote."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from xml.etree import ElementTree

from cofcallbacks.schema.tables import CachegrindRow, CallgrindRow, MassifRow, MemcheckRow, Row

_OPTIONS = {
    "massif": ["--massif-out-file={}/massif.out.%p", "--peak-inaccuracy=0.1"],
    "callgrind": ["--callgrind-out-file={}/callgrind.out.%p", "--compress-strings=no", "--compress-pos=no"],
    "cachegrind": ["--cachegrind-out-file={}/cachegrind.out.%p", "--cache-sim=yes"],
    "memcheck": ["--xml=yes", "--xml-file={}/memcheck.out.%p", "--leak-check=full", "--child-silent-after-fork=yes"],
}
_RECURSION_MARK = re.compile(r"'\d+$")


def tool_of(provider: str) -> str:
    return provider.removesuffix("-steps")


def wrap(provider: str, folder: Path) -> list[str]:
    tool = tool_of(provider)
    options = [*_OPTIONS[tool], "--log-file={}/valgrind.log.%p"]
    return [
        "valgrind",
        f"--tool={tool}",
        *(option.format(str(folder).replace("%", "%%")) for option in options),
        *(["--instr-atstart=no"] if provider != tool else []),
        # `python` is often a shell script that starts the real one. The helpers that we start are not the user's work.
        "--trace-children=yes",
        "--trace-children-skip=*/git,*/callgrind_control",
    ]


def _lines(file: Path) -> Iterator[str]:
    with file.open(encoding="utf-8", errors="replace") as lines:
        yield from (line.rstrip("\n") for line in lines)


def _massif(files: Iterable[Path]) -> list[MassifRow]:
    rows = []
    for file in files:
        numbers: dict[str, int] = {}
        for line in _lines(file):
            key, _, value = line.partition("=")
            if value.isdigit():
                numbers[key] = int(value)
            elif key == "heap_tree":
                heap_bytes, extra_bytes = numbers["mem_heap_B"], numbers["mem_heap_extra_B"]
                rows.append(MassifRow(int(file.suffix[1:]), numbers["time"], heap_bytes, extra_bytes, is_peak=False))
    if rows:  # Massif marks a peak only once memory is freed after it, and one for each process.
        max(rows, key=lambda row: row.heap_bytes).is_peak = True
    return rows


def _profile(files: Iterable[Path]) -> tuple[dict[str, Counter[str]], dict[str, Counter[str]]]:
    """Each function's own costs by event, and its calls by caller. Both tools write this format."""
    costs: dict[str, Counter[str]] = defaultdict(Counter)
    callers: dict[str, Counter[str]] = defaultdict(Counter)
    for file in files:
        events: list[str] = []
        function = callee = ""
        is_call_cost = False
        for line in _lines(file):
            if line[:1].isdigit():
                if not is_call_cost:  # The line after `calls=` holds the callee's cost, which it reports itself.
                    costs[function].update(dict(zip(events, map(int, line.split()[1:]), strict=False)))
                is_call_cost = False
            elif line.startswith("fn="):
                function = _RECURSION_MARK.sub("", line[3:])
            elif line.startswith("cfn="):
                callee = _RECURSION_MARK.sub("", line[4:])
            elif line.startswith("calls="):
                callers[callee][function] += int(line[6:].split()[0])
                is_call_cost = True
            elif line.startswith("events:"):
                events = line.split()[1:]
    return costs, callers


def _callgrind(files: Iterable[Path]) -> list[CallgrindRow]:
    costs, callers = _profile(files)
    return [
        CallgrindRow(
            function,
            calls=callers[function].total(),
            self_instructions=cost["Ir"],
            top_caller=next((caller for caller, _ in callers[function].most_common(1)), None),
        )
        for function, cost in costs.items()
    ]


def _cachegrind(files: Iterable[Path]) -> list[CachegrindRow]:
    return [
        CachegrindRow(
            function,
            instructions=cost["Ir"],
            d1_misses=cost["D1mr"] + cost["D1mw"],
            ll_misses=cost["ILmr"] + cost["DLmr"] + cost["DLmw"],
        )
        for function, cost in _profile(files)[0].items()
    ]


def _error_row(error: ElementTree.Element) -> MemcheckRow:
    frames = error.findall("stack[1]/frame")
    # Valgrind's stand-ins for malloc and memcpy head the stack.
    frame = next((frame for frame in frames if "vgpreload" not in frame.findtext("obj", "")), error)
    line = frame.findtext("line")
    return MemcheckRow(
        kind=error.findtext("kind", ""),
        what=error.findtext("what") or error.findtext("xwhat/text", ""),
        function=frame.findtext("fn"),
        file=frame.findtext("file"),
        line=int(line) if line else None,
    )


def _memcheck(files: Iterable[Path]) -> list[MemcheckRow]:
    rows = []
    for file in files:
        try:
            for _, element in ElementTree.iterparse(file):
                if element.tag == "error":
                    rows.append(_error_row(element))
                    element.clear()
        except ElementTree.ParseError:  # A process that was killed never closes its tags.
            continue
    return rows


_PARSERS: dict[str, Callable[[Iterable[Path]], Sequence[Row]]] = {
    "massif": _massif,
    "callgrind": _callgrind,
    "cachegrind": _cachegrind,
    "memcheck": _memcheck,
}


def parse(tool: str, folder: Path) -> Sequence[Row] | None:
    """The tool's table over all the command's processes; None if it wrote nothing."""
    files = [file for file in sorted(folder.glob(f"{tool}.out.*")) if file.stat().st_size]
    return _PARSERS[tool](files) if files else None
