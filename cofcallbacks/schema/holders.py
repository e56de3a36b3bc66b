"""What a look at the process found to hold its memory."""

from collections.abc import Sequence

from msgspec import Struct

from cofcallbacks.schema import PREDICT, TEST, VALIDATION
from cofcallbacks.schema.kinds import Facts

EVALUATIONS = (VALIDATION, TEST, PREDICT)


class Holder(Struct, omit_defaults=True):
    """A container that was larger at one look than at the one before. Its sizes are estimates from a sample."""

    owner: str
    # The attributes below it that grew, such as a metric's states.
    parts: tuple[str, ...] = ()
    # At the latest look at which it had grown. `items` is None for a tensor, an array or a text.
    step: int = 0
    items: int | None = None
    items_most: int | None = None
    item_bytes: int = 0
    # Summed over the times that it grew: what it gained, and what the whole process did.
    times: int = 0
    host_bytes: int = 0
    device_bytes: int = 0
    process_host_bytes: int = 0
    process_device_bytes: int = 0
    grew_last_time: bool = False
    # An autograd graph cannot be weighed without unpacking it, so it is not in the sizes.
    keeps_graphs: bool = False
    is_metric: bool = False
    phase: str | None = None

    def gained_bytes(self, on_host: bool) -> int:
        return self.host_bytes if on_host else self.device_bytes

    def explains(self, on_host: bool) -> bool:
        """Whether it accounts for the process's growth by its size."""
        process_bytes = self.process_host_bytes if on_host else self.process_device_bytes
        return self.gained_bytes(on_host) > process_bytes / 4 > 0


def culprit(holders: Sequence[Holder], on_host: bool) -> Holder | None:
    """One that accounts for the growth by its size. Failing that, one that keeps graphs, whose size is unknown."""
    growing = [holder for holder in holders if holder.times > 1 or holder.grew_last_time]
    by_size = [holder for holder in growing if holder.explains(on_host)]
    by_graph = [holder for holder in growing if holder.keeps_graphs]
    return max(by_size or by_graph, key=lambda holder: (holder.gained_bytes(on_host), holder.times), default=None)


class DatasetObjects(Struct):
    """A dataset's container of Python objects, whose pages a forked worker copies by reading them."""

    owner: str
    items: int
    size_bytes: int


class HolderFacts(Facts):
    key = "holders"
    looks: int = 0
    between_steps: tuple[Holder, ...] = ()
    in_evaluation: tuple[Holder, ...] = ()
    dataset: DatasetObjects | None = None
