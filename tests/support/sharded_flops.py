"""On two ranks: the FLOPs that are recorded for sharded models, as shares of the truth. Writes flops.json."""

import json
from pathlib import Path

import torch
import transformers
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from cofcallbacks import CofTimer
from cofcallbacks.adapters.hf.work import model_flops
from support import texts
from support.records import Loop

BATCH = texts.full_batch(2, 32)


def fsdp1(use_orig_params):
    model = texts.llama()
    policy = ModuleWrapPolicy([type(model.model.layers[0])])
    return FullyShardedDataParallel(
        model, auto_wrap_policy=policy, device_id=torch.device("cpu"), use_orig_params=use_orig_params
    )


def fsdp2():
    model = texts.llama()
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def recorded(name, work, batch, how, trainer=None):
    timer = CofTimer(flops_per_step=how, peak_flops=1e12)
    job = {"model_flops": lambda: model_flops(trainer), "model": lambda: trainer and trainer.model}
    loop = Loop(timer, record=f"{name} {how} {distributed.get_rank()}", **job)
    for _ in range(2):
        loop.timeline.work("data")
        loop.timeline.work("forward")
        loop.timeline.add_batch(*loop.recording.counter.count(batch))
        work().backward()
        loop.clock.sleep(1)
        loop.timeline.complete_step(0)
    return texts.recorded_flops(loop.finish())


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    mesh, shares = init_device_mesh("cpu", (2,)), {}
    truth = texts.torchs_flops(texts.llama(), BATCH)
    trainer = transformers.Trainer(texts.llama(), texts.arguments())
    for name, model in {"FSDP1": fsdp1(False), "FSDP1 with its parameters": fsdp1(True), "FSDP2": fsdp2()}.items():
        trainer.model = model
        for how in (None, "count"):
            shares[f"{name}, {how}"] = recorded(name, lambda: model(**BATCH).loss, BATCH, how, trainer) / truth  # noqa: B023

    layers, inputs = nn.Sequential(nn.Linear(8, 32), nn.Linear(32, 8)), torch.ones(4, 8, requires_grad=True)
    parallelize_module(layers, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})
    half = 6 * 4 * 2 * 8 * 32 / 2
    shares["tensor parallel"] = recorded("tensor", lambda: layers(inputs).sum(), inputs, "count") / half
    if distributed.get_rank() == 0:
        Path("flops.json").write_text(json.dumps(shares))
    distributed.destroy_process_group()
