"""The FLOPs behind MFU, against torch's own counter."""

import pytest
import transformers
from pytest import approx
from support.planted import BATCH, LENGTH, Plant, train
from support.simulated import Clock

from cofcallbacks import CofTimer, load_run

pytestmark = pytest.mark.trainer


def test_mfu_from_the_models_own_estimate():
    config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=16, vocab_size=16, n_positions=LENGTH)
    clock, model = Clock(), transformers.GPT2LMHeadModel(config)
    timer = CofTimer(peak_flops=1e9, device=clock.device())
    train("transformers", [timer], Plant(clock.sleep, optimizer=0.01), model=model)
    flops = 6 * model.num_parameters(exclude_embeddings=True) * BATCH * LENGTH
    summary = load_run(".").summary
    assert (summary["mfu"], summary["mfu_basis"]["source"]) == (approx(flops / 0.01 / 1e9), "the model's own estimate")
