"""What an adapter tells the recording about one call of a trainer, or about one loop."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from torch.nn import Module

from cofcallbacks.counting.batches import BatchCounter
from cofcallbacks.counting.formula import ModelFlops
from cofcallbacks.devices.base import Device
from cofcallbacks.recording.scalars import Sink
from cofcallbacks.sampling.frame import Stack


@dataclass(frozen=True)
class Plan:
    """What the trainer means to do, as far as it says."""

    total_steps: int | None = None
    # `total_steps` holds only while no step takes more.
    batches_a_step: int | None = None
    # A validation comes every so many steps, and is as much work as so many training batches.
    validation_steps: float | None = None
    validation_batches: float = 0.0
    # The spans that follow the last step, whatever their rhythm.
    ends_with: tuple[str, ...] = ()
    # When a time limit ends the training, by the device's `now_s`.
    until_s: float | None = None
    epoch_steps: int | None = None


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
    # The phases that this adapter cannot see, each with the reason and the remedy.
    unseen: Mapping[str, str] = field(default_factory=dict)
    logging_steps: int = 50
    sinks: Sequence[Sink] = ()
    counter: Callable[[Device], BatchCounter] = BatchCounter
    model: Callable[[], Module | None] = lambda: None
    optimizers: Callable[[], Sequence[object]] = tuple
    model_flops: Callable[[], ModelFlops] = lambda: None
    # Otherwise `model` and `model_flops` answer only after the first step.
    knows_model_at_once: bool = True
    # Why the first step's FLOPs do not hold for the others. An adapter may find that out later.
    why_steps_differ: str | None = None
    # Where the trainer's loggers stand now.
    axis: Callable[[], int] = int
    # Only numbers and text are kept.
    settings: Mapping[str, object] = field(default_factory=dict)
    # All that the user has configured. It is never stored, and only tells which values an error must not quote.
    named_values: Callable[[], dict[str, object]] = dict
    plan: Plan = Plan()
    stuck_after_s: float | None = None
    # Of the training thread's stack. A loop does not announce its end, nor does a Trainer that raised.
    is_training: Callable[[Stack], bool] = lambda stack: True
    # Their packages are the user's code even where they are installed.
    own_modules: Sequence[str] = ()

    def let_go(self) -> None:
        """A finished recording may be kept for the next call, and must keep no model alive meanwhile."""
        bare = Job(self.framework, self.stage, self.device, self.default_record)
        for name in ("sinks", "counter", "model", "optimizers", "model_flops", "axis", "named_values"):
            setattr(self, name, getattr(bare, name))
