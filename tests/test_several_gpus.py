"""One process on several GPUs: DataParallel, which is transformers' default, and a model spread over them."""

import time
from types import SimpleNamespace

import pytest
import torch
from pytest import approx
from support.planted import Plant, hf_trainer
from support.rigs import Simulated
from support.simulated import Gpu

from cofcallbacks import CofEnergy, CofMem, CofTimer, load_run
from cofcallbacks.devices import choice
from cofcallbacks.schema import GIB


@pytest.mark.parametrize("way", ["DataParallel", "device_map", "placed by a LightningModule"])
def test_memory_energy_and_mfu_are_of_all_the_gpus(way, nvml, monkeypatch):
    gpu = Gpu(others=[Gpu(uuid="bbbb")])
    rig = Simulated(monkeypatch, gpu)
    gpu.allocate(10 * GIB)
    gpu.cards[1].allocate(30 * GIB)
    plant = Plant(actions={"forward": lambda call: (gpu.launch(0.25, 0.25), time.sleep(0.25))})
    callbacks = [CofTimer(flops_per_step=0.1 * 989e12), CofMem(), CofEnergy()]
    if way == "DataParallel":
        trainer = hf_trainer(callbacks, plant, steps=8, batches=16)
        trainer.args._n_gpu = 2  # What the Trainer counts where it sees two.
        trainer.train()
    else:
        adapter, framework = ("hf.job", "transformers") if way == "device_map" else ("lightning.adapter", "lightning")
        monkeypatch.setattr(f"cofcallbacks.adapters.{adapter}.gpus_of", lambda model: [0, 1], raising=False)
        rig.train(framework, callbacks, plant, steps=8)
    summary = load_run(".").summary
    assert (summary["peak_memory_bytes"], summary["memory"]["limit_bytes"]) == (40 * GIB, 160 * GIB)
    assert [device["peak_bytes"] for device in summary["memory"]["devices"]] == [10 * GIB, 30 * GIB]
    watts = {device["device"]: device["energy_j"] / device["covered_s"] for device in summary["energy_devices"]}
    assert watts == approx({"GPU-aaaa": 300, "GPU-bbbb": 100}, rel=0.1)
    assert summary["mfu"] == approx(0.1 / 0.25 / 2)


def test_the_gpus_that_a_model_is_on(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    model = torch.nn.Sequential(torch.nn.DataParallel(torch.nn.Identity()))
    assert choice.gpus_of(model) == []
    model[0].device_ids = [0, 3]
    places = ["cuda:1", "cpu", "meta", "cuda:3"]
    model.parameters = lambda: [SimpleNamespace(device=torch.device(place)) for place in places]
    assert choice.gpus_of(model) == [0, 1, 3]
