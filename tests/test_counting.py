"""What counts as a sample, with Lightning's real loaders."""

import pytest
import torch
from support.planted import lightning_trainer, module_class
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from cofcallbacks import CofTimer, load_run
from cofcallbacks.devices.base import Device
from cofcallbacks.recording.batches import BatchCounter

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


IDS = torch.tensor([[5, 6, 0, 0], [5, 6, 7, 0]])


@pytest.mark.parametrize(
    ("batch", "pad_id", "counts"),
    [
        ({"input_ids": IDS, "attention_mask": IDS != 0, "pixels": torch.ones(9, 3)}, None, (2, 5, 8)),
        ({"input_ids": IDS}, 0, (2, 5, 8)),
        ({"input_ids": IDS}, None, (2, 8, 8)),
        ({"input_ids": IDS, "attention_mask": torch.ones(2, 1, 4, 4)}, None, (2, None, 8)),
        ({"input_ids": torch.ones(1, 5), "position_ids": torch.tensor([[0, 1, 0, 1, 2]])}, None, (2, 5, 5)),
        (({"input_ids": IDS, "attention_mask": IDS != 0}, torch.ones(2)), None, (2, 5, 8)),
        ((torch.ones(3, 2), [torch.ones(3), torch.tensor(1.0)]), None, (3, None, None)),
        (([torch.ones(3, 9, 9)] * 2, [{"boxes": torch.ones(5, 4)}] * 2), None, (None, None, None)),
        ({"query": {"input_ids": IDS}, "answer": {"input_ids": IDS[:, :3]}}, 0, (2, 10, 14)),
        (({"input_ids": IDS}, torch.ones(20)), 0, (None, 5, 8)),
        ("text", None, (None, None, None)),
    ],
)
def test_counting_a_batch(batch, pad_id, counts):
    assert BatchCounter(Device(), pad_id).count(batch) == (counts, False)
