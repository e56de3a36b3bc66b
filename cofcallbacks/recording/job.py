"""What a trainer's adapter tells the recorder about one call of the trainer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from cofcallbacks.counting.batches import BatchCounter
from cofcallbacks.devices.base import Device
from cofcallbacks.probes.flops import ModelFlops
from cofcallbacks.recording.scalars import Sink


@dataclass
class Job:
    """The functions hold the trainer weakly: a run that a script has abandoned must not keep its model alive."""

    framework: str
    stage: str
    device: Device
    default_record: str
    # torch's name for the type of device that holds the model.
    tensor_kind: str = "cpu"
    # The GPUs that it is known to use beside `device`.
    gpu_indices: Sequence[int] = ()
    rank: int = 0
    ranks: int = 1
    # Fewer than `ranks` where several ranks work on the same batch, as in tensor parallelism.
    data_ranks: int = 1
    logging_steps: int = 50
    sinks: Sequence[Sink] = ()
    counter: Callable[[Device], BatchCounter] = lambda device: BatchCounter(device, None)
    model: Callable[[], Any] = lambda: None
    optimizers: Callable[[], Sequence[Any]] = tuple
    model_flops: Callable[[], ModelFlops] = lambda: None
    # Where the trainer's loggers stand now.
    axis: Callable[[], int] = int
    settings: dict[str, Any] = field(default_factory=dict)
    # All that the user has configured. It is never stored, and only tells which values an error must not quote.
    named_values: Callable[[], dict[str, Any]] = dict

    def without_the_trainer(self) -> "Job":
        """A finished recording may be kept for the next call, and must keep no model alive meanwhile."""
        bare = Job(self.framework, self.stage, self.device, self.default_record)
        return replace(bare, tensor_kind=self.tensor_kind, rank=self.rank, ranks=self.ranks, data_ranks=self.data_ranks)
