"""Notices that layers were frozen or unfrozen, which changes the FLOPs of the backward pass by up to three times."""

from collections.abc import Callable

from torch.nn import Module

# A look walks the whole model, so the next one waits this many times as long as it took.
_PAUSE_PER_COST = 1000


def _trained(model: Module | None) -> list[bool]:
    return [weights.requires_grad for weights in model.parameters()] if isinstance(model, Module) else []


class FrozenWatch:
    """Holds no parameter: an abandoned model must be freed, and torch cannot swap a tensor with a weak reference."""

    def __init__(self, model: Module | None, now_s: Callable[[], float]) -> None:
        self._now_s = now_s
        self._trained = _trained(model)
        self._next_s = 0.0

    def has_changed(self, model: Module | None, last_chance: bool) -> bool:
        start_s = self._now_s()
        if model is None or (start_s < self._next_s and not last_chance):
            return False
        trained = _trained(model)
        self._next_s = start_s + _PAUSE_PER_COST * (self._now_s() - start_s)
        return any(trained) and trained != self._trained  # A model that is wholly frozen has ended its training.
