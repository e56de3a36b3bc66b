"""A model's FLOPs, as an adapter gives them."""

import math
from typing import NamedTuple

from cofcallbacks.counting.batches import Sizes


class Formula(NamedTuple):
    """`flops` for each unit that `per` names, and for text `per_pair` for each pair of a query and a key."""

    per: str
    flops: float
    source: str = "the model's own estimate"
    per_pair: float = 0.0
    # The attention kernel keeps packed sequences apart, instead of masking the whole row.
    unpacks: bool = False
    # The most keys that the kernel gives a query, where some layers have a sliding window.
    window: float = math.inf
    # The batches that were counted, where the FLOPs hold only for inputs like theirs.
    counted: Sizes | None = None


# The whole model's FLOPs, or why they are not known.
ModelFlops = Formula | tuple[str, float] | str | None
