"""What counts as a sample and as a token, with real loaders, collators and trainers."""

import inspect
import sys
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support import texts
from support.planted import lightning_trainer, module_class
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import BatchSampler, DataLoader, default_collate

from cofcallbacks import CofTimer, load_run
from cofcallbacks.counting.batches import BatchCounter
from cofcallbacks.devices.base import Device

pytestmark = pytest.mark.trainer

IMAGES = [torch.ones(3, 5, 5)] * 20
TEXTS = [{"input_ids": torch.ones(7), "attention_mask": torch.ones(7)}] * 4
PADDED = [{"input_ids": torch.tensor([5] * 10 + [texts.PAD] * 90)}] * 16
IDS = torch.tensor([[5, 6, 0, 0], [5, 6, 7, 0]])


def counts():
    summary = load_run(".").summary
    return summary["samples"], summary["tokens"]


def fit(loaders, **attributes):
    class Module(module_class()):
        def training_step(self, batch, batch_idx):
            return next(self.parameters()).sum()

    module = Module(None)
    for name, value in attributes.items():
        setattr(module, name, value)
    lightning_trainer([CofTimer()], max_epochs=1, limit_val_batches=0).fit(module, loaders)
    return counts()


def count(batch, collator=None, size=None):
    counter = BatchCounter(Device(), None)
    counter.expect([DataLoader(range(1000), size, collate_fn=collator)])
    found, on_device = counter.count(batch)
    assert not on_device
    return found


def drops_bad_samples(rows):
    return default_collate([row[:2] for row in rows if row[2]])


def sequence_first(rows):
    ids = pad_sequence(rows)
    return {"input_ids": ids, "attention_mask": ids != 0}


def of_lengths(*lengths):
    """Batches of four sequences."""
    return [torch.ones(length) for length in lengths for _ in range(4)]


def made(size, **row):
    """Ten batches, each of `size` such rows."""
    return DataLoader([{key: torch.tensor(value) for key, value in row.items()}] * 10 * size, size)


def turned(rows):
    return {key: value.T for key, value in default_collate(rows).items()}


def detection(count, size):
    data = [(torch.ones(3, 5, 5), {"boxes": torch.ones(2, 4)})] * count
    return DataLoader(data, size, collate_fn=lambda rows: tuple(zip(*rows, strict=True)))


@dataclass
class Pictures:
    pixels: torch.Tensor


