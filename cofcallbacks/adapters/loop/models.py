"""The models and the optimizers that a loop calls, and the part that each model plays."""

import weakref
from collections.abc import Iterable

from torch import Tensor
from torch.nn import Module

from cofcallbacks.adapters.loop.private import unwrapped

# A loop may make a new module for every batch.
_KNOWN_MOST = 1024


class Role:
    """Of one model, whichever wrapper it is called through. It is held weakly, and gets nothing of ours."""

    def __init__(self, called: Module, model: Module) -> None:
        self.called, self.model = weakref.ref(called), weakref.ref(model)
        self.name = type(model).__name__
        self.is_trained = self.trains_in_eval_mode = self.is_in_steps = self.rolls_out = False
        # Of its last call.
        self.had_gradients = self.was_in_eval_mode = self.got_one_sample = False
        # The last step in which it ran without learning, as a teacher or a frozen encoder does in every one.
        self.helped_step = -1
        # It passed for a validation. If it runs again once so many steps are done, it is a teacher that started late.
        self.helps_if_again = -1

    def note_call(self, has_gradients: bool, is_in_eval_mode: bool, inputs: list[Tensor]) -> None:
        self.had_gradients, self.was_in_eval_mode = has_gradients, is_in_eval_mode
        self.got_one_sample = bool(inputs) and (inputs[0].dim() < 2 or inputs[0].size(0) == 1)

    def helped(self, step: int) -> None:
        self.is_in_steps, self.helped_step = True, step

    def has_weights_to_train(self) -> bool:
        return (model := self.model()) is not None and any(weights.requires_grad for weights in model.parameters())


class Models:
    def __init__(self) -> None:
        # By id, since a module need not be hashable.
        self._roles: dict[int, tuple[weakref.ref[Module], Role | None]] = {}
        self.optimizers: weakref.WeakKeyDictionary[object, None] = weakref.WeakKeyDictionary()
        self.optimizer_names: dict[str, None] = {}

    def add_optimizer(self, optimizer: object) -> None:
        self.optimizers[optimizer] = self.optimizer_names[type(optimizer).__name__] = None

    def role_of(self, module: Module) -> Role | None:
        """None for a module without parameters, such as a loss or a transform."""
        ref, role = self._roles.get(id(module), (None, None))
        if ref is not None and ref() is module:
            return role
        if (model := unwrapped(module)) is not module:
            if role := self.role_of(model):
                role.called = weakref.ref(module)
        else:
            role = None if next(module.parameters(), None) is None else Role(module, module)
        if len(self._roles) > _KNOWN_MOST:
            self._roles = {key: known for key, known in self._roles.items() if known[0]() is not None}
        self._roles[id(module)] = weakref.ref(module), role
        return role

    def called(self) -> list[Module]:
        return _alive(self._all())

    def in_steps(self) -> list[Module]:
        return _alive(role for role in self._all() if role.is_in_steps)

    def names(self) -> str | None:
        """Of the classes of the first few that are trained."""
        roles = [role for role in self._all() if role.is_trained] or self._all()
        return ", ".join(list(dict.fromkeys(role.name for role in roles))[:4]) or None

    def _all(self) -> list[Role]:
        return list(dict.fromkeys(role for _, role in self._roles.values() if role))


def _alive(roles: Iterable[Role]) -> list[Module]:
    """Each as it is called, since a wrapper may hold the parameters."""
    refs = (role.model if role.called() is None else role.called for role in roles)
    return [model for ref in refs if (model := ref()) is not None]
