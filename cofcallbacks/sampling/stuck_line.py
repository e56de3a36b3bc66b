"""The one line that says that a rank is stuck, printed by the rank or else by its launcher."""

import shlex
from pathlib import Path

from cofcallbacks.errors import log
from cofcallbacks.schema.live import HangRow


def say_stuck(
    rank: int | None,
    stuck_s: float,
    at: HangRow | None,
    segment: tuple[Path, int] | None,
    when: str = "",
    why: str = "",
) -> None:
    """`rank` is None in a job of one. `segment` is the record and the number, once they are known."""
    text = f"cofcallbacks: {'training' if rank is None else f'rank {rank}'} has been stuck for {stuck_s:.0f} s"
    text += f" {when}" if when else ""
    text += f", at {Path(at.file).name}:{at.line}." if at and at.file else "."
    text += f" {why}" if why else ""
    text += f" Details: cof read {shlex.quote(str(segment[0]))} --segment {segment[1]}" if segment else ""
    log.warning(text)
