"""The jobs whose steps the overhead benchmark times, and the tools that it sets beside each other."""

import logging
import os
import tempfile
import time
import warnings
from contextlib import nullcontext, redirect_stderr, redirect_stdout
from io import StringIO
from unittest import mock

import lightning.pytorch as pl
import numpy as np
import torch
import transformers
from support.planted import no_mpi
from torch import nn

from cofcallbacks import CofComm, CofEnergy, CofMem, CofProfiler, CofTimer, cofrecord

ON_GPU = torch.cuda.is_available()
KIND = "cuda" if ON_GPU else "cpu"
LOGGING_STEPS = 50


class NearlyEmpty(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 1)
        self.batch = {"x": torch.randn(4, 8)}

    def forward(self, x):
        return {"loss": self.layer(x).sum()}


class Gpt2(nn.Module):
    """The 124 M configuration with random weights, which needs no download."""

    def __init__(self):
        super().__init__()
        self.model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
        ids = torch.randint(50_000, (16, 1024) if ON_GPU else (1, 8))
        self.batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    def forward(self, input_ids, attention_mask):
        with torch.autocast("cuda", torch.bfloat16, enabled=ON_GPU):
            return {"loss": self.model(input_ids, attention_mask=attention_mask, labels=input_ids).loss}


class Timed(nn.Module):
    """Reads the clocks once in each logging interval, so that every window holds its logger write."""

    def __init__(self, model, steps, warm_up_steps):
        super().__init__()
        self.model, self.marks = model, range(warm_up_steps, warm_up_steps + steps + 1, LOGGING_STEPS)
        self.calls, self.times_s, self.other_threads_s = [], [], []

    def forward(self, **batch):
        if len(self.calls) in self.marks:
            if ON_GPU:
                torch.cuda.synchronize()
            self.times_s.append(time.perf_counter())
            self.other_threads_s.append(time.process_time() - time.thread_time())
        self.calls.append(None)
        return self.model(**batch)


class Module(pl.LightningModule):
    flops_per_batch = 1

    def __init__(self, timed):
        super().__init__()
        self.timed = timed

    def training_step(self, batch, batch_idx):
        return self.timed(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-6)


class LightningClock(pl.Callback):
    def on_train_batch_start(self, *args):
        self.time_s = time.perf_counter()

    on_train_batch_end = on_train_batch_start


class TransformersClock(transformers.TrainerCallback):
    def on_step_begin(self, *args, **kwargs):
        self.time_s = time.perf_counter()

    on_step_end = on_step_begin


def _three_monitors():
    throughput = pl.callbacks.ThroughputMonitor(batch_size_fn=lambda batch: 4)
    return {"profiler": "simple", "callbacks": [pl.callbacks.DeviceStatsMonitor(), throughput]}


def _traceml(framework):
    """It patches torch for the whole process, so the benchmark calls this in a process of its own."""
    from traceml_ai.integrations import huggingface, lightning

    integration = lightning if framework == "lightning" else huggingface
    integration.init()
    return {
        "callbacks": [lightning.TraceMLCallback() if framework == "lightning" else huggingface.TraceMLTrainerCallback()]
    }


def _callbacks(*kinds):
    return lambda: {"callbacks": [kind() for kind in kinds]}


def _energy():
    return CofEnergy() if ON_GPU else CofEnergy(gpu_indices=[0])


BARE, OURS, WITH_ENERGY = "bare", "CofTimer + CofMem", "CofTimer + CofMem + CofEnergy"
MONITORS, TRACEML = "Lightning's three monitors", "TraceML"
DDP, COMM = "DDP on one rank", "CofComm, over DDP on one rank"
_IN_BOTH = {
    BARE: dict,
    "CofTimer": _callbacks(CofTimer),
    "CofMem": _callbacks(CofMem),
    "CofEnergy": _callbacks(_energy),
    "CofProfiler, after its window": _callbacks(CofProfiler),
    OURS: _callbacks(CofTimer, CofMem),
    WITH_ENERGY: _callbacks(CofTimer, CofMem, _energy),
}
TOOLS = {
    "lightning": {
        **_IN_BOTH,
        "a callback that reads the clock": _callbacks(LightningClock),
        DDP: lambda: {"strategy": "ddp"},
        COMM: lambda: {"strategy": "ddp", "callbacks": [CofComm()]},
        MONITORS: _three_monitors,
        TRACEML: lambda: _traceml("lightning"),
    },
    "transformers": {
        **_IN_BOTH,
        "a callback that reads the clock": _callbacks(TransformersClock),
        "skip_memory_metrics=False": lambda: {"skip_memory_metrics": False},
        TRACEML: lambda: _traceml("transformers"),
    },
    "torch": {name: _IN_BOTH[name] for name in (BARE, OURS, WITH_ENERGY)},
}


def _fit_lightning(timed, steps, folder, **options):
    batch = timed.model.batch
    pl.Trainer(
        max_steps=steps,
        devices=1,
        plugins=no_mpi(),
        logger=pl.loggers.TensorBoardLogger(folder),
        log_every_n_steps=LOGGING_STEPS,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    ).fit(Module(timed), torch.utils.data.DataLoader(range(steps), collate_fn=lambda rows: dict(batch)))


def _fit_transformers(timed, steps, folder, callbacks=(), **options):
    batch = timed.model.batch
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        per_device_train_batch_size=1,
        logging_steps=LOGGING_STEPS,
        report_to="tensorboard",
        save_strategy="no",
        disable_tqdm=True,
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        **options,
    )
    transformers.Trainer(
        timed,
        arguments,
        data_collator=lambda rows: dict(batch),
        train_dataset=range(steps),
        callbacks=list(callbacks),
        optimizers=(torch.optim.SGD(timed.parameters(), lr=1e-6), None),
    ).train()


def _fit_plain(timed, steps, folder, callbacks=()):
    batch, optimizer = timed.model.batch, torch.optim.SGD(timed.to(KIND).parameters(), lr=1e-6)
    with cofrecord(callbacks, folder=folder) if callbacks else nullcontext():
        for inputs in torch.utils.data.DataLoader(range(steps), collate_fn=lambda rows: dict(batch)):
            timed(**{name: tensor.to(KIND) for name, tensor in inputs.items()})["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()


_FITS = {"lightning": _fit_lightning, "transformers": _fit_transformers, "torch": _fit_plain}


def timing(framework, tool, steps, model=NearlyEmpty, warm_up_steps=100):
    """One training with the tool. For a step: its wall time in each window, and the other threads' CPU time."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    timed, fit = Timed(model(), steps, warm_up_steps), _FITS[framework]
    # Lightning leaves its ranks in the environment, where transformers would find them.
    environment = mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo")
    with tempfile.TemporaryDirectory() as folder, environment, redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        fit(timed, warm_up_steps + steps + 1, folder, **TOOLS[framework][tool]())
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    return np.diff(timed.times_s) / LOGGING_STEPS, np.ptp(timed.other_threads_s) / steps
