"""Which loader each batch came from, and which batches have yet to be trained on."""

import weakref
from collections import deque

from torch.utils.data import IterableDataset

from cofcallbacks.counting.batches import Aside, BatchCounter, Source
from cofcallbacks.counting.texts import Conventions

_SETTINGS = ("batch_size", "num_workers", "pin_memory", "persistent_workers", "prefetch_factor")
# A loop may fetch all of a step's micro-batches first.
_PENDING_MOST = 1024


class Feed:
    """One loader. It holds the counts of its batches, never a batch or the loader."""

    def __init__(self, loader: object) -> None:
        """`loader` is None for an iterator that was made before we listened."""
        self._loader = None if loader is None else weakref.ref(loader)
        self.iterator: weakref.ref[object] | None = None
        self.pending: deque[Aside] = deque(maxlen=_PENDING_MOST)
        # Whether a batch of it has led to a backward pass: ever, and in this pass through it.
        self.trains = self.pass_trains = False
        self.validates = False
        self._source: tuple[Conventions, Source] | None = None

    @property
    def loader(self) -> object:
        return self._loader and self._loader()

    def settings(self) -> dict[str, object]:
        loader = self.loader
        if loader is None:
            return {}
        found = {name: getattr(loader, name, None) for name in _SETTINGS}
        found["batch_size"] = found["batch_size"] or getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
        return found | {"iterable_dataset": isinstance(getattr(loader, "dataset", None), IterableDataset)}

    def count(self, batch: object, counter: BatchCounter, known: Conventions) -> None:
        if self._source is None or self._source[0] != known:  # The model is known only once it has run.
            self._source = known, counter.source_for(self.loader, known)
        self.pending.append(counter.count_aside(batch, self._source[1]))


class Feeds:
    def __init__(self) -> None:
        self._by_loader: weakref.WeakKeyDictionary[object, Feed] = weakref.WeakKeyDictionary()
        self._by_iterator: weakref.WeakKeyDictionary[object, Feed] = weakref.WeakKeyDictionary()
        # Those that may have batches pending.
        self.waiting: dict[Feed, None] = {}

    def begin_pass(self, loader: object) -> Feed:
        """A batch that is still pending from a finished pass was only looked at."""
        feed = self._by_loader.get(loader) or self._by_loader.setdefault(loader, Feed(loader))
        feed.pass_trains, feed.validates = False, feed.validates and not feed.trains
        for other in list(self.waiting):
            if other is feed or (other.iterator is not None and other.iterator() is None and not other.trains):
                self.drop(other)
        return feed

    def add_iterator(self, iterator: object, feed: Feed) -> None:
        self._by_iterator[iterator], feed.iterator = feed, weakref.ref(iterator)

    def of(self, iterator: object) -> Feed:
        if (feed := self._by_iterator.get(iterator)) is None:
            self.add_iterator(iterator, feed := Feed(None))
        return feed

    def drop(self, feed: Feed) -> None:
        feed.pending.clear()
        self.waiting.pop(feed, None)

    def has_training_batch(self) -> bool:
        return any(feed.pass_trains for feed in self.waiting)

    def take(self) -> list[tuple[Feed, Aside]]:
        """The oldest batch of each loader, as a forward pass begins. A loop that fetches ahead has more."""
        taken = [(feed, feed.pending.popleft()) for feed in self.waiting if not feed.validates]
        # One that passed for a validation's counts only where there is no other.
        taken = taken or [(feed, feed.pending.pop()) for feed in self.waiting]
        for feed in list(self.waiting):
            if feed.validates or not feed.pending:
                self.drop(feed)
        return taken
