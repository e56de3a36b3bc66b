"""How much work a transformers Trainer's batch is: its samples, its tokens and its FLOPs."""

from typing import Any

from cofcallbacks.devices.base import Device
from cofcallbacks.recording.batches import BatchCounter


def _pad_token_id(trainer: Any) -> int | None:
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    pad_id = getattr(tokenizer, "pad_token_id", None)
    # Where the end-of-text token doubles as padding, it is real in a batch that has no mask.
    return pad_id if pad_id != getattr(tokenizer, "eos_token_id", None) else None


def model_flops(trainer: Any) -> tuple[str, float] | None:
    """Six per parameter and token, as the Trainer reckons. That holds only for one stack with every weight trained."""
    model = trainer.model
    if getattr(model, "main_input_name", None) != "input_ids" or not hasattr(model, "num_parameters"):
        return None
    parameters = model.num_parameters(exclude_embeddings=True)
    if parameters != model.num_parameters(only_trainable=True, exclude_embeddings=True):
        return None
    if getattr(model.config, "is_encoder_decoder", False) or any("expert" in n for n, _ in model.named_parameters()):
        return None
    return "padded_tokens", 6.0 * parameters


def counter(trainer: Any, device: Device) -> BatchCounter:
    return BatchCounter(device, _pad_token_id(trainer))


def data_ranks(trainer: Any) -> int:
    sharing = [getattr(trainer, name, lambda: 1)() for name in ("get_tp_size", "get_cp_size", "get_sp_size")]
    return int(max(1, trainer.args.world_size // (sharing[0] * sharing[1] * sharing[2])))
