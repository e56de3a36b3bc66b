"""One table for each framework: the names of its settings, its terms, and the sentences that it words otherwise."""

from collections.abc import Mapping
from typing import NamedTuple

from cofcallbacks.analysis.advice.on_memory import Remedy as MemoryRemedy
from cofcallbacks.analysis.advice.on_restarts import Remedy as RestartRemedy
from cofcallbacks.analysis.advice.on_time import Remedy
from cofcallbacks.analysis.advice.sentences import Note, Sentence
from cofcallbacks.schema.status import Setting


class Framework(NamedTuple):
    # Its name for each of our settings that it calls otherwise. A value is recorded under either name.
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
    settings={
        "threads": "torch.set_num_threads",
        "detect_anomaly": "torch.autograd.set_detect_anomaly",
        "gc_freeze": "gc.freeze",
        "flush_denormal": "torch.set_flush_denormal",
        "tf32": "torch.set_float32_matmul_precision",
        "precision": "torch.autocast",
        "fused_optimizer": "fused",
    },
    terms={
        "add_memory": "add CofMem()",
        "add_stacks": "add CofStacks()",
        "add_profiler": "add CofProfiler()",
        "other_code": "Code outside the known phases",
        "outside_steps": "outside steps",
        "after_backward": "the code after it",
        "accumulate_more": "accumulate gradients over more batches",
        "accumulating": "gradient accumulation under DDP's `no_sync()`",
        "compiling": 'torch.compile(mode="reduce-overhead")',
        "light_optimizer": "an 8-bit optimizer or Adafactor",
        "sharding": "`torch.distributed.fsdp.fully_shard`",
        "saving_every": "",
    },
    sentences={},
)
_FABRIC = _TORCH.but(
    settings={"precision": "precision"},
    terms={
        "accumulating": "gradient accumulation under `fabric.no_backward_sync`",
        "sharding": '`Fabric(strategy="fsdp")`',
    },
    sentences={Note.NO_PROCESS_GROUP: "Fabric needs `devices` and `num_nodes`"},
)
_ACCELERATE = _TORCH.but(
    settings={"accumulation": "gradient_accumulation_steps", "precision": "mixed_precision"},
    terms={
        "accumulate_more": "raise {accumulating}",
        "accumulating": "`Accelerator(gradient_accumulation_steps=...)`{accumulation:now}",
        "sharding": "`Accelerator(fsdp_plugin=...)`",
    },
)
_DEEPSPEED_ENGINE = _TORCH.but(
    terms={
        "accumulate_more": "raise {accumulating}",
        "accumulating": "`gradient_accumulation_steps` in DeepSpeed's config",
    },
)
_TRAINER = _TORCH.but(
    terms={
        "other_code": "Logging, callbacks and hooks",
        "outside_steps": "between or after epochs",
        "after_backward": "a callback",
        "accumulate_more": "raise {accumulation}",
        "accumulating": "{accumulation}",
    },
    sentences={
        Remedy.CHECK_RANKS_OWN_CODE: "Look for logging or a callback that runs on that rank alone.",
        Note.NO_STEP: "The trainer made no update, so there was none to time.",
        Note.NO_COPY: "the trainer made no copy of its own; a copy inside the loader counts as data",
        Note.NO_SAMPLES: (
            "a batch's tensors shared no length that fits the batch_size; pass CofTimer(count_samples=...)"
        ),
        Note.NO_TOKENS: "a batch had no input_ids with an attention_mask; pass CofTimer(count_tokens=...)",
        Note.NO_PROCESS_GROUP: "Lightning needs `devices`, and transformers on CPUs `use_cpu`",
    },
)
_LIGHTNING = _TRAINER.but(
    settings={
        "accumulation": "accumulate_grad_batches",
        "detect_anomaly": "detect_anomaly",
        "precision": "precision",
        "progress_bar": "enable_progress_bar",
        "validation_schedule": "val_check_interval",
        "validation_epochs": "check_val_every_n_epoch",
        "validation_batches": "limit_val_batches",
        "save_steps": "every_n_train_steps",
    },
    terms={"sharding": 'strategy="fsdp"', "saving_every": ", with ModelCheckpoint's {save_steps:name}"},
    sentences={
        RestartRemedy.BEGIN_TO_SAVE: (
            'Save with `ModelCheckpoint(every_n_train_steps=..., save_last=True)`, and pass `ckpt_path="last"` to fit.'
        ),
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
        "pin_memory": "dataloader_pin_memory",
        "accumulation": "gradient_accumulation_steps",
        "log_every_n_steps": "logging_steps",
        "progress_bar": "disable_tqdm",
        "find_unused_parameters": "ddp_find_unused_parameters",
        "fused_optimizer": "optim",
        "precision": "bf16",
        "tf32": "tf32",
        "validation_schedule": "eval_strategy",
        "validation_steps": "eval_steps",
        "save_schedule": "save_strategy",
    },
    terms={
        "compiling": "`torch_compile`",
        "light_optimizer": 'optim="adafactor" or "adamw_bnb_8bit"',
        "sharding": "the fsdp argument",
        "saving_every": ', with `save_strategy="steps"` and {save_steps:name}',
    },
    sentences={
        RestartRemedy.BEGIN_TO_SAVE: (
            'Save with `save_strategy="steps"` and {save_steps}, and pass `resume_from_checkpoint` to train.'
        ),
        Remedy.VALIDATE_LESS: "Validate less often with {validation_steps}, or on less with a smaller `eval_dataset`.",
        Remedy.VALIDATE_FEWER_EPOCHS: (
            "Validate less often with {validation_schedule}, or on less with a smaller `eval_dataset`."
        ),
        Remedy.SAVE_LESS: "Save less often with {save_schedule}, or save less with `save_only_model`.",
        Remedy.SAVE_FEWER_STEPS: "Save less often with {save_steps}, or save less with `save_only_model`.",
        Remedy.PAD_LESS: "Pad in the collator, not to max_length, and group batches by length.",
        MemoryRemedy.SMALLER_EVALUATION: (
            "Lower per_device_eval_batch_size, or set eval_accumulation_steps so that predictions leave the device."
        ),
    },
)

