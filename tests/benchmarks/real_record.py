"""Records a short GPT-2 training, and saves beside it what torch, NVML and a stopwatch say of the same run."""

import json
import os
import sys
import time
from pathlib import Path

import lightning.pytorch as pl
import pynvml
import torch
import transformers
from support.planted import lightning_trainer

from cofcallbacks import CofEnergy, CofMem, CofTimer, load_run

STEPS, WARM_UP_STEPS, BATCH, LENGTH, REAL_TOKENS = 60, 5, 16, 1024, 1000


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
        self.truth = {"samples": STEPS * BATCH, "tokens": STEPS * BATCH * REAL_TOKENS}

    def training_step(self, batch, batch_idx):
        if batch_idx == WARM_UP_STEPS:
            torch.cuda.synchronize()
            self.warm_s = time.perf_counter()
        return self.model(batch["input_ids"], labels=batch["input_ids"]).loss

    def on_train_end(self):
        torch.cuda.synchronize()
        self.truth["step_s"] = (time.perf_counter() - self.warm_s) / (STEPS - WARM_UP_STEPS)
        self.truth["ma_bytes"], self.truth["mr_bytes"] = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
        self.truth["mm_bytes"] = torch.cuda.max_memory_allocated()
        self.truth["parameters_bytes"] = 4 * self.model.num_parameters()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4)


class Joules(pl.Callback):
    """Stands last, so that it reads the counter just after our recording begins, and just before it ends."""

    def setup(self, trainer, module, stage):
        pynvml.nvmlInit()
        self.card = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(0).uuid}")
        self.before_mj = pynvml.nvmlDeviceGetTotalEnergyConsumption(self.card)

    def on_fit_end(self, trainer, module):
        module.truth["gpu_j"] = (pynvml.nvmlDeviceGetTotalEnergyConsumption(self.card) - self.before_mj) / 1000


def check(record):
    """The record against its `truth.json`."""
    from pytest import approx

    summary, truth = load_run(record).summary, json.loads(Path(record, "truth.json").read_text())
    (gpu,) = (device for device in summary["energy_devices"] if device["kind"] == "gpu")
    assert (summary["status"], summary["complete"], summary["clock"]) == ("completed", True, "cuda")
    assert (summary["samples"], summary["tokens"]) == (truth["samples"], truth["tokens"])
    assert summary["step_s"]["mean"] == approx(truth["step_s"], rel=0.01)
    for name in ("ma_bytes", "mm_bytes", "mr_bytes", "parameters_bytes"):
        assert summary["memory"][name] == approx(truth[name], rel=0.001), name
    assert gpu["energy_j"] == approx(truth["gpu_j"], rel=0.03)
    return summary


def main():
    os.environ["COF_RUN_DIR"] = record = sys.argv[1]
    sys.argv[:] = [Path(__file__).name]  # The record keeps the command line, and may be shared.
    mask = (torch.arange(LENGTH) < REAL_TOKENS).long()
    rows = [{"input_ids": ids, "attention_mask": mask} for ids in torch.randint(50_000, (STEPS * BATCH, LENGTH))]
    callbacks, module = [CofTimer(flops_per_step="count"), CofMem(), CofEnergy(), Joules()], Module().train()
    trainer = lightning_trainer(callbacks, STEPS, accelerator="gpu", devices=1, precision="bf16-mixed")
    trainer.fit(module, torch.utils.data.DataLoader(rows, BATCH, pin_memory=True))
    Path(record, "truth.json").write_text(json.dumps(module.truth, indent=1) + "\n")
    print(module.truth)
    check(record)


if __name__ == "__main__":
    main()
