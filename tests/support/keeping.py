"""A script that keeps memory in the way that its argument names, or with `fixed` as the advice says."""

import functools
import json
import os
import resource
import signal
import sys
import time
from collections import deque
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from cofcallbacks import CofMem, CofTimer, cofrecord

WAY, FIXED = sys.argv[1], "fixed" in sys.argv
QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
HISTORY = deque(maxlen=4) if FIXED else []


def two_mib():
    return torch.ones(2**19)


@functools.lru_cache(maxsize=1000 if WAY == "bounded_cache" else None)
def table(step):
    return np.ones(2**18)


def cap_memory(room_mib):
    size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + room_mib * 2**20
    resource.setrlimit(resource.RLIMIT_AS, (size, size))


def wait_for_the_record(step):
    status = Path("cof/segment-1/rank-0/status.json")
    while not status.exists() or json.loads(status.read_text())["step"] < step:
        time.sleep(0.05)


class Notes(Dataset):
    def __init__(self):
        texts = (b"%06d" % at + b"x" * 3500 for at in range(60_000))
        self.texts = np.fromiter(texts, "S3506", 60_000) if FIXED else list(texts)

    def __len__(self):
        return len(self.texts) // 10

    def __getitem__(self, at):
        return (torch.full((16,), float(sum(len(text) for text in self.texts[10 * at : 10 * at + 10]))),)


def main():
    net, losses, total, step = nn.Linear(16, 1), [], 0, 0
    net.large_but_still = [torch.ones(2**20) for _ in range(40)]
    optimizer = torch.optim.SGD(net.parameters(), lr=0)
    loader = DataLoader(TensorDataset(torch.ones(40 if WAY == "epoch" else 120, 16)))
    if WAY == "workers":
        loader = DataLoader(Notes(), batch_size=50, num_workers=2, multiprocessing_context="fork")
    for _ in range(3 if WAY == "epoch" else 1):
        for (batch,) in loader:
            step += 1
            loss = net(batch).sum()
            if WAY == "graph":
                penalty = (net.bias * two_mib()).mean()
                total += penalty.detach() if FIXED else penalty
            loss.backward()
            optimizer.step()
            if WAY in ("local", "epoch", "killed") or (WAY == "late" and step > 80):
                losses.append(two_mib().repeat(2).sum() if FIXED else two_mib().repeat(2))
            elif WAY == "objects":
                HISTORY.append({"scores": torch.rand(50_000).tolist()})
            elif WAY in ("cache", "bounded_cache", "fills_once"):
                table(min(step, 60) if WAY == "fills_once" else step)
            elif WAY == "runs_out":
                losses.append(torch.ones(2**23))
                if step == 1:
                    cap_memory(500)
            elif WAY == "workers":
                time.sleep(0.015)
            if WAY == "killed" and step == 70:
                wait_for_the_record(step - 1)
                os.kill(os.getpid(), signal.SIGKILL)
        if WAY == "epoch":
            losses.clear()


def lightning():
    import lightning.pytorch as pl
    from torchmetrics.classification import BinaryAveragePrecision

    class Net(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.outputs = nn.Linear(16, 1), []
            self.precision = BinaryAveragePrecision(thresholds=200 if FIXED else None, validate_args=False)

        def training_step(self, batch, index):
            if WAY == "metric":
                self.precision.update(torch.rand(2**17), torch.ones(2**17, dtype=torch.long))
            return self.net(batch[0]).sum()

        def validation_step(self, batch, index):
            if WAY != "metric":
                size = 2**21 if WAY == "validation" else 2**17
                self.outputs.append(torch.ones(size).sum() if FIXED else torch.ones(size))
                time.sleep(0.03 if WAY == "validation" else 0)

        def on_validation_epoch_end(self):
            if WAY == "validation":
                self.outputs.clear()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0)

    epochs = 4 if WAY == "each_validation" else 1
    loaders = [DataLoader(TensorDataset(torch.ones(count, 16))) for count in (80 // epochs, 60)]
    options = {"max_epochs": epochs, "num_sanity_val_steps": 0, "accelerator": "cpu", **QUIET}
    pl.Trainer(callbacks=[CofTimer(), CofMem()], **options).fit(Net(), *loaders)


def transformers():
    from transformers import Trainer, TrainingArguments

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(4000, 8), nn.Linear(8, 4000)

        def forward(self, input_ids, labels):
            logits = self.head(self.embed(input_ids))
            return {"loss": logits.mean(), "logits": logits}

    rows = [{"input_ids": ids, "labels": ids} for ids in torch.zeros(240, 64, dtype=torch.long)]
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    trainer = Trainer(
        Net(),
        TrainingArguments(".", num_train_epochs=1, eval_strategy="epoch", **quiet),
        train_dataset=rows[:80],
        eval_dataset=rows,
        compute_metrics=lambda result: {"count": len(result.predictions)},
        preprocess_logits_for_metrics=(lambda logits, labels: logits.argmax(-1)) if FIXED else None,
        callbacks=[CofTimer(), CofMem()],
    )
    if WAY == "logits_run_out":
        cap_memory(450)
    trainer.train()


if WAY in ("metric", "validation", "each_validation"):
    lightning()
elif WAY.startswith("logits"):
    transformers()
else:
    with cofrecord(folder="cof"):
        main()
