"""What the two trainers' adapters share: guarding our code, and ending a recording."""

import shlex
import sys
from collections.abc import Callable
from typing import Any

from cofcallbacks.errors import describe, give_up
from cofcallbacks.patching import Patches
from cofcallbacks.recording.recorder import Recorder


class Driver:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.timeline = recorder.timeline
        self.patches = Patches()
        self.active = True

    def attach(self) -> None:
        """Start to follow the trainer."""
        raise NotImplementedError

    def mark(self, call: Callable[..., None], *args: Any) -> None:
        if self.active:
            try:
                call(*args)
            except Exception as error:
                self.switch_off(error)

    def switch_off(self, error: Exception) -> None:
        """A fault of ours: close the record, say so once, and let the training go on."""
        if not self.active:
            return
        self.recorder.unmeasured["recording"] = f"switched off after {describe(error)}"
        try:
            self.close(status="unfinished")
        finally:
            give_up("recording", error)

    def close(self, error: BaseException | None = None, **how: Any) -> None:
        self.active = False
        self.patches.undo()
        try:
            self.recorder.finish(error, **how)
        except Exception as own_error:
            give_up("closing the record", own_error)

    def print_table(self) -> None:
        recorder = self.recorder
        # Lightning's tuner calls fit() and leaves before any step.
        did_nothing = recorder.job.stage == "fit" and "trained" not in recorder.facts
        if recorder.job.rank != 0 or not recorder.record or not recorder.record_is_whole or did_nothing:
            return
        try:
            if recorder.job.stage != "fit":
                # One line, and no analysis: scripts call evaluate() and predict() in loops.
                print(_one_line(recorder), file=sys.stderr)
                return
            from cofcallbacks.report.ending import print_ending  # pandas and DuckDB load only now.

            print_ending(recorder.record, recorder.segment)
        except Exception as error:
            give_up("the closing table", error)


def _one_line(recorder: Recorder) -> str:
    wall_s = recorder.timeline.last_s - recorder.timeline.started_s
    command = f"cof read {shlex.quote(str(recorder.record))} --segment {recorder.segment}"
    return f"cofcallbacks: {recorder.job.stage} took {wall_s:.2f} s. Details: {command}"


def plain_values(values: Any) -> dict[str, Any]:
    return {str(name): value for name, value in values.items() if isinstance(value, int | float | str)}


def numbers(metrics: Any) -> dict[str, float]:
    scalars = {name: value.item() if _is_scalar(value) else value for name, value in metrics.items()}
    return {str(name): value for name, value in scalars.items() if isinstance(value, int | float)}


def _is_scalar(value: Any) -> bool:
    return hasattr(value, "numel") and value.numel() == 1
