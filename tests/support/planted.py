"""A tiny training job for either trainer, which calls `plant(phase)` in each phase. It knows nothing of cofcallbacks.

Each framework is imported only when it is used, so that a subprocess pays for one.
"""

import functools
import importlib
import os
import time
from collections import Counter

import torch
from torch import nn
from torch.utils.data import DataLoader

BATCH, LENGTH, REAL_TOKENS = 4, 8, 6


class Plant:
    """`delays` are seconds by phase. `actions` are functions of the phase's count of calls, from 1."""

    def __init__(self, sleep=time.sleep, actions=None, **delays):
        self.sleep, self.actions, self.delays, self.calls = sleep, actions or {}, delays, Counter()

    def __call__(self, phase):
        self.calls[phase] += 1
        if phase in self.delays:
            self.sleep(self.delays[phase])
        if phase in self.actions:
            self.actions[phase](self.calls[phase])


def samples(count):
    ids = torch.randint(1, 16, (count, LENGTH), generator=torch.Generator().manual_seed(1))
    mask = (torch.arange(LENGTH) < REAL_TOKENS).long()
    return [{"input_ids": row, "attention_mask": mask, "labels": row} for row in ids]


def collate(plant, rows):
    if torch.is_grad_enabled():
        plant("data")
    return torch.utils.data.default_collate(rows)


class PlantedBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, plant):
        context.plant = plant
        return tensor.clone()

    @staticmethod
    def backward(context, gradient):
        context.plant("backward")
        return gradient, None


class Net(nn.Module):
    def __init__(self, plant):
        super().__init__()
        self.plant = plant
        self.layers = nn.Sequential(nn.Embedding(16, 8), nn.Dropout(0.1), nn.Linear(8, 16))

    def forward(self, input_ids, attention_mask=None, labels=None):
        logits = self.layers(input_ids)
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), input_ids.flatten())
        if self.plant:
            self.plant("forward" if self.training else "validation")
            loss = PlantedBackward.apply(loss, self.plant)
        return {"loss": loss, "logits": logits}


class Adam(torch.optim.Adam):
    def __init__(self, parameters, plant):
        super().__init__(parameters, lr=0.01)
        self.plant = plant

    def step(self, closure=None):
        loss = super().step(closure)
        if self.plant:
            self.plant("optimizer")
        return loss


def module_class(package="lightning.pytorch"):
    return _module_class(package)


@functools.cache
def _module_class(package):
    class Module(importlib.import_module(package).LightningModule):
        def __init__(self, plant):
            super().__init__()
            self.plant, self.net = plant or (lambda phase: None), Net(plant)

        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            if self.trainer.training:
                self.plant("h2d")
            return super().transfer_batch_to_device(batch, device, dataloader_idx)

        def training_step(self, batch, batch_idx):
            loss = self.net(**batch)["loss"]
            self.log("loss", loss, batch_size=BATCH)
            return loss

        def validation_step(self, batch, batch_idx):
            self.log("eval_loss", self.net(**batch)["loss"], batch_size=BATCH)

        test_step = validation_step

        def predict_step(self, batch, batch_idx):
            return self.net(**batch)["logits"]

        def on_train_batch_end(self, *args):
            self.plant("other")

        def on_train_end(self):
            self.plant("end")

        def on_save_checkpoint(self, checkpoint):
            self.plant("checkpoint")

        def configure_optimizers(self):
            return Adam(self.parameters(), self.net.plant)

    Module.__qualname__ = "Module"
    return Module


def __getattr__(name):
    """Lets pickle find the class, for spawned workers."""
    if name == "Module":
        return module_class()
    raise AttributeError(name)


def loader(plant, batches):
    return DataLoader(samples(BATCH * batches), BATCH, collate_fn=functools.partial(collate, plant or str))


def no_mpi(package="lightning.pytorch"):
    """Lightning looks for MPI last, and raises where mpi4py is installed without an MPI library."""
    if os.environ.keys() & {"TORCHELASTIC_RUN_ID", "SLURM_NTASKS"}:
        return []
    return [importlib.import_module(f"{package}.plugins.environments").LightningEnvironment()]


def lightning_trainer(callbacks, steps=-1, save_every=None, package="lightning.pytorch", **options):
    lightning = importlib.import_module(package)
    saving = [lightning.callbacks.ModelCheckpoint("saved", every_n_train_steps=save_every, save_top_k=-1)]
    defaults = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    return lightning.Trainer(
        callbacks=[*callbacks, *(saving if save_every else [])],
        max_steps=steps,
        enable_checkpointing=bool(save_every),
        **defaults | {"default_root_dir": ".", "num_sanity_val_steps": 0, "plugins": no_mpi(package)} | options,
    )


def hf_trainer(callbacks, plant, steps, batches, save_every=None, trainer_class=None, model=None, **options):
    import transformers

    class Hooks(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            plant("other")

        def on_epoch_end(self, *args, **kwargs):
            plant("end")

    class Trainer(trainer_class or transformers.Trainer):
        def save_model(self, *args, **kwargs):
            if plant:
                plant("checkpoint")
            super().save_model(*args, **kwargs)

    defaults = {"output_dir": ".", "report_to": [], "disable_tqdm": True, "use_cpu": True, "logging_steps": 1000}
    defaults |= {"per_device_train_batch_size": BATCH, "per_device_eval_batch_size": BATCH}
    saving = {"save_steps": save_every} if save_every else {"save_strategy": "no"}
    model, training_rows = model or Net(plant), samples(BATCH * batches)
    trained_on = {id(row["input_ids"]) for row in training_rows}

    def collate_rows(rows):
        if plant and id(rows[0]["input_ids"]) in trained_on:
            plant("data")
        return torch.utils.data.default_collate(rows)

    return Trainer(
        model=model,
        args=transformers.TrainingArguments(max_steps=steps, **defaults | saving | options),
        train_dataset=training_rows,
        eval_dataset=samples(BATCH * 2),
        data_collator=collate_rows,
        optimizers=(Adam(model.parameters(), plant), None),
        callbacks=[*callbacks, *([Hooks()] if plant else [])],
    )


def train(framework, callbacks, plant=None, steps=6, accumulate=1, validate_every=None, save_every=None, **options):
    """Trains in the current folder, and returns the trainer and the network. A validation has two batches."""
    torch.manual_seed(0)
    batches, resume = options.pop("batches", steps * accumulate), options.pop("resume", None)
    if framework == "transformers":
        if validate_every:
            options |= {"eval_strategy": "steps", "eval_steps": validate_every}
        trainer = hf_trainer(
            callbacks, plant, steps, batches, save_every, gradient_accumulation_steps=accumulate, **options
        )
        trainer.train(resume_from_checkpoint=resume)
        return trainer, trainer.model
    package = "lightning.pytorch" if framework == "lightning" else framework
    options |= {"val_check_interval": validate_every * accumulate} if validate_every else {"limit_val_batches": 0}
    trainer = lightning_trainer(callbacks, steps, save_every, package, accumulate_grad_batches=accumulate, **options)
    module = module_class(package)(plant)
    trainer.fit(module, loader(plant, batches), loader(None, 2), ckpt_path=resume)
    return trainer, module.net
