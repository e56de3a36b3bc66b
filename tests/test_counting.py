"""What counts as a sample, with Lightning's real loaders."""

import pytest
import torch
from support.planted import lightning_trainer, module_class
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from cofcallbacks import CofTimer, load_run

pytestmark = pytest.mark.trainer

IMAGES = [torch.ones(3, 5, 5)] * 20
TEXTS = [{"input_ids": torch.ones(7), "attention_mask": torch.ones(7)}] * 4


@pytest.mark.parametrize(
    ("loaders", "samples", "tokens"),
    [
        (DataLoader(IMAGES, 8), 20, None),
        (DataLoader(IMAGES, 32), 20, None),
        (DataLoader(IMAGES, 8, collate_fn=list), None, None),
        (DataLoader([torch.ones(25)] * 16, 8, collate_fn=pad_sequence), None, None),
        ({"images": DataLoader(IMAGES, 10), "texts": DataLoader(TEXTS, 2)}, 24, 28),
    ],
    ids=["a short last batch", "only a short batch", "a list of images", "the sequence first", "two loaders"],
)
def test_a_count_is_right_or_null(loaders, samples, tokens):
    class Module(module_class()):
        def training_step(self, batch, batch_idx):
            return next(self.parameters()).sum()

    lightning_trainer([CofTimer()], max_epochs=1, limit_val_batches=0).fit(Module(None), loaders)
    summary = load_run(".").summary
    assert (summary["samples"], summary["tokens"]) == (samples, tokens)