LOADERS = {
    "a short last batch": (DataLoader(IMAGES, 8), 20, None),
    "only a short batch": (DataLoader(IMAGES, 32), 20, None),
    "a short first batch": (
        DataLoader([(torch.ones(8), 1, index != 2) for index in range(24)], 8, collate_fn=drops_bad_samples),
        23,
        None,
    ),
    "as many features as samples": (DataLoader([torch.ones(8)] * 20, 8), 20, None),
    "a list of images": (DataLoader(IMAGES, 8, collate_fn=list), 20, None),
    "images and their boxes": (
        DataLoader([(image, {"boxes": torch.ones(2, 4)}) for image in IMAGES], 8, collate_fn=lambda r: [*zip(*r)]),  # noqa: B905
        20,
        None,
    ),
    "strings": (DataLoader(["text"] * 20, 16), 20, None),
    "a dataclass": (DataLoader(IMAGES, 8, collate_fn=lambda rows: Pictures(torch.stack(rows))), 20, None),
    "the sequence first": (
        DataLoader([torch.ones(25)] * 8 + [torch.ones(5)] * 12, 8, collate_fn=pad_sequence),
        20,
        None,
    ),
    "the sequence first, from a batch sampler": (
        DataLoader([torch.ones(100)] * 8, batch_sampler=BatchSampler(range(8), 8, False), collate_fn=pad_sequence),
        8,
        None,
    ),
    "a text with the sequence first": (DataLoader([torch.ones(100)] * 8, 8, collate_fn=sequence_first), 8, 800),
    "the sequence first, in listed batches": (
        DataLoader([torch.ones(100)] * 8, batch_sampler=[range(5), range(5, 8)], collate_fn=sequence_first),
        8,
        800,
    ),
    "short sequences first": (DataLoader([torch.ones(5)] * 16, 8, collate_fn=pad_sequence), 16, None),
    "either dimension": (DataLoader([torch.ones(5)] * 16, 8, collate_fn=sequence_first), None, 80),
    "all in one row": (DataLoader([torch.ones(9)] * 16, 8, collate_fn=lambda rows: torch.cat(rows)[None]), None, None),
    "ids without a mask": (DataLoader(PADDED, 8), 16, None),
    "a square batch, then short sequences first": (
        DataLoader(of_lengths(4, 2, 3), 4, collate_fn=pad_sequence),
        12,
        None,
    ),
    "a square batch, then either dimension": (DataLoader(of_lengths(4, 2, 3), 4, collate_fn=sequence_first), None, 36),
    "a square batch, then long ones": (DataLoader(of_lengths(4, 9, 3), 4, collate_fn=sequence_first), 12, 64),
    "square batches and a short last one": (DataLoader([torch.ones(8)] * 20, 8, collate_fn=torch.stack), 20, None),
    "the same with the sequence first": (DataLoader([torch.ones(8)] * 20, 8, collate_fn=sequence_first), 20, 160),
    "as many images as fields": (detection(21, 2), 21, None),
    "as many images as channels": (DataLoader(IMAGES, 3, collate_fn=list), 20, None),
    "positions with the sequence first": (
        DataLoader(made(4, input_ids=[5] * 6, position_ids=[0, 1, 2] * 2).dataset, 4, collate_fn=turned),
        80,
        None,
    ),
    "positions in a square": (
        DataLoader(made(4, input_ids=[5] * 4, position_ids=[0, 1, 2, 3]).dataset, 4, collate_fn=turned),
        None,
        None,
    ),
    "padded on the left": (made(1, input_ids=[0, 0, 5], attention_mask=[0, 0, 1], position_ids=[0, 1, 2]), 10, 10),
    "a hole in the mask": (made(2, input_ids=[5] * 4, attention_mask=[1, 0, 1, 1], position_ids=[0, 0, 1, 2]), 20, 60),
    "packed rows with a mask": (
        made(4, input_ids=[5] * 6, attention_mask=[1] * 5 + [0], position_ids=[7, 8, 0, 1, 2, 0]),
        80,
        200,
    ),
    "positions that may run through padding": (made(1, input_ids=[5, 5, 0], position_ids=[0, 1, 2]), 10, None),
    "ends for each row": (made(4, input_ids=[5] * 6, cu_seq_lens_q=[0, 2, 5, -1]), 80, 200),
    "an additive mask": (made(4, input_ids=[5, 0, 0], attention_mask=[0.0, -1e4, -torch.inf]), 40, 40),
    "an additive mask without padding": (made(4, input_ids=[5, 5], attention_mask=[0.0, 0.0]), 40, 80),
    "a mask of floats": (made(4, input_ids=[5, 0, 0], attention_mask=[1.0, 0.0, 0.0]), 40, 40),
    "two loaders": ({"images": DataLoader(IMAGES, 10), "texts": DataLoader(TEXTS, 2)}, 24, 28),
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_count_is_right_or_null(name):
    loaders, *expected = LOADERS[name]
    assert fit(loaders) == tuple(expected)


def test_a_square_batch_does_not_settle_the_layout():
    fit(DataLoader(of_lengths(2, 4, 3), 4, collate_fn=sequence_first))
    assert load_run(".").table("steps")["samples"].fillna(0).tolist() == [0, 4, 0]


def test_positions_do_not_show_padding_that_is_the_end_of_text_token():
    loader = made(2, input_ids=[5, 1, 1, 1], position_ids=[0, 1, 2, 3])
    assert fit(loader, tokenizer=texts.tokenizer(pad="eos")) == (20, None)


def test_the_summary_says_why_a_count_is_null():
    fit(LOADERS["either dimension"][0])
    assert "5 by 8 could have its samples along either dimension" in load_run(".").summary["unmeasured"]["samples"]


def test_the_modules_tokenizer_tells_the_padding_of_ids_without_a_mask():
    assert fit(DataLoader(PADDED, 8), tokenizer=texts.tokenizer()) == (16, 160)
    assert fit(DataLoader(PADDED, 8), tokenizer=texts.tokenizer(pad="eos")) == (16, None)


def test_a_tokenizers_output_in_lightning():
    collate = partial(texts.tokenizer(), padding=True, return_tensors="pt")
    assert fit(DataLoader(["a b c", "a", "a b c d e"] * 3, 4, collate_fn=collate)) == (9, 27)


def test_without_a_batch_size_a_sequence_first_model_gets_no_guess():
    loader = DataLoader([torch.ones(100, 8)] * 2, None)
    assert fit(loader, rnn=torch.nn.LSTM(1, 1)) == (None, None)
    assert fit(loader, rnn=torch.nn.LSTM(1, 1, batch_first=True)) == (200, None)


@pytest.mark.parametrize(
    ("batch", "expected"),
    [
        ({"input_ids": IDS, "attention_mask": IDS != 0, "pixels": torch.ones(9, 3)}, (2, 5, 8)),
        ({"input_ids": IDS}, (2, None, 8)),
        ({"input_ids": IDS, "attention_mask": torch.ones(2, 1, 4, 4)}, (2, None, 8)),
        (({"input_ids": IDS, "attention_mask": IDS != 0}, torch.ones(2)), (2, 5, 8)),
        (({"input_ids": IDS, "attention_mask": IDS != 0}, torch.ones(20)), (None, 5, 8)),
        ({"input_ids_a": IDS, "attention_mask_a": IDS, "b_input_ids": IDS, "b_attention_mask": IDS}, (2, 10, 16)),
        ({name: {"input_ids": IDS, "attention_mask": IDS} for name in ("query", "answer")}, (2, 10, 16)),
        ((torch.ones(3, 2), [torch.ones(3), torch.tensor(1.0)]), (3, None, None)),
        (([torch.ones(3, 9, 9)] * 2, [{"boxes": torch.ones(5, 4)}] * 2), (None, None, None)),
        ([torch.ones(3, 9, 9)] * 5, (None, None, None)),
        ([{"input_ids": IDS, "attention_mask": IDS}] * 50, (2, None, None)),
        ("text", (None, None, None)),
    ],
)
def test_counting_a_batch(batch, expected):
    assert count(batch) == expected


def test_a_null_count_has_its_reason():
    counter = BatchCounter(Device(), None)
    counter.expect([DataLoader(range(100), 5)])
    counter.count({"input_ids": torch.ones(7, 3)})
    assert "batch size of 5; pass CofTimer(count_samples=" in counter.why_uncounted["samples"]
    assert "no attention_mask" in counter.why_uncounted["tokens"]


@pytest.mark.parametrize(
    "make",
    [
        lambda size: {"input_ids": [[1] * size] * 64, "labels": torch.ones(64)},
        lambda size: [{"words": ["a"] * size, "x": torch.ones(3)}] * size,
        lambda size: {f"feature {index}": torch.ones(64) for index in range(size)},
    ],
)
def test_the_cost_does_not_grow_with_a_batchs_python_contents(make, no_collections):
    def lines_run(batch):
        counter, lines = BatchCounter(Device(), None), []

        def trace(frame, event, argument):
            lines.append(event)
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            counter.count(batch)
        finally:
            sys.settrace(before)
        return len(lines)

    assert lines_run(make(2048)) == lines_run(make(128)) < 2000


def flattening(**options):
    if not options.keys() <= inspect.signature(transformers.DataCollatorWithFlattening).parameters.keys():
        pytest.skip("this transformers lacks the option")
    return transformers.DataCollatorWithFlattening(**options)


@pytest.mark.parametrize(
    ("options", "samples"),
    [
        ({}, 4),
        ({"position_ids_start": 2}, 4),
        ({"return_position_ids": False, "return_flash_attn_kwargs": True}, 4),
        ({"return_position_ids": False, "return_seq_idx": True}, 4),
        ({"return_position_ids": False}, None),
    ],
    ids=str,
)
def test_flattened_batches(options, samples):
    assert fit(DataLoader(texts.rows(5, 1, 9, 1) * 2, 4, collate_fn=flattening(**options))) == (samples and 8, 32)


@given(st.lists(st.integers(1, 9), max_size=5), st.integers(2, 9), st.integers(0, 2), st.integers(0, 44))
def test_packed_positions_may_start_anywhere_and_be_padded(lengths, last, start, padding):
    lengths = [*lengths, last]
    positions = torch.tensor([[start + place for length in lengths for place in range(length)] + [0] * padding])
    batch = {"input_ids": torch.ones_like(positions), "position_ids": positions}
    assert count(batch, size=8) == (len(lengths), sum(lengths), sum(lengths) + padding)


def test_seq2seq_counts_the_targets_and_their_padding(monkeypatch, tmp_path_factory):
    config = transformers.T5Config(vocab_size=16, d_model=8, d_kv=4, d_ff=8, num_layers=1, decoder_start_token_id=0)
    model = transformers.T5ForConditionalGeneration(config)
    pairs = zip(texts.rows(7, 3, 5, 5) * 2, texts.rows(2, 6, 3, 3) * 2, strict=True)
    data = [source | {"labels": target["input_ids"]} for source, target in pairs]
    for collators_model in (model, None):
        collator = transformers.DataCollatorForSeq2Seq(texts.tokenizer(), collators_model, pad_to_multiple_of=8)
        arguments = texts.arguments(transformers.Seq2SeqTrainingArguments)
        transformers.Seq2SeqTrainer(model, arguments, collator, data, callbacks=[CofTimer()]).train()
        assert counts() == (8, 40 + 28)
        assert load_run(".").table("steps")["padded_tokens"].sum() == 8 * 16
    monkeypatch.chdir(tmp_path_factory.mktemp("lightning"))
    assert fit(DataLoader(data, 4, collate_fn=collator), model=model) == (8, 40 + 28)


def test_a_causal_models_labels_are_no_second_text_and_show_the_length_without_a_mask():
    data = [row | {"labels": [-100, *row["input_ids"][1:]]} for row in texts.rows(7, 3, 5, 5)]
    masked = transformers.DataCollatorForSeq2Seq(texts.tokenizer())
    for collator in (masked, lambda rows: {key: masked(rows)[key] for key in ("input_ids", "labels")}):
        transformers.Trainer(texts.llama(), texts.arguments(), collator, data, callbacks=[CofTimer()]).train()
        assert counts() == (4, 20)


@pytest.mark.parametrize("pad", ["pad", "eos"])
@pytest.mark.parametrize(
    "options",
    [{"padding_free": True}, {"padding_free": True, "pad_to_multiple_of": 64}, {"packing": True, "max_length": 16}],
    ids=str,
)
def test_trls_sft_without_padding(options, pad):
    trl, datasets = pytest.importorskip("trl", "1.0"), pytest.importorskip("datasets")
    trl.SFTTrainer(
        texts.llama(),
        texts.arguments(trl.SFTConfig, **{"max_length": None} | options),
        train_dataset=datasets.Dataset.from_list(texts.rows(7, 3, 5, 9, 2) * 3),
        processing_class=texts.tokenizer(pad),
        callbacks=[CofTimer(peak_flops=1e12)],
    ).train()
    assert counts() == (15, 78)
    assert load_run(".").summary["mfu_basis"]["source"] == "the model's layers"


def test_dpo_counts_pairs_and_claims_no_estimate_of_its_two_models():
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    trl.DPOTrainer(
        texts.llama(),
        ref_model=texts.llama(),
        args=texts.arguments(trl.DPOConfig),
        train_dataset=datasets.Dataset.from_list([{"prompt": "a b", "chosen": " c d e ", "rejected": " f "}] * 9),
        processing_class=texts.tokenizer(),
        callbacks=[CofTimer(peak_flops=1e12)],
    ).train()
    # Each answer follows the prompt, and gains an end-of-text token.
    assert counts() == (9, 9 * (6 + 4))
    assert "DPOTrainer has its own" in load_run(".").summary["unmeasured"]["mfu"]


def test_sentence_transformers():
    library, datasets = pytest.importorskip("sentence_transformers"), pytest.importorskip("datasets")
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    config = transformers.BertConfig(vocab_size=16, hidden_size=12, num_hidden_layers=1, intermediate_size=8)
    transformers.BertModel(config).save_pretrained("bert")
    texts.tokenizer().save_pretrained("bert")
    model = library.SentenceTransformer("./bert", device="cpu", local_files_only=True)
    data = datasets.Dataset.from_dict({"anchor": ["a b", "a b c"] * 5, "positive": ["d", "d e f g"] * 5})
    library.SentenceTransformerTrainer(
        model=model,
        args=texts.arguments(library.SentenceTransformerTrainingArguments),
        train_dataset=data,
        loss=MultipleNegativesRankingLoss(model),
        callbacks=[CofTimer()],
    ).train()
    assert counts() == (10, 50)
