"""A loop whose lines take known times: Python, tensor work and sleep, in forward and in the loader's worker.

As a script: lines.py STEPS [WORKERS]. It writes what its own stopwatch saw to `truth.json`.
"""

import json
import sys
import time
from collections import Counter
from pathlib import Path

import torch
from torch.utils.data import DataLoader

LINE_S = 0.002
KINDS = ("python", "tensors", "sleep")
MATRIX = torch.ones(96, 96)


def python(until_s):
    while time.perf_counter() < until_s: sum(range(100))  # fmt: skip  # noqa: E701


def tensors(until_s):
    while time.perf_counter() < until_s: torch.mm(MATRIX, MATRIX)  # fmt: skip  # noqa: E701


def sleep(until_s):
    time.sleep(max(0, until_s - time.perf_counter()))


def three_lines():
    """The seconds that each really took."""
    taken_s = []
    for line in (python, tensors, sleep):
        start_s = time.perf_counter()
        line(start_s + LINE_S)
        taken_s.append(time.perf_counter() - start_s)
    return taken_s


class Samples(torch.utils.data.Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return torch.tensor(three_lines())


class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(3, 1)
        self.taken_s = Counter()

    def forward(self, batch):
        self.taken_s.update(dict(zip(KINDS, three_lines(), strict=True)))
        return super().forward(torch.ones_like(batch) + torch.rand(3))


def train(steps, workers=1):
    """The network, and by process the seconds of each kind of line."""
    torch.manual_seed(0)
    net, loading_s = Net(), torch.zeros(3)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    for batch in DataLoader(Samples(steps), num_workers=workers, multiprocessing_context="fork" if workers else None):
        loading_s += batch[0]
        net(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return net, {"main": dict(net.taken_s), "worker": dict(zip(KINDS, loading_s.tolist(), strict=True))}


if __name__ == "__main__":
    Path("truth.json").write_text(json.dumps(train(*map(int, sys.argv[1:]))[1]))
