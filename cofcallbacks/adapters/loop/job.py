"""What the recording needs to know about a loop, as far as the process shows it."""

import gc
import math
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module, ModuleList

from cofcallbacks.adapters import deepspeed
from cofcallbacks.adapters.lightning.job import sink_of
from cofcallbacks.adapters.loop import private
from cofcallbacks.adapters.loop.models import Models
from cofcallbacks.adapters.loop.private import unwrapped
from cofcallbacks.counting.formula import ModelFlops
from cofcallbacks.counting.layers import estimate
from cofcallbacks.devices.choice import device_for, gpus_of, in_use
from cofcallbacks.recording.job import Job
from cofcallbacks.recording.scalars import Scalars, Sink, to_summary_writer
from cofcallbacks.schema import DATA, FORWARD, H2D, OPTIMIZER

_UNSEEN = {
    DATA: 'no batch came from a DataLoader, so loading counts in another phase; put `with cofphase("data"):` around it',
    H2D: 'a copy counts as other, or as data where the loader makes it; put `with cofphase("h2d"):` around it',
    OPTIMIZER: "no update was seen apart: it runs in a compiled function, or within backward",
    FORWARD: 'the model runs in a compiled function, and counts as other; put `with cofphase("forward"):` around it',
}
_FABRICS = (("lightning.fabric", "Fabric"), ("lightning_fabric", "Fabric"))
_ACCELERATORS = (("accelerate", "Accelerator"),)
# The names that people give to the dimensions of a device mesh along which ranks share a batch.
_SHARING = ("tp", "cp", "sp", "tensor_parallel", "context_parallel")


def device_of(model: Module | None) -> torch.device:
    weights = None if model is None else next(model.parameters(), None)
    # Sharded or offloaded weights lie elsewhere than where the work is done.
    return in_use() if weights is None or weights.device.type in ("cpu", "meta") else weights.device


def rank_and_ranks() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


def describe_job(device: torch.device, folder: str, writer: object, models: Models) -> Job:
    rank, ranks = rank_and_ranks()
    return Job(
        framework="torch",
        stage="fit",
        device=device_for(device),
        tensor_kind=device.type,
        default_record=folder,
        rank=rank,
        ranks=ranks,
        data_ranks=ranks,
        unseen=_UNSEEN,
        sinks=[] if writer is None else [_writer_sink(writer)],
        model=lambda: _as_one(models),
        optimizers=lambda: list(models.optimizers),
        knows_model_at_once=False,
    )


class _Trained(ModuleList):
    """With the weights that only an optimizer shows, such as those of a model whose parts alone are called."""

    others: Sequence[Tensor] = ()

    def parameters(self, recurse: bool = True) -> Iterator[Any]:
        return iter({id(weights): weights for weights in chain(super().parameters(recurse), self.others)}.values())


def _as_one(models: Models) -> Module | None:
    trained = _Trained(models.in_steps())
    if not any(map(deepspeed.is_engine, trained)):  # ZeRO's optimizers hold flat copies.
        groups = (group for optimizer in models.optimizers for group in getattr(optimizer, "param_groups", ()))
        trained.others = [weights for group in groups for weights in group["params"]]
    return trained if len(trained) or trained.others else None


def _to_writer(writer: Any, scalars: Scalars, axis: int) -> None:
    to_summary_writer(writer, scalars, axis)
    writer.flush()  # The script may have closed it before our last point, which then opens it again.


def _writer_sink(writer: object) -> Sink:
    return Sink(type(writer).__name__, partial(_to_writer, writer), True, takes_any_thread=True, writer=lambda: writer)


def _subclasses(kind: type) -> Iterator[type]:
    yield kind
    subclasses: list[type] = type.__subclasses__(kind)
    for subclass in subclasses:
        yield from _subclasses(subclass)


def _loaded(names: Sequence[tuple[str, str]]) -> tuple[type, ...]:
    return tuple(kind for module, name in names if (kind := getattr(sys.modules.get(module), name, None)))


def find_the_rest(job: Job, models: Models) -> dict[str, object]:
    """Completes the job at the first backward pass, and returns its settings.

    The script made its Fabric or its Accelerator before we listened. So where their packages are loaded, one walk over
    the process's objects looks for them. It takes about as long as a garbage collection.
    """
    kinds, called = (*_loaded(_FABRICS), *_loaded(_ACCELERATORS)), models.called()
    referrers = gc.get_referrers(*{subclass for kind in kinds for subclass in _subclasses(kind)}) if kinds else []
    found = [thing for thing in referrers if issubclass(type(thing), kinds)]
    settings: dict[str, object] = {}
    for thing in found:
        if isinstance(thing, _loaded(_FABRICS)) and _is_set_up_by(thing, called):
            job.framework, job.sinks = "fabric", [*job.sinks, *map(_fabric_sink, getattr(thing, "loggers", ()))]
        elif isinstance(thing, _loaded(_ACCELERATORS)) and _is_prepared_by(thing, called):
            job.framework = "accelerate"
            # Other trackers drop the script's own points once one of ours has moved their step on.
            writers = [tracker.tracker for tracker in getattr(thing, "trackers", ()) if tracker.name == "tensorboard"]
            job.sinks = [*job.sinks, *map(_writer_sink, filter(None, writers))]
            settings = {name: getattr(thing, name, None) for name in ("gradient_accumulation_steps", "mixed_precision")}
    for model in called:
        job.device.include(gpus_of(model))
        job.data_ranks = min(job.data_ranks, job.ranks // _ranks_sharing_a_batch(model))
        settings |= deepspeed.engine_settings(model)
    return settings | {"model": models.names()}


def _is_set_up_by(fabric: object, models: list[Module]) -> bool:
    """One that is left over from something else in the process says nothing of this loop."""
    return any(private.is_set_up_by(fabric, part) for model in models for part in model.modules())


def _is_prepared_by(accelerator: object, models: list[Module]) -> bool:
    prepared = {id(unwrapped(model)) for model in private.prepared_models(accelerator)}
    return any(id(part) in prepared for model in models for part in model.modules())


def _fabric_sink(logger: Any) -> Sink:
    sink = sink_of(logger)

    def write(scalars: Scalars, axis: int) -> None:
        sink.write(scalars, axis)
        logger.save()  # Nobody finalises a Fabric's loggers.

    return sink._replace(write=write)


def _ranks_sharing_a_batch(model: Module) -> int:
    sharing = 1
    for mesh in {getattr(weights, "device_mesh", None) for weights in model.parameters()}:
        sizes = zip(mesh.mesh_dim_names or (), mesh.shape, strict=False) if mesh else ()
        sharing = max(sharing, math.prod(size for name, size in sizes if name in _SHARING))
    return sharing


def model_flops(models: Models, why_not_one_pass: str | None) -> ModelFlops:
    running = models.in_steps()
    if why_not_one_pass or len(running) != 1:
        return why_not_one_pass or "the loop runs more than one model"
    return estimate(unwrapped(running[0]))
