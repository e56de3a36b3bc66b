"""Tiny real tokenizers, models and trainers for the tests of counting. Nothing is downloaded."""

import torch
import transformers

PAD, EOS = 0, 1
WORDS = ["pad", "eos", *"abcdefghijklmn"]


def tokenizer(pad="pad", **options):
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: id_ for id_, word in enumerate(WORDS)}, "n"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    options = {"pad_token": pad, "eos_token": "eos", "model_input_names": ["input_ids", "attention_mask"]} | options
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **options)


def rows(*lengths):
    """Texts of these lengths, each of which ends with the end-of-text token."""
    return [{"input_ids": [2 + place % 13 for place in range(length - 1)] + [EOS]} for length in lengths]


def llama(attention="eager", **sizes):
    """With grouped-query attention."""
    defaults = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    defaults |= {"num_attention_heads": 4, "num_key_value_heads": 2, "use_cache": False}
    config = transformers.LlamaConfig(**defaults | sizes, attn_implementation=attention)
    return transformers.LlamaForCausalLM(config)


def arguments(kind=None, **options):
    defaults = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "bf16": False, "save_strategy": "no"}
    defaults |= {"per_device_train_batch_size": 4, "num_train_epochs": 1}
    return (kind or transformers.TrainingArguments)(".", **defaults | options)


def torchs_flops(model, batch):
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        model.train()(**batch).loss.backward()
    return counter.get_total_flops()


def full_batch(size, length):
    ids = torch.arange(size * length).view(size, length) % 13 + 2
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}


def as_rows(batch):
    return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]


def recorded_flops(run):
    """Of the steady steps' mean, on one rank, worked back from the MFU as a user sees it."""
    summary = run.summary
    assert summary["mfu"] is not None, summary["unmeasured"]["mfu"]
    return summary["mfu"] * summary["mfu_basis"]["peak_flops"] * summary["step_s"]["mean"]
