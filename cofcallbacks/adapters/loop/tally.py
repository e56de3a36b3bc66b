"""Gives each step the counts of the batches that it trained on, and what the script itself counts and logs."""

from collections.abc import Mapping
from functools import partial
from typing import SupportsInt

from torch import Tensor

from cofcallbacks.adapters.loop.feeds import Feed, Feeds
from cofcallbacks.counting.batches import Aside
from cofcallbacks.recording.entry import Entry
from cofcallbacks.recording.recording import Recording

_COUNT = "call count({}=...) on the object that cofrecord() gives"
_NO_BATCH = "a step took no new batch from a DataLoader"
_WHICH_BATCH = "it is not known which batches a step took"


class Tally:
    def __init__(self, recording: Recording, feeds: Feeds) -> None:
        self._recording, self._feeds = recording, feeds
        # A batch counts only once a backward pass has followed.
        self._taken: list[list[tuple[Feed, Aside | None]]] = []
        self._backwards = 0
        # A script that counts before its first forward pass counts each step ahead of it.
        self._counts_ahead: bool | None = None
        self._ahead: list[tuple[str, SupportsInt | None]] = []
        self._counted: set[str] = set()
        self._unread_metrics: dict[str, object] = {}

    @property
    def has_batch(self) -> bool:
        return bool(self._taken)

    def take(self, inputs: list[Tensor]) -> None:
        if taken := self._feeds.take(inputs):
            self._taken.append(taken)

    def has_taken_from(self, feed: Feed) -> bool:
        return any(source is feed for taken in self._taken for source, _ in taken)

    def drop_taken(self) -> None:
        self._taken.clear()

    def confirm(self, is_new_backward: bool) -> None:
        recording = self._recording
        self._backwards += is_new_backward
        self._counts_ahead = bool(self._counts_ahead)
        for taken in self._taken:
            for place, (feed, aside) in enumerate(taken):
                if not feed.trains:
                    recording.record.add_settings(feed.settings)
                feed.trains = feed.pass_trains = True
                feed.validates = False
                if aside is None:
                    self._note_uncounted(_WHICH_BATCH)
                counted = recording.counter.take(aside) if aside else ((None, None, None), False)
                recording.timeline.add_batch(*counted, is_new=not place)
        self._taken.clear()

    def end_step(self, step: Entry) -> None:
        backwards, self._backwards = self._backwards, 0
        if not step.micro_batches and not step.earlier:
            step.micro_batches, step.samples, step.tokens, step.padded_tokens = max(1, backwards), None, None, None
            self._note_uncounted(_NO_BATCH)
        # Where the script counts only some steps, the loader's counts of the others may be of the same samples.
        for name in self._counted:
            setattr(step, name, None)
            self._recording.counter.why_uncounted.setdefault(name, f"count({name}=...) was not called in every step")
        step.given += tuple(self._ahead)
        self._ahead = []

    def count(self, counts: Mapping[str, SupportsInt], is_within_a_step: bool) -> None:
        line, counter = self._recording.timeline, self._recording.counter
        given = [(name, counter.read(name, count)) for name, count in counts.items()]
        self._counted.update(counts)
        if self._counts_ahead is None:
            self._counts_ahead = not is_within_a_step
        last = line.step if line.step and line.step.complete else line.held_back
        if is_within_a_step or self._counts_ahead or last is None:
            self._ahead += given
        else:
            last.given += tuple(given)

    def log(self, metrics: Mapping[str, object]) -> None:
        for name, value in metrics.items():
            if isinstance(value, Tensor) and not value.is_cpu:
                self._unread_metrics[name] = value = value.detach()
                if (copy := self._recording.job.device.read_later(value)) is not None:
                    self._recording.timeline.entry.on_settled += (partial(self._keep, name, copy),)
            else:
                self._unread_metrics.pop(name, None)
                self._keep(name, value)

    def read_last_metrics(self) -> None:
        """Waits for the device, so it is for the end."""
        self._recording.record.add_metrics(self._unread_metrics)
        self._unread_metrics = {}

    def _note_uncounted(self, why: str) -> None:
        for name in ("samples", "tokens"):
            self._recording.counter.why_uncounted.setdefault(name, f"{why}; {_COUNT.format(name)}")

    def _keep(self, name: str, value: object, has_arrived: bool = True) -> None:
        if has_arrived:
            number = float(getattr(value, "item", lambda: value)())  # type: ignore[arg-type]
            self._recording.record.status.metrics[name] = self._recording.curves.window.latest[name] = number
