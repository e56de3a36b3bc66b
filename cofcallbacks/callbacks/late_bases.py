"""One class for every trainer, without importing any of them.

Lightning and LightningCLI want a real subclass of their `Callback`, and there are two Lightning packages. Importing
them all takes seconds, and picking at import time fails because sorted imports put `cofcallbacks` first. So the class
starts without those bases, and adopts each framework's once the user has loaded it: when the package hands the class
out, when it is instantiated, and when a trainer asks for its type or for a hook that is still missing. The class keeps
its identity, so it pickles by name.

Do not define `__new__` here: jsonargparse would then reject every `init_args`.
"""

import abc
import sys
from typing import Any

_BASES = (
    ("lightning.pytorch.callbacks.callback", "Callback"),
    ("pytorch_lightning.callbacks.callback", "Callback"),
    ("transformers.trainer_callback", "TrainerCallback"),
)


class _Root:
    """Python refuses new bases to a class that derives directly from `object`."""


def _loaded_bases() -> list[type]:
    return [base for module, name in _BASES if (base := getattr(sys.modules.get(module), name, None))]


class _Adopting(abc.ABCMeta):
    """An ABCMeta, so that a subclass may be abstract too."""

    def __new__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any], **options: Any) -> "_Adopting":
        # In `class Mine(TrainerCallback, CofTimer)` the first base would hide our hooks, and could never be adopted.
        own = tuple(base for base in bases if base not in _loaded_bases())
        if own != bases:
            AnyTrainerCallback.adopt_loaded_bases()
        return super().__new__(cls, name, own, namespace, **options)


class AnyTrainerCallback(_Root, metaclass=_Adopting):
    def __init__(self) -> None:
        self.adopt_loaded_bases()

    @staticmethod
    def adopt_loaded_bases() -> None:
        new = tuple(base for base in _loaded_bases() if base not in AnyTrainerCallback.__bases__)
        if new:
            AnyTrainerCallback.__bases__ += new

    def __getattr__(self, name: str) -> Any:
        self.adopt_loaded_bases()
        return object.__getattribute__(self, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A failing `isinstance` asks for this. Older Lightning checks the type before it asks for any hook."""
        self.adopt_loaded_bases()
        return type(self)

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        """The one hook that both frameworks have, with different arguments."""
