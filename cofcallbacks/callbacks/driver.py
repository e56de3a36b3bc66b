"""What the two trainers' adapters share: guarding our code, and ending a recording."""

import shlex
from collections.abc import Callable
from typing import Any

from cofcallbacks import stderr
from cofcallbacks.errors import describe, give_up
from cofcallbacks.patching import Patches
from cofcallbacks.recording.recording import Recorder
from cofcallbacks.store.writer import Place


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
        recorder, place = self.recorder, self.recorder.place
        # Lightning's tuner calls fit() and leaves before any step.
        did_nothing = recorder.job.stage == "fit" and "trained" not in recorder.facts
        if recorder.job.rank != 0 or place is None or did_nothing or recorder.calls > 1:
            return
        try:
            # Made here, where the disk has just answered: a thread that is inside DuckDB at exit aborts the process.
            stderr.say(_ending(recorder, place))
        except Exception as error:
            give_up("the closing table", error)


def _ending(recorder: Recorder, place: Place) -> str:
    if recorder.job.stage != "fit":  # One line, and no analysis: scripts evaluate and predict often.
        command = f"cof read {shlex.quote(str(place.record))} --segment {place.segment}"
        return f"cofcallbacks: {recorder.job.stage} took {recorder.timeline.elapsed_s:.2f} s. Details: {command}\n"
    from cofcallbacks.report.ending import ending  # pandas and DuckDB load only now.

    return ending(place.record, place.segment)


def plain_values(values: Any) -> dict[str, Any]:
    return {str(name): value for name, value in values.items() if isinstance(value, int | float | str)}


def numbers(metrics: Any) -> dict[str, float]:
    scalars = {name: value.item() if _is_scalar(value) else value for name, value in metrics.items()}
    return {str(name): value for name, value in scalars.items() if isinstance(value, int | float)}


def _is_scalar(value: Any) -> bool:
    return hasattr(value, "numel") and value.numel() == 1
