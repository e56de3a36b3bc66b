"""`ReplayEnergyMonitor`: a log's windows again, without hardware and without waiting."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from cofcallbacks.energy_windows.log import Measurement, read_log
from cofcallbacks.energy_windows.open_windows import OpenWindows
from cofcallbacks.errors import InputError
from cofcallbacks.store.cells import defuse


class ReplayEnergyMonitor:
    """Stands in for `EnergyMonitor`. Each `end_window` returns the log's next row.

    Args:
        gpu_indices: The GPUs to give; by default those in the log's header.
        approx_instant_energy: Accepted as in Zeus. The log's figures are replayed as they are.
        log_file: A log from `EnergyMonitor` or from Zeus.
        ignore_sync_execution: Do not wait for CUDA, whatever `sync_execution` says.
        match_window_name: Raise where a window's name is not the one in the log.
    """

    def __init__(
        self,
        gpu_indices: Sequence[int] | None = None,
        approx_instant_energy: bool = False,
        log_file: str | os.PathLike[str] | None = None,
        ignore_sync_execution: bool = False,
        match_window_name: bool = True,
    ) -> None:
        if log_file is None:
            raise InputError("log_file is needed: the log to replay.")
        self._log = read_log(Path(log_file))
        self.gpu_indices = self._log.gpu_indices if gpu_indices is None else list(gpu_indices)
        if not set(self.gpu_indices) <= set(self._log.gpu_indices):
            raise InputError(f"{log_file} has the GPUs {self._log.gpu_indices}, not {self.gpu_indices}.")
        self._rows = iter(self._log.rows)
        self._syncs = not ignore_sync_execution
        self._match_window_name = match_window_name
        self._windows: OpenWindows[None] = OpenWindows()

    def begin_window(self, key: str, sync_execution: bool = True) -> None:
        self._windows.open(key, None)
        self._sync(sync_execution)

    def end_window(self, key: str, sync_execution: bool = True, cancel: bool = False) -> Measurement:
        self._windows.close(key)
        self._sync(sync_execution)
        if cancel:
            return Measurement(0.0, dict.fromkeys(self.gpu_indices, 0.0))
        log, line = self._log, next(self._rows, None)
        if line is None:
            raise RuntimeError(f"{log.path} has no row left for the window {key!r}.")
        place = f"{log.path}, line {line.number}"
        if len(line.cells) != len(log.columns):
            raise RuntimeError(f"{place} has {len(line.cells)} cells, and the header has {len(log.columns)}.")
        name = line.cells[log.columns.index("window_name")].strip()
        if self._match_window_name and name not in (key.strip(), defuse(key).strip()):
            raise RuntimeError(f"{place} is the window {name!r}, not {key!r}. match_window_name=False ignores names.")
        time_s = log.number(line, "elapsed_time")
        if time_s is None:
            raise RuntimeError(f"{place} has no elapsed_time.")
        return Measurement(time_s, {index: log.number(line, f"gpu{index}_energy") for index in self.gpu_indices})

    def close(self) -> None:
        """Nothing to stop. It is here so that code written for `EnergyMonitor` runs unchanged."""

    def _sync(self, wanted: bool) -> None:
        if not (wanted and self._syncs and "torch" in sys.modules):
            return
        from cofcallbacks.devices.choice import VENDORS

        for vendor in VENDORS:
            if (index := vendor.current()) is not None:
                vendor.wait_for([index])
