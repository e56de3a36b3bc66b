"""Whether a run without an ending is getting anywhere."""

import time

from cofcallbacks.analysis.outcome import flush_interval_s, last_seen_s, status_of
from cofcallbacks.analysis.rows import Rows

_SILENT_INTERVALS_MOST = 6
_STUCK_AFTER_S = 30.0
_STUCK_FACTOR = 10


def is_making_progress(rows: Rows) -> bool:
    """Call it before the rows are read: that takes time, in which the statuses that we hold grow old."""
    segment = rows.segment
    seen_s = last_seen_s(segment)
    if status_of(segment) != "unfinished" or not seen_s:
        return False
    if time.time() - min(seen_s.values()) > _SILENT_INTERVALS_MOST * flush_interval_s(segment):
        return False
    # A rank that hangs still writes its status, but no more rows.
    spans = rows.phase_spans
    longest_s = {str(name): time_s for name, time_s in spans.groupby("name")["host_duration_s"].max().items()}
    step_s = rows.steps["host_step_s"].max() if len(rows.steps) else 0.0
    longest_s |= {phase: max(step_s, longest_s.get(phase, 0.0)) for phase in rows.step_phases}
    for rank in seen_s:
        status = segment.statuses[rank]
        open_s = status.elapsed_s - rows.covered_s.get(rank, 0.0)
        if open_s > max(_STUCK_AFTER_S, _STUCK_FACTOR * longest_s.get(status.phase, 0.0)):
            return False
    return True
