"""One small training loop in plain PyTorch, Fabric or Accelerate, which calls `plant(phase)` in each phase.

It knows nothing of cofcallbacks. As a script: loops.py KIND STEPS WEIGHTS_PREFIX [DELAYS as JSON] [ddp|fsdp]
"""

import contextlib
import functools
import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

from support import planted
from support.planted import BATCH, Adam, Net, Plant

KINDS = ("torch", "fabric", "accelerate")


def _collate(plant, phase, rows):
    plant(phase)
    return torch.utils.data.default_collate(rows)


def loader(plant, batches, phase="data"):
    return DataLoader(planted.samples(BATCH * batches), BATCH, collate_fn=functools.partial(_collate, plant, phase))


class Saved:
    """Takes its time when it is pickled."""

    def __init__(self, plant):
        self.plant = plant

    def __reduce__(self):
        self.plant("checkpoint")
        return int, ()


class Plain:
    def __init__(self, net, plant, loaders, accumulate, sharding):
        if sharding:
            dist.init_process_group("gloo")
            for each in loaders:
                each.batch_sampler.sampler = torch.utils.data.DistributedSampler(each.dataset, shuffle=False)
        if sharding == "fsdp":
            from torch.distributed.fsdp import fully_shard

            fully_shard(net, mesh=dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),)))
        self.model = torch.nn.parallel.DistributedDataParallel(net) if sharding == "ddp" else net
        self.optimizer, self.loaders = Adam(net.parameters(), plant), loaders

    def backward(self, loss):
        loss.backward()

    def accumulating(self):
        return contextlib.nullcontext()

    def save(self, state):
        torch.save(state, f"state-{os.environ.get('RANK', 0)}.pt")


class WithFabric(Plain):
    def __init__(self, net, plant, loaders, accumulate, sharding):
        from lightning.fabric import Fabric

        options = {"devices": int(os.environ["WORLD_SIZE"]), "strategy": "ddp"} if sharding else {"devices": 1}
        fabric = self.fabric = Fabric(accelerator="cpu", plugins=planted.no_mpi("lightning.fabric"), **options)
        fabric.launch()
        self.model, self.optimizer = fabric.setup(net, Adam(net.parameters(), plant))
        self.loaders, self.backward = fabric.setup_dataloaders(*loaders), fabric.backward

    def save(self, state):
        self.fabric.save("state.pt", state)


class WithAccelerate(Plain):
    def __init__(self, net, plant, loaders, accumulate, sharding):
        from accelerate import Accelerator

        self.accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulate)
        prepared = self.accelerator.prepare(net, Adam(net.parameters(), plant), *loaders)
        self.model, self.optimizer, *self.loaders = prepared
        self.backward = self.accelerator.backward

    def accumulating(self):
        return self.accelerator.accumulate(self.model)


def train(kind, plant=None, steps=6, accumulate=1, every=None, epochs=1, sharding=None):
    """`every` so many steps it validates on two batches a rank, and saves. Returns the network."""
    torch.manual_seed(0)
    net, ranks = Net(plant), int(os.environ["WORLD_SIZE"]) if sharding else 1
    tell = plant or str
    loaders = [loader(tell, steps * accumulate * ranks // epochs), loader(tell, 2 * ranks, "validation")]
    parts = dict(zip(KINDS, (Plain, WithFabric, WithAccelerate), strict=True))[kind]
    job, step = parts(net, plant, loaders, accumulate, sharding), 0
    for _ in range(epochs):
        for index, batch in enumerate(job.loaders[0], 1):
            with job.accumulating():
                job.backward(job.model(**batch)["loss"])
                if index % accumulate == 0 or kind == "accelerate":  # Its optimizer knows when to do nothing.
                    job.optimizer.step()
                    job.optimizer.zero_grad()
            if index % accumulate:
                continue
            step += 1
            tell("other")
            if every and step % every == 0:
                job.model.eval()
                with torch.no_grad():
                    for held_out in job.loaders[1]:
                        job.model(**held_out)
                job.model.train()
                job.save({"step": step, "slow": Saved(tell)})
    return net


def stopwatch_on_backward():
    durations_s, backward = [], torch.Tensor.backward

    def timed(*args, **kwargs):
        start_s = time.perf_counter()
        backward(*args, **kwargs)
        durations_s.append(time.perf_counter() - start_s)

    torch.Tensor.backward = timed
    return durations_s


if __name__ == "__main__":
    backward_s = stopwatch_on_backward()
    kind, steps, prefix, delays, sharding = (*sys.argv[1:], "{}", None)[:4] + (*sys.argv[5:], None)[:1]
    net = train(kind, Plant(**json.loads(delays)), int(steps), every=10, sharding=sharding)
    weights = [getattr(each, "to_local", each.detach)().flatten().tolist() for each in net.parameters()]
    Path(f"{prefix}-{os.environ.get('RANK', 0)}.json").write_text(json.dumps(weights))
    Path(f"backward-{os.environ.get('RANK', 0)}.json").write_text(json.dumps(backward_s))
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
        time.sleep(0.2)  # gloo's threads may abort a process that exits at once.
