"""With several optimizers, a step ends when each has had its turn, or when the next batch is fetched."""

import weakref
from collections.abc import Callable, Iterable

from torch.nn import Module


def _weights(optimizer: object) -> frozenset[int]:
    return frozenset(id(weights) for group in getattr(optimizer, "param_groups", ()) for weights in group["params"])


class Rounds:
    def __init__(self, called: Callable[[], Iterable[Module]]) -> None:
        self._called = called
        # Each optimizer with the ids of its weights. A wrapper has those of the optimizer inside it.
        self._known: weakref.WeakKeyDictionary[object, frozenset[int]] = weakref.WeakKeyDictionary()
        self._expected: set[frozenset[int]] = set()
        self._used: weakref.WeakKeyDictionary[object, None] = weakref.WeakKeyDictionary()
        self.names: dict[str, None] = {}
        self.updated: list[frozenset[int]] = []

    @property
    def optimizers(self) -> list[object]:
        return list(self._used)

    def know(self, optimizers: Iterable[object]) -> None:
        self._known.update({optimizer: _weights(optimizer) for optimizer in optimizers})

    def use(self, optimizers: Iterable[object]) -> None:
        for optimizer in optimizers:
            self._used[optimizer] = self.names[type(optimizer).__name__] = None

    def has_had_its_turn(self, optimizer: object) -> bool:
        return self._known.get(optimizer) in self.updated

    def add(self, optimizer: object) -> bool:
        """Whether this update ends the step."""
        if not self.names:  # An optimizer of a model that has not run is left over from something else.
            running = {id(weights) for model in self._called() for weights in model.parameters()}
            self._expected = {weights for weights in self._known.values() if not weights.isdisjoint(running)}
        if (weights := self._known.get(optimizer)) is None:
            weights = self._known[optimizer] = _weights(optimizer)
            if not self.updated:  # A new stage of the training, such as the next fold.
                self._expected = set()
        self.use([optimizer])
        if weights in self.updated:  # Those that were waited for have stopped.
            self._expected = set(self.updated)
        self._expected.add(weights)
        self.updated.append(weights)
        return all(any(not each.isdisjoint(done) or each == done for done in self.updated) for each in self._expected)
