"""Under DeepSpeed's Ulysses a rank is given only a slice of each sequence, so the batches are counted before that.

Each rank of a group loads a batch, and the group then works through all of them together. So each of those
micro-batches counts as this rank's own batch, as if the group shared it. Over the group and a round, the sum is exact.
"""

from collections import deque
from typing import Any

from cofcallbacks.adapters.hf import private
from cofcallbacks.patching import Method, Patches


class WholeBatches:
    def __init__(self, loader: Any, patches: Patches) -> None:
        self._loader = loader
        self._latest: object = None
        self._fetched: deque[object] = deque()
        patches.wrap(loader, private.ULYSSES_REFILL, self._refill)

    def note_fetch(self) -> None:
        self._fetched.append(self._latest)

    def take(self) -> object:
        """For the oldest micro-batch that was fetched and is not yet computed."""
        return self._fetched.popleft() if self._fetched else self._latest

    def _refill(self, refill: Method) -> object:
        source = getattr(self._loader, private.ULYSSES_SOURCE)
        watched = map(self._keep, source)
        setattr(self._loader, private.ULYSSES_SOURCE, watched)
        try:
            return refill()
        finally:
            if getattr(self._loader, private.ULYSSES_SOURCE) is watched:  # An epoch's end puts a new one there.
                setattr(self._loader, private.ULYSSES_SOURCE, source)

    def _keep(self, batch: object) -> object:
        self._latest = batch
        return batch
