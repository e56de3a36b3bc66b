"""What rank 0 prints when a recording has ended well."""

import shlex

from cofcallbacks import stderr
from cofcallbacks.errors import give_up
from cofcallbacks.recording.recording import Recording
from cofcallbacks.store.writer import Place


def print_table(recording: Recording) -> None:
    place = recording.record.place
    if recording.job.rank != 0 or place is None or not recording.is_first_call:
        return
    try:
        # Made here, where the disk has just answered: a thread that is inside DuckDB at exit aborts the process.
        stderr.say(_ending(recording, place))
    except Exception as error:
        give_up("the closing table", error)


def _ending(recording: Recording, place: Place) -> str:
    if (stage := recording.job.stage) != "fit":  # One line, and no analysis: scripts evaluate and predict often.
        command = f"cof read {shlex.quote(str(place.record))} --segment {place.segment}"
        return f"cofcallbacks: {stage} took {recording.timeline.elapsed_s:.2f} s. Details: {command}\n"
    from cofcallbacks.report.ending import ending  # pandas and DuckDB load only now.

    return ending(place.record, place.segment, recording.curves.take_boards())
