"""`cofrecord`: records a loop that has no trainer."""

from __future__ import annotations

import numbers
import os
from collections.abc import Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, SupportsFloat, SupportsInt

from cofcallbacks.callbacks.attach import Attacher, missing
from cofcallbacks.callbacks.base import CofCallback
from cofcallbacks.callbacks.provided import provided
from cofcallbacks.callbacks.public import CofEnergy, CofMem, CofTimer, check
from cofcallbacks.errors import CofError, is_disabled
from cofcallbacks.patching import Patches

if TYPE_CHECKING:
    from torch.nn import Module

    from cofcallbacks.adapters.loop.adapter import LoopAdapter
    from cofcallbacks.adapters.loop.watch import Watch
    from cofcallbacks.analysis.run import Run


class cofrecord:
    """Records the training loop inside the `with` block, and finds its steps by itself.

    Args:
        callbacks: What to measure. By default `CofTimer()`, `CofMem()` and `CofEnergy()`.
        folder: The record. By default `cof` in the writer's folder, or else `cof_runs/<time>`.
        writer: A TensorBoard SummaryWriter, which then gets the curves.
        model: The model that is trained. It tells the device from the start, and is needed only where the model is
            called inside a compiled function.
        total_steps: How many steps the loop is to take. With it, the time left is known.
        steps_done: After a resume, how many steps the checkpoint holds. Needed only where the optimizer keeps no count.
    """

    def __init__(
        self,
        callbacks: Sequence[CofCallback] | None = None,
        *,
        folder: str | os.PathLike[str] | None = None,
        writer: Any = None,
        model: Module | None = None,
        total_steps: int | None = None,
        steps_done: int | None = None,
    ) -> None:
        import torch

        are_ours = isinstance(callbacks, list | tuple) and all(isinstance(each, CofCallback) for each in callbacks)
        check("callbacks", callbacks, "a list of ours, such as [CofTimer(), CofMem()]", callbacks is None or are_ours)
        check("folder", folder, "a path", folder is None or isinstance(folder, str | os.PathLike))
        check("writer", writer, "a SummaryWriter", writer is None or hasattr(writer, "add_scalar"))
        check("model", model, "a torch.nn.Module", model is None or isinstance(model, torch.nn.Module))
        is_right = isinstance(total_steps, numbers.Integral) and not isinstance(total_steps, bool) and total_steps > 0
        check("total_steps", total_steps, "a whole number of 1 or more", total_steps is None or is_right)
        is_right = isinstance(steps_done, numbers.Integral) and not isinstance(steps_done, bool) and steps_done >= 0
        check("steps_done", steps_done, "a whole number of 0 or more", steps_done is None or is_right)
        self._callbacks = [CofTimer(), CofMem(), CofEnergy()] if callbacks is None else list(callbacks)
        if folder is None and (log_dir := getattr(writer, "log_dir", None)):
            folder = f"{log_dir}/cof"
        self._folder = None if folder is None else os.path.expanduser(folder)  # noqa: PTH111  (It may be a URL.)
        self._writer, self._model = writer, model
        self._settings: dict[str, object] = {"total_steps": total_steps and int(total_steps)}
        self._settings["steps_done"] = None if steps_done is None else int(steps_done)
        self._patches = Patches()
        self._watch: Watch | None = None
        self._is_open = False

    def __enter__(self) -> cofrecord:
        if self._is_open:
            raise CofError("This cofrecord() is under way already. Make a new one for each `with` block.")
        self._is_open = True
        if is_disabled():
            return self
        from cofcallbacks.adapters.loop.watch import Watch

        callbacks = [*self._callbacks, *missing(provided(), self._callbacks)]
        watch = self._watch = Watch(lambda: callbacks, None, self._folder, self._writer, self._settings)
        watch.begin()
        watch.guard(watch.listener.start_with, self._model)
        self._model = None
        Attacher(lambda: callbacks, self._patches)
        for callback in callbacks:
            self._patches.put(callback, "is_in_a_loop", True)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._is_open = False
        self._patches.undo()
        if (watch := self._watch) is None:
            return
        from cofcallbacks.adapters.closing import print_table

        was_recording = watch.recording is not None and watch.recording.active
        watch.end(error)
        if was_recording and watch.recording and watch.recording.record.status.status == "completed":
            print_table(watch.recording)

    def count(self, *, samples: SupportsInt | None = None, tokens: SupportsInt | None = None) -> None:
        """Add this rank's samples or tokens to the step, in place of what its loader's batches show.

        Call it at the same place in each step, before or after the update. A tensor on a GPU is not waited for.
        """
        given = {name: count for name, count in (("samples", samples), ("tokens", tokens)) if count is not None}
        for name, count in given.items():
            check(name, count, "a number or a tensor of one element", _is_one_number(count))
        if self._watch and (adapter := self._adapter()):
            self._watch.guard(adapter.tally.count, given, adapter.steps.is_passing or adapter.steps.has_backward)

    def log(self, **metrics: SupportsFloat) -> None:
        """Keep the latest value of each for the summary, a sweep and the curves. A GPU's is not waited for."""
        for name, value in metrics.items():
            check(name, value, "a number or a tensor of one element", _is_one_number(value))
        if self._watch and (adapter := self._adapter()):
            self._watch.guard(adapter.tally.log, metrics)

    @property
    def run(self) -> Run | None:
        """The record, as `load_run` gives it. None where nothing was written, as under COF_DISABLE=1."""
        recording = (self._watch.trainers_recording or self._watch.recording) if self._watch else None
        if recording and recording.active:
            recording.open()
        if recording is None or (place := recording.record.writer.place) is None:
            return None
        from cofcallbacks.analysis.run import Run

        return Run(place.record, place.segment)

    def _adapter(self) -> LoopAdapter | None:
        watch = self._watch
        if watch is None or not watch.is_listening:
            return None
        watch.catch_up()
        return watch.listener.adapter


def _is_one_number(value: object) -> bool:
    shape = getattr(value, "shape", None)
    return isinstance(value, numbers.Real) if shape is None else all(length == 1 for length in shape)
