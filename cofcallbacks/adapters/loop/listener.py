"""Passes a loop's events on to its adapter, and starts the recording when the first of them shows what to record.

Until the first backward pass the recording is tentative: nothing is written, since a trainer may still take over, and
the script may still move to a GPU or join a process group.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch.jit import is_tracing  # type: ignore[attr-defined]
from torch.nn import Module
from torch.utils.data import get_worker_info

from cofcallbacks.adapters.loop import job as loop_job
from cofcallbacks.adapters.loop import private
from cofcallbacks.adapters.loop.adapter import LoopAdapter
from cofcallbacks.adapters.loop.extent import Extent
from cofcallbacks.adapters.loop.feeds import Feed, Feeds
from cofcallbacks.adapters.loop.hooks import End
from cofcallbacks.adapters.loop.models import Models
from cofcallbacks.adapters.loop.targets import Event
from cofcallbacks.counting.tensors import tensors_in
from cofcallbacks.recording.job import Plan
from cofcallbacks.recording.recording import Recording
from cofcallbacks.recording.resume import note_load
from cofcallbacks.recording.start import Source, probes_of
from cofcallbacks.schema import SPAN_PHASES

# A script that only runs a model gets its record after this long, so that a kill leaves one.
_TENTATIVE_S = 10.0
_LOADING = ("iterate", "fetch")


class Listener:
    def __init__(
        self,
        sources: Callable[[], Sequence[Source]],
        folder: str,
        writer: object,
        settings: dict[str, object],
        started_s: float | None,
    ) -> None:
        """`started_s`: since when, by perf_counter, the time belongs to the recording. None: since it started."""
        self.recording: Recording | None = None
        self.adapter: LoopAdapter | None = None
        self._sources, self._folder, self._writer, self._settings = sources, folder, writer, settings
        self._started_s = started_s
        self._feeds, self.models = Feeds(), Models()
        self._place: tuple[torch.device, tuple[int, int]] | None = None
        self._tentative_until_s = 0.0
        self.is_training = False
        self._extent = Extent(is_marked=not settings.get("automatic"))

    def start(self, model: Module | None, anew: bool = False) -> None:
        """Also again, where the model's device or the ranks are not those of a recording that has not trained."""
        place = loop_job.device_of(model), loop_job.rank_and_ranks()
        if place == self._place and not anew:
            return
        self.stop()
        self._place, now_s = place, time.perf_counter()
        self._started_s = self._started_s or now_s
        self._tentative_until_s = now_s + _TENTATIVE_S
        job = loop_job.describe_job(place[0], self._folder, self._writer, self.models)
        total_steps = self._settings.get("total_steps")
        job.settings, job.plan = self._settings, Plan(total_steps if isinstance(total_steps, int) else None)
        job.is_training = self._extent.holds
        probes = probes_of(self._sources(), job)
        recording = Recording(job, probes, earlier_s=now_s - self._started_s, is_tentative=True)
        adapter = LoopAdapter(recording, self._feeds, self.models)
        line = recording.timeline
        job.axis = lambda: line.steps_done
        job.model_flops = lambda: loop_job.model_flops(self.models, adapter.steps.passes.why_not_one_pass)
        self.recording, self.adapter = recording, adapter

    def start_with(self, model: Module | None) -> None:
        """The script names its model, whose calls may never be seen."""
        if model is not None and (role := self.models.role_of(model)):
            role.is_trained = role.is_in_steps = True
        self.start(model)

    def stop(self) -> None:
        """For another recording to take its place."""
        if self.recording and self.recording.record.was_opened:
            self.close(None)
            self._started_s = None
        elif self.recording:
            self.recording.discard()
        self.recording = self.adapter = None

    def close(self, error: BaseException | None) -> None:
        recording, adapter = self.recording, self.adapter
        if recording and adapter and recording.active:
            if error is None:
                recording.guard(adapter.close)
                recording.guard(adapter.tally.read_last_metrics)
            names = {"model": self.models.names(), "optimizer": ", ".join(self.models.optimizer_names) or None}
            recording.record.add_settings(names)
            recording.close(error)

    def hear(self, event: Event, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        if event == "load":
            if args and not self.is_training:
                note_load(*args[:2])
            return None
        if not self.is_training:
            self._prepare(event, args, kwargs)
        if event == "iterate":
            return self._iterate(args[0])
        if (adapter := self._listening()) is None:
            return None
        match event:
            case "call":
                return adapter.call(args[0], args[1:], kwargs)
            case "fetch":
                return adapter.fetches.fetch(self._feeds.of(args[0]))
            case "backward":
                return adapter.backward(private.is_training_backward(kwargs), next(iter(tensors_in(args[:1])), None))
            case "engine_backward":
                return adapter.backward(True, args[1] if len(args) > 1 else kwargs.get("loss"))
            case "update":
                adapter.update(args[0], _has_closure(args, kwargs))
            case "scale":
                adapter.unscaled_loss = args[1] if len(args) > 1 else kwargs.get("outputs")
            case "clip":
                return adapter.clip()
            case "clipping":
                adapter.clip()  # Its end is not seen. The update follows.
            case "scaled_update":
                return adapter.scaled_update(args[1] if len(args) > 1 else kwargs["optimizer"])
            case "engine_update":
                return adapter.engine_update(args[0])
            case "generate":
                return adapter.generate(args, kwargs)
            case "checkpoint":
                return adapter.checkpoint(args)
        return None

    def _listening(self) -> LoopAdapter | None:
        """Nobody, within a validation or a checkpoint that the script has named itself."""
        holds = self.recording.timeline.holds if self.recording else ()
        return None if holds and any(hold.phase in SPAN_PHASES for hold in holds) else self.adapter

    def _iterate(self, loader: object) -> End:
        feed, adapter = self._feeds.begin_pass(loader), self._listening()
        return partial(self._iterated, feed, adapter.fetches.iterate(feed) if adapter else None)

    def _iterated(self, feed: Feed, end: End | None, iterator: object, error: BaseException | None) -> None:
        if error is None:
            self._feeds.add_iterator(iterator, feed)
        if end:
            end(iterator, error)

    def _prepare(self, event: Event, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if get_worker_info() or is_tracing() or torch.compiler.is_compiling():
            return
        if event in ("call", "generate") and self.models.role_of(args[0]):
            self.start(args[0])
        elif event in ("backward", "engine_backward"):
            self.start(next(iter(self.models.called()), None))
        elif self.recording is None and (event in _LOADING or (event == "update" and _has_closure(args, kwargs))):
            self.start(None)
        if (recording := self.recording) is None or self._listening() is None:
            return
        trains = event == "engine_backward" or (event == "backward" and private.is_training_backward(kwargs))
        if trains or (event in ("update", "scaled_update") and self.adapter and self.adapter.steps.has_worked):
            self.is_training = True
            recording.begin_training(0)
            recording.resume.begin_loop(cast("int | None", self._settings.get("steps_done")))
            with recording.own_phase():
                self._extent.note_training()
                recording.record.add_settings(loop_job.find_the_rest(recording.job, self.models))
                recording.open()
        elif time.perf_counter() > self._tentative_until_s:
            recording.open()


def _has_closure(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(map(callable, (*args[1:2], kwargs.get("closure"))))
