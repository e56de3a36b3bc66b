"""Gives each step the counts of the batches that it trained on, and what the script itself counts and logs."""

from collections.abc import Mapping
from functools import partial
from typing import SupportsInt

from torch import Tensor

from cofcallbacks.adapters.loop.feeds import Feed, Feeds
from cofcallbacks.counting.batches import Aside
from cofcallbacks.recording.recording import Recording

_NO_BATCH = "no batch came from a DataLoader; call count({}=...) on the object that cofrecord() gives"


class Tally:
    def __init__(self, recording: Recording, feeds: Feeds) -> None:
        self._recording, self._feeds = recording, feeds
        # A batch counts only once a backward pass has followed.
        self._taken: list[list[tuple[Feed, Aside]]] = []
        self._backwards = 0
        # A script that counts before its first update counts each step ahead of it.
        self._counts_ahead: bool | None = None
        self._ahead: list[tuple[str, SupportsInt | None]] = []
        self._unread_metrics: dict[str, object] = {}

    def take(self) -> None:
        if taken := self._feeds.take():
            self._taken.append(taken)

    def has_taken_from(self, feed: Feed) -> bool:
        return any(source is feed for taken in self._taken for source, _ in taken)

    def drop_taken(self) -> None:
        self._taken.clear()

    def confirm(self, is_new_backward: bool) -> None:
        recording = self._recording
        self._backwards += is_new_backward
        for taken in self._taken:
            for feed, aside in taken:
                if not feed.trains:
                    recording.record.add_settings(feed.settings())
                feed.trains = feed.pass_trains = True
                feed.validates = False
                recording.timeline.add_batch(*recording.counter.take(aside), is_new=aside is taken[0][1])
        self._taken.clear()

    def end_step(self) -> None:
        recording, backwards, self._backwards = self._recording, self._backwards, 0
        if (step := recording.timeline.step) is None:
            return
        if not step.micro_batches:
            step.micro_batches, step.samples, step.tokens, step.padded_tokens = max(1, backwards), None, None, None
            for name in ("samples", "tokens"):
                recording.counter.why_uncounted.setdefault(name, _NO_BATCH.format(name))
        step.given += tuple(self._ahead)
        self._ahead, self._counts_ahead = [], bool(self._counts_ahead)

    def count(self, counts: Mapping[str, SupportsInt]) -> None:
        step, counter = self._recording.timeline.step, self._recording.counter
        given = [(name, counter.read(name, count)) for name, count in counts.items()]
        if self._counts_ahead is None:
            self._counts_ahead = True
        if step is None or not step.complete or self._counts_ahead:
            self._ahead += given
        else:
            step.given += tuple(given)

    def log(self, metrics: Mapping[str, object]) -> None:
        for name, value in metrics.items():
            if isinstance(value, Tensor) and not value.is_cpu:
                self._unread_metrics[name] = value = value.detach()
                if (copy := self._recording.job.device.read_later(value)) is not None:
                    self._recording.timeline.entry.on_settled += (partial(self._keep, name, copy),)
            else:
                self._unread_metrics.pop(name, None)
                self._keep(name, value.detach() if isinstance(value, Tensor) else value)

    def read_last_metrics(self) -> None:
        """Waits for the device, so it is for the end."""
        self._recording.record.add_metrics(self._unread_metrics)

    def _keep(self, name: str, value: object, has_arrived: bool = True) -> None:
        if has_arrived:
            number = float(value)  # type: ignore[arg-type]
            self._recording.record.status.metrics[name] = self._recording.curves.window.latest[name] = number
