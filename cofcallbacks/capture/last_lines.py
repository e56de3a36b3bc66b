"""What `cof run` prints once its command has ended."""

import shlex
from pathlib import Path

from cofcallbacks import stderr
from cofcallbacks.capture.session import Outcome
from cofcallbacks.errors import give_up
from cofcallbacks.store.reader import Segment, read_segment

# The reasons under these keys are no sentences. Those of single sensors are left to `cof read`.
_FIGURES = {"memory": "no peak memory: ", "energy": "no energy: ", "energy.gpu": "energy: "}


def _is_automatic(segment: Segment) -> bool:
    """A trainer and `cofrecord()` print their own table. A loop that was found without them ends unseen, at exit."""
    return 0 in segment.statuses and segment.statuses[0].settings.get("automatic") is True


def _closing_table(record: Path, outcome: Outcome) -> str:
    segment = read_segment(record, outcome.segment)
    if not segment.ranks:
        return "cof: no training step was seen.\n"
    if not (outcome.is_first and _is_automatic(segment)):
        return ""
    from cofcallbacks.report.ending import ending  # pandas and DuckDB load only now.

    return ending(record, outcome.segment)


def print_last_lines(record: Path, as_typed: Path, outcome: Outcome, was_stuck: bool) -> None:
    """The table of a job that we ended as stuck would say its hang a second time."""
    try:
        stderr.write("" if was_stuck else _closing_table(record, outcome))
    except Exception as error:
        give_up("the closing table", error)
    for key, reason in outcome.status.unmeasured.items():
        if key in _FIGURES or "." not in key:
            stderr.write(f"cof: {_FIGURES.get(key, '')}{reason}\n")
    segment = f" --segment {outcome.segment}" if outcome.segment > 1 else ""
    stderr.write(f"cof: recorded. Open it with: cof read {shlex.quote(str(as_typed))}{segment}\n")
