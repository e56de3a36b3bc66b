"""Counting on the simulated GPU, and on the real one where there is one."""

import contextlib

import pytest
import torch
from pytest import approx
from support import texts
from support.planted import lightning_trainer, module_class
from torch import nn
from torch.utils.data import DataLoader

from cofcallbacks import CofTimer, load_run
from cofcallbacks.counting.batches import BatchCounter
from cofcallbacks.counting.texts import Conventions

IDS = [[5, 6, 0, 0], [5, 6, 7, 0]]
PACKED, POSITIONS = [[5, 6, 7, 5, 6, 0, 0, 0]], [[0, 1, 2, 0, 1, 0, 1, 2]]
# What is known, the batch, and its samples and tokens.
BATCHES = {
    "a mask": ({}, {"input_ids": IDS, "attention_mask": IDS}, (2, 5)),
    "a pad token": ({"pad_id": 0}, {"input_ids": IDS}, (2, 5)),
    "labels": ({"labels_show_length": True}, {"input_ids": IDS, "labels": [[5, 6, -100, -100]] * 2}, (2, 4)),
    "two texts": ({"pad_id": 0}, {"a_input_ids": IDS, "b_input_ids": IDS}, (2, 10)),
    "targets": ({"pad_id": 0, "has_decoder": True}, {"input_ids": IDS, "labels": [[3, -100], [3, 4]]}, (2, 8)),
    "positions": ({}, {"input_ids": PACKED, "position_ids": POSITIONS}, (3, 8)),
    "an additive mask": (
        {},
        {"input_ids": PACKED, "attention_mask": [[0.0] * 5 + [-1e4] * 3], "seq_idx": [[0] * 8]},
        (1, 5),
    ),
    "padded positions": ({"pad_id": 0}, {"input_ids": PACKED, "position_ids": POSITIONS}, (2, 5)),
    "masked positions": ({}, {"input_ids": PACKED, "position_ids": POSITIONS, "attention_mask": PACKED}, (2, 5)),
    "flattened": ({"never_pads": True}, {"input_ids": PACKED, "position_ids": POSITIONS}, (3, 8)),
    "lengths": ({}, {"input_ids": PACKED, "cu_seq_lens_q": [0, 3, 5, 5]}, (2, 5)),
    "numbers": ({"pad_id": 0}, {"input_ids": PACKED, "seq_idx": [[0, 0, 0, 1, 1, -1, -1, -1]]}, (2, 5)),
}


@contextlib.contextmanager
def never_waiting(gpu):
    """The host must get through while the device is still busy with earlier work."""
    gpu.busy(0.5)
    busy = gpu.cuda.Event()
    busy.record()
    yield
    assert not busy.query()
    gpu.cuda.synchronize()


def test_no_kind_of_batch_waits_for_the_device(gpu):
    def fail(error):
        raise error

    cases = {}
    for name, (known, batch, _) in BATCHES.items():
        known = Conventions(**known)
        collator = type("DataCollatorWithFlattening", (), {})() if known.never_pads else None
        setup = (known, [DataLoader(range(9), 2, collate_fn=collator)])
        counter = BatchCounter(gpu.device(), lambda setup=setup: setup)
        counter.on_error, counter.counts_packed_pairs = fail, True
        cases[name] = counter, {key: torch.tensor(value, device=gpu.kind) for key, value in batch.items()}

    def count_all():
        return {name: counter.count(batch) for name, (counter, batch) in cases.items()}

    # The first call of a kernel loads it, and the first pinned memory is allocated. Both may wait, once.
    count_all()
    gpu.cuda.synchronize()
    with never_waiting(gpu):
        found = count_all()
    assert {on_device for _, on_device in found.values()} == {gpu.is_real}
    assert {name: (int(counts[0]), int(counts[1])) for name, (counts, _) in found.items()} == {
        name: expected for name, (*_, expected) in BATCHES.items()
    }
    sizes = cases["positions"][0].sizes
    assert sizes.packed_pairs / sizes.packed_tokens == (9 + 4 + 9) / 8


def fit(gpu, network, batch, steps=4):
    """Trains in bf16 with the FLOPs counted, where `network(batch)` gives the loss."""

    class Module(module_class()):
        def training_step(self, batch, batch_idx):
            gpu.busy(0.001)
            return self.network(batch)

    module = Module(None)
    module.network = network
    timer = CofTimer(flops_per_step="count", peak_flops=1e15)
    options = gpu.trainer_options("lightning") | {"precision": "bf16-mixed", "limit_val_batches": 0}
    lightning_trainer([timer], steps, **options).fit(module, DataLoader([batch] * steps, None))
    return load_run(".")


class Loss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, batch):
        return self.model(input_ids=batch["input_ids"], labels=batch["labels"]).loss


@pytest.mark.parametrize("checkpointing", [False, True])
def test_grouped_query_attention_in_a_fused_kernel(gpu, checkpointing):
    batch, model = texts.full_batch(2, 256), texts.llama("sdpa")
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    record = fit(gpu, Loss(model.train()), batch)
    assert texts.recorded_flops(record) == approx(texts.torchs_flops(texts.llama(), batch), rel=0.01)


def test_inductor_compiles_after_the_count(gpu):
    torch.compiler.reset()

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(64, 32)
            self.register_buffer("compiled_calls", torch.zeros(()))

        def forward(self, batch):
            if torch.compiler.is_compiling():
                self.compiled_calls.add_(1)
            return self.layer(batch).relu().sum()

    network = Network()
    record = fit(gpu, torch.compile(network, fullgraph=True, backend=gpu.compiler), torch.ones(16, 64))
    assert network.compiled_calls.item() == 3
    assert texts.recorded_flops(record) == approx(2 * 2 * 16 * 64 * 32)


def test_flex_attention_stays_fused_while_the_rest_is_counted(gpu):
    from torch.nn.attention.flex_attention import flex_attention

    torch.compiler.reset()
    heads, length = 4, 8192 if gpu.is_real else 128
    attend = torch.compile(flex_attention, dynamic=False, backend=gpu.compiler)

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(64, 64)

        def forward(self, batch):
            query = self.layer(batch)
            given = query if gpu.is_real else query.detach()  # On a CPU it has no backward pass.
            return (query + attend(given, given * 0.5, given * 2)).square().mean()

    if gpu.is_real:
        torch.cuda.reset_peak_memory_stats()
        before_bytes = torch.cuda.memory_allocated()
    network = Network()
    weights = network.layer.weight.detach().clone()
    summary = fit(gpu, network, torch.randn(1, heads, length, 64), steps=3).summary
    assert (summary["steps"], summary["mfu"], "FlexAttention skips" in summary["unmeasured"]["mfu"]) == (3, None, True)
    assert (network.layer.weight.cpu() - weights).abs().max().item() == approx(0.03, rel=0.2)  # Three steps of Adam.
    if gpu.is_real:
        # The scores alone would take 1 GiB in fp32.
        assert torch.cuda.max_memory_allocated() - before_bytes < 2**29
