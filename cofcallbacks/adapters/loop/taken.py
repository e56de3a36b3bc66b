"""The batches that one forward pass has taken, and whether a backward pass can still reach them."""

import weakref

from cofcallbacks.adapters.loop import private
from cofcallbacks.adapters.loop.feeds import Feed
from cofcallbacks.adapters.loop.inputs import tensors_in
from cofcallbacks.counting.batches import Aside


class _Witness:
    """Lives in the nodes of a model's outputs, and so for as long as their autograd graph does."""


class Taken:
    """A loop that sums the losses of several batches makes the same calls as one that drops all but the last."""

    def __init__(self, batches: list[tuple[Feed, Aside | None]]) -> None:
        self.batches = batches
        self._witness: weakref.ref[_Witness] | None = None

    @property
    def is_in_reach(self) -> bool:
        return self._witness is None or self._witness() is not None

    def note_output(self, output: object) -> None:
        for tensor in tensors_in(output):
            if (notes := private.notes_of_node(tensor)) is not None:
                witness = (self._witness and self._witness()) or _Witness()
                notes["cofcallbacks"], self._witness = witness, weakref.ref(witness)

    def note_backward(self) -> None:
        """The graph has served, and may go."""
        self._witness = None
