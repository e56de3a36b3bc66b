"""A plain loop that goes wrong in step 5, on rank 1 where there are several. It knows nothing of cofcallbacks.

Each line that is at fault has a mark. A file named `go` lets it go on.
"""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

FAULT, RANK, RANKS = sys.argv[1], int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
IS_AT_FAULT = min(1, RANKS - 1) == RANK


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 4 * (4 if FAULT == "fewer_batches" and IS_AT_FAULT else 8)

    def __getitem__(self, index):
        if FAULT == "worker" and IS_AT_FAULT and index == 17:
            while not os.access("go", os.F_OK): time.sleep(0.5)  # worker  # noqa: E701  # fmt: skip
        return torch.ones(4)


def go_wrong():
    if FAULT == "sleeps":
        while not os.access("go", os.F_OK): time.sleep(0.5)  # sleeps  # noqa: E701  # fmt: skip
    elif FAULT == "stopped":
        os.kill(os.getpid(), signal.SIGSTOP)  # stopped
    elif FAULT == "holds_the_gil":
        ctypes.PyDLL(None).sleep(600)  # holds_the_gil
    elif FAULT == "another":
        dist.barrier()  # another
    elif FAULT in ("killed", "dies"):
        time.sleep(1)
        if FAULT == "killed" and not os.fork():  # It keeps the sockets open, so the others hear nothing, as under NCCL.
            time.sleep(600)
        os.kill(os.getpid(), signal.SIGKILL)


def main():
    model = torch.nn.Linear(4, 1)
    if RANKS > 1:
        dist.init_process_group("gloo", init_method=Path("meeting").absolute().as_uri(), rank=RANK, world_size=RANKS)
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step, batch in enumerate(DataLoader(Rows(), 4, num_workers=2 * (FAULT == "worker")), 1):
        model(batch).square().mean().backward()  # backward
        optimizer.step()
        if FAULT == "skips" and not (IS_AT_FAULT and step == 6):
            dist.barrier()  # skips
        if step == 5 and IS_AT_FAULT:
            go_wrong()
        if step == 5 and FAULT == "slow_checkpoint" and RANK == 0:
            torch.save(SlowToSave(), "saved.pt")
    if FAULT == "afterwards":
        time.sleep(4)
    if RANKS > 1:
        dist.barrier()  # fewer_batches
        dist.destroy_process_group()
        time.sleep(0.2)


class SlowToSave:
    def __reduce__(self):
        while not os.access("go", os.F_OK):
            time.sleep(0.1)
        return int, ()


if __name__ == "__main__":
    main()
