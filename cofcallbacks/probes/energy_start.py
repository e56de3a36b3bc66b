"""The energy between the start of a time line and a rank's first reading, from the readings of `cof run`."""

import os
import time
from pathlib import Path

from cofcallbacks.devices.energy_history import VARIABLE, History, history_file
from cofcallbacks.devices.meter import window_row
from cofcallbacks.devices.sensor import POLL_INTERVAL_S, Sensor
from cofcallbacks.schema.tables import EnergyRow

# The launcher's next reading is due by then, unless it is gone.
_LAUNCHER_LAG_MOST_S = 5 * POLL_INTERVAL_S
# As much as a summary overlooks in any run.
_UNSEEN_MOST_S = 0.25


def launchers_rows(sensor: Sensor, start_s: float, end_s: float) -> tuple[list[EnergyRow], str | None]:
    """With the reason, if they leave part of the stretch out. Times are `perf_counter`'s."""
    if not (folder := os.environ.get(VARIABLE)):
        return [], None
    file = history_file(Path(folder), sensor.device)
    while (history := History.read(file)).readings and history.readings[-1].time_s < end_s:
        if time.perf_counter() > end_s + _LAUNCHER_LAG_MOST_S:
            break
        time.sleep(POLL_INTERVAL_S / 5)
    epoch_offset_s = time.time() - time.perf_counter()
    rows = [window_row(sensor, first, last, epoch_offset_s, {}) for first, last in history.windows(start_s, end_s)]
    unseen_s = end_s - start_s - sum(row.duration_s for row in rows)
    reason = f"`cof run` has no reading of it, on this host, for {unseen_s:.1f} s of the start-up"
    return rows, reason if unseen_s > _UNSEEN_MOST_S else None
