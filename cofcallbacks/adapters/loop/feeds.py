"""Which loader each batch came from, and which of the batches that were fetched a forward pass takes."""

import copy
import weakref
from collections import deque

from torch import Tensor
from torch.utils.data import IterableDataset

from cofcallbacks.adapters.loop.inputs import Marks
from cofcallbacks.counting.batches import Aside, BatchCounter, Source
from cofcallbacks.counting.samples import SampleCounter
from cofcallbacks.counting.texts import Conventions

_SETTINGS = ("batch_size", "num_workers", "pin_memory", "persistent_workers", "prefetch_factor")
# A loop may fetch all of a step's micro-batches first.
_PENDING_MOST = 1024


def _settings(loader: object) -> dict[str, object]:
    found = {name: getattr(loader, name, None) for name in _SETTINGS}
    found["batch_size"] = found["batch_size"] or getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    return found | {"iterable_dataset": isinstance(getattr(loader, "dataset", None), IterableDataset)}


class Feed:
    """One loader. It holds the counts of its batches, never a batch or the loader."""

    def __init__(self, loader: object) -> None:
        """`loader` is None for an iterator that was made before we listened."""
        self._loader = None if loader is None else weakref.ref(loader)
        self.settings: dict[str, object] = {}
        # Read now: a loader that is made in the `for` statement is freed before its first batch.
        self._samples = SampleCounter(loader)
        self._by_collator = Conventions().with_collator(getattr(loader, "collate_fn", None))
        self.iterator: weakref.ref[object] | None = None
        # The pass through the same loader that was under way when this one began.
        self.beside: Feed | None = None
        self.pending: deque[tuple[Aside, Marks]] = deque(maxlen=_PENDING_MOST)
        # Whether a batch of it has led to a backward pass: ever, and in this pass through it.
        self.trains = self.pass_trains = False
        self.validates = self.is_exhausted = False
        # At its last fetch.
        self.was_without_gradients = False
        # Its batch was pending when another loader's pass began, as after a look at the test data.
        self.is_stale = False
        # The last forward pass for which it had a batch ready.
        self.offered_at = -2
        self._source: tuple[Conventions, Source] | None = None

    @property
    def loader(self) -> object:
        return self._loader and self._loader()

    @property
    def is_under_way(self) -> bool:
        """The loop trains on a pass through it, and may go on with that."""
        return self.pass_trains and not self.is_exhausted and self.has_iterator

    @property
    def has_iterator(self) -> bool:
        return self.iterator is not None and self.iterator() is not None

    def take_over(self) -> None:
        """Where the pass beside it has gone, and this is no validation, it is the next epoch."""
        if self.beside and not (self.beside.has_iterator or self.validates):
            self.trains, self.beside = True, None

    def add(self, batch: object, counter: BatchCounter, known: Conventions) -> None:
        if self._source is None or self._source[0] != known:  # The model is known only once it has run.
            self._source = known, (copy.copy(self._samples), known.overruled_by(self._by_collator))
        self.pending.append((counter.count_aside(batch, self._source[1]), Marks(batch)))
        self.is_stale = False

    def take(self, inputs: list[Tensor]) -> Aside | None:
        """Of several, the older ones were fetched ahead or were skipped. None where nothing tells which."""
        pending = self.pending
        if len(pending) > 1:
            places = [place for place, (_, marks) in enumerate(pending) if marks.is_among(inputs)][-1:]
            places = places or [place for place, (_, marks) in enumerate(pending) if marks.is_like(inputs)]
            if not places and len({marks.elements for _, marks in pending}) > 1:
                pending.popleft()
                return None
            for _ in range(places[0] if places else 0):
                pending.popleft()
        return pending.popleft()[0]


class Feeds:
    def __init__(self) -> None:
        # By id, since a loader need not be hashable.
        self._by_loader: dict[int, Feed] = {}
        self._by_iterator: weakref.WeakKeyDictionary[object, Feed] = weakref.WeakKeyDictionary()
        # Those that have batches pending.
        self.waiting: dict[Feed, None] = {}
        self._takes = 0
        self._together: list[Feed] = []

    def begin_pass(self, loader: object) -> Feed:
        """A batch that is still pending from a finished pass was only looked at."""
        last = self._by_loader.get(id(loader))
        last = (last.beside or last) if last and last.loader is loader else None
        if last and not last.is_under_way:
            feed = last
        else:  # A loop may evaluate on its training loader in the middle of an epoch. That counts as another loader.
            feed = Feed(loader)
            feed.beside = last
        if last is None:
            self._by_loader = {key: other for key, other in self._by_loader.items() if other.loader is not None}
        self._by_loader[id(loader)] = feed
        feed.settings, feed.pass_trains, feed.is_exhausted = _settings(loader), False, False
        feed.validates = feed.validates and not feed.trains
        self.drop(feed)
        for other in self.waiting:
            other.is_stale = not other.trains
        return feed

    def add_iterator(self, iterator: object, feed: Feed) -> None:
        if (last := self._by_iterator.get(iterator)) is not None:  # With persistent workers, a loader has only one.
            last.iterator = None
        self._by_iterator[iterator], feed.iterator = feed, weakref.ref(iterator)

    def of(self, iterator: object) -> Feed:
        if (feed := self._by_iterator.get(iterator)) is None:
            self.add_iterator(iterator, feed := Feed(None))
        feed.take_over()
        return feed

    def drop(self, feed: Feed) -> None:
        feed.pending.clear()
        self.waiting.pop(feed, None)

    def has_training_batch(self) -> bool:
        return any(feed.pass_trains for feed in self.waiting)

    def take(self, inputs: list[Tensor]) -> list[tuple[Feed, Aside | None]]:
        """A batch of each loader that the forward pass with these inputs trains on."""
        if not self.waiting:
            return []
        self._takes += 1
        chosen = self._trained_on(inputs) if len(self.waiting) > 1 else list(self.waiting)
        taken = [(feed, feed.take(inputs)) for feed in chosen]
        for feed in list(self.waiting):
            feed.offered_at = self._takes
            if feed not in chosen or not feed.pending:
                self.drop(feed)
        # itertools.cycle goes on with the batches of a loader that has ended, and we see none of them.
        ended = [feed for feed in self._together if feed.is_exhausted and feed not in chosen]
        self._together = [*chosen, *ended] if any(feed in self._together for feed in chosen) or not ended else chosen
        return [*taken, *((feed, None) for feed in ended if feed in self._together)]

    def _trained_on(self, inputs: list[Tensor]) -> list[Feed]:
        """A new loader beside the known ones counts once the model gets its batch, or once it comes twice running."""
        for feed in self.waiting:
            feed.take_over()
        # The batch at which the loop broke off an epoch was never trained on.
        left = [feed for feed in self.waiting if feed.pass_trains and not (feed.is_exhausted or feed.has_iterator)]
        fresh = [feed for feed in self.waiting if not (feed.validates or feed in left)]
        shown = [
            feed
            for feed in fresh
            if feed.trains or feed.offered_at == self._takes - 1 or feed.pending[-1][1].is_among(inputs)
        ]
        if any(feed.trains for feed in shown):
            return shown
        return [feed for feed in fresh if feed in shown or not feed.is_stale] or fresh or list(self.waiting)[-1:]
