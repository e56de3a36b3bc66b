"""Masks a failed run's log for the terminal. Only the run knew its hyperparameters' secrets, and it stored none."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from cofcallbacks.errors import CofError
from cofcallbacks.masking import MASK, known_secrets, mask_text
from cofcallbacks.schema.sweep import Result
from cofcallbacks.sweep import folder
from cofcallbacks.sweep.attempt import read_segments
from cofcallbacks.sweep.plan import RunSpec
from cofcallbacks.sweep.sources import is_code

# A shorter piece, such as `1`, would be found all over the log.
_SHORTEST_CHARS = 4


def _in_configs(spec: RunSpec, result: Result) -> Iterator[str]:
    for file in {Path(spec.cwd, name) for sources in result.get("sources", ()) for name in sources["files"]}:
        with contextlib.suppress(OSError):
            if not is_code(file):
                yield from known_secrets([], {"config": file.read_text("utf-8", "replace")})


def _recorded_errors(run: Path, result: Result) -> Iterator[str]:
    with contextlib.suppress(CofError, OSError):
        for segment in read_segments(run, result) if "segments" in result else ():
            for status in segment.statuses.values():
                if failure := status.failure:
                    yield from f"{failure.error}\n{failure.traceback or ''}".splitlines()


def _behind_masks(line: str, masked: str) -> list[str]:
    """What a line of the log has where its twin in the record has masks. Empty for any other line."""
    first, *others = masked.split(MASK)
    _, found, rest = line.partition(first) if first else ("", True, line)
    pieces = []
    for part in others:
        piece, separator, rest = rest.partition(part) if part else (rest, True, "")
        found = found and separator
        pieces.append(piece)
    return pieces if found else []


def masked_log(text: str, spec: RunSpec, run: Path, result: Result, secrets: Iterable[str]) -> str:
    known = {*secrets, *known_secrets(), *known_secrets(spec.command, spec.parameters | spec.env)}
    known |= {*folder.secrets_in_shell(spec.scripts.values()), *_in_configs(spec, result)}
    twins = {line for line in _recorded_errors(run, result) if MASK in line and line.strip("* ")}
    pieces = {piece for masked in twins for line in text.splitlines() for piece in _behind_masks(line, masked)}
    return mask_text(text, known | {piece for piece in pieces if len(piece) >= _SHORTEST_CHARS})