_FRAMEWORKS = {
    "fabric": _FABRIC,
    "accelerate": _ACCELERATE,
    "lightning": _LIGHTNING,
    "transformers": _TRANSFORMERS,
}
# For a script that knows nothing of us. `-p` replaces the default providers, so it names them too.
LAUNCHED_TERMS = {
    "add_memory": "run it with `-p time,mem`",
    "add_stacks": "run it with `-p time,mem,stacks`",
    "add_profiler": "run it with `-p time,mem,profile`",
}


def _under_deepspeed(framework: Framework, zero_stage: Setting) -> Framework:
    """It does the sharding and the saving, in any framework."""
    sentences = {Remedy.SAVE_LESS: "Save less often.", **framework.sentences}
    if zero_stage == 3:  # There is nothing left to shard.
        sentences[MemoryRemedy.LIGHTER_OPTIMIZER] = (
            "Use {light_optimizer}, or set `offload_optimizer` in DeepSpeed's config."
        )
        sentences[MemoryRemedy.LIGHTER_WEIGHTS] = (
            "Keep the weights in bf16, train fewer of them (LoRA), or set `offload_param` in DeepSpeed's config."
        )
    return framework.but(terms={"sharding": "a higher ZeRO stage{zero_stage:now}"}, sentences=sentences)


def framework_of(name: str | None, zero_stage: Setting = None) -> Framework:
    """Plain PyTorch where we know no other, since those terms hold everywhere."""
    if zero_stage is None:
        return _FRAMEWORKS.get(name or "", _TORCH)
    return _under_deepspeed(_FRAMEWORKS.get(name or "", _DEEPSPEED_ENGINE), zero_stage)
