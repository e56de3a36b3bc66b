"""One table for each framework: the names of its settings, its terms, and the sentences that it words otherwise."""

from collections.abc import Mapping
from typing import NamedTuple

from cofcallbacks.analysis.advice.sentences import Remedy, Sentence


class Framework(NamedTuple):
    # Its name for each of our settings, which is also the name under which the value is recorded.
    settings: Mapping[str, str]
    # Parts of sentences. They may name settings.
    terms: Mapping[str, str]
    sentences: Mapping[Sentence, str]

    def but(
        self,
        settings: Mapping[str, str] | None = None,
        terms: Mapping[str, str] | None = None,
        sentences: Mapping[Sentence, str] | None = None,
    ) -> "Framework":
        return Framework(
            {**self.settings, **(settings or {})},
            {**self.terms, **(terms or {})},
            {**self.sentences, **(sentences or {})},
        )


_TORCH = Framework(
    settings={name: name for name in ("batch_size", "num_workers", "persistent_workers", "iterable_dataset")},
    terms={
        "other_code": "Code outside the known phases",
        "after_backward": "the code after it",
        "accumulate_more": "accumulate gradients over more batches",
        "accumulating": "gradient accumulation under DDP's `no_sync()`",
        "compiling": 'torch.compile(mode="reduce-overhead")',
        "light_optimizer": "an 8-bit optimizer or Adafactor",
        "sharding": "`torch.distributed.fsdp.fully_shard`",
    },
    sentences={},
)
_TRAINER = _TORCH.but(
    terms={
        "other_code": "Logging, callbacks and hooks",
        "after_backward": "a callback",
        "accumulate_more": "raise {accumulation}",
        "accumulating": "{accumulation}",
    },
    sentences={
        Remedy.SPLIT_OTHER: 'Find the slow one with `with coftimer("name"):`.',
        Remedy.CHECK_RANKS_OWN_CODE: "Look for logging or a callback that runs on that rank alone.",
    },
)
_LIGHTNING = _TRAINER.but(
    settings={
        "accumulation": "accumulate_grad_batches",
        "validation_schedule": "val_check_interval",
        "validation_epochs": "check_val_every_n_epoch",
        "validation_batches": "limit_val_batches",
    },
    terms={"sharding": 'strategy="fsdp"'},
    sentences={
        Remedy.VALIDATE_LESS: "Validate less often with {validation_schedule}, or on less with {validation_batches}.",
        Remedy.VALIDATE_FEWER_EPOCHS: (
            "Validate less often with {validation_epochs}, or on less with {validation_batches}."
        ),
        Remedy.SAVE_LESS: (
            "Save less often with ModelCheckpoint's `every_n_train_steps` or `every_n_epochs`, "
            "or use AsyncCheckpointIO."
        ),
    },
)
_TRANSFORMERS = _TRAINER.but(
    settings={
        "batch_size": "per_device_train_batch_size",
        "num_workers": "dataloader_num_workers",
        "persistent_workers": "dataloader_persistent_workers",
        "accumulation": "gradient_accumulation_steps",
        "validation_schedule": "eval_strategy",
        "validation_steps": "eval_steps",
        "save_schedule": "save_strategy",
        "save_steps": "save_steps",
    },
    terms={
        "compiling": "`torch_compile`",
        "light_optimizer": 'optim="adafactor" or "adamw_bnb_8bit"',
        "sharding": "the fsdp argument",
    },
    sentences={
        Remedy.VALIDATE_LESS: "Validate less often with {validation_steps}, or on less with a smaller `eval_dataset`.",
        Remedy.VALIDATE_FEWER_EPOCHS: (
            "Validate less often with {validation_schedule}, or on less with a smaller `eval_dataset`."
        ),
        Remedy.SAVE_LESS: "Save less often with {save_schedule}, or save less with `save_only_model`.",
        Remedy.SAVE_FEWER_STEPS: "Save less often with {save_steps}, or save less with `save_only_model`.",
        Remedy.PAD_LESS: (
            "Pad in the collator, not to max_length, and group batches by length, "
            "or pack with DataCollatorWithFlattening."
        ),
        Remedy.SMALLER_EVALUATION: (
            "Lower per_device_eval_batch_size, or set eval_accumulation_steps so that predictions leave the device."
        ),
    },
)

FRAMEWORKS = {"torch": _TORCH, "lightning": _LIGHTNING, "transformers": _TRANSFORMERS}


def framework_of(name: str | None) -> Framework:
    """Plain PyTorch where we do not know it, since those terms hold everywhere."""
    return FRAMEWORKS.get(name or "", _TORCH)
