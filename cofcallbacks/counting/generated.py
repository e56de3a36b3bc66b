"""The new tokens in what a transformers model has generated: up to each row's first end-of-text token, and with it.

The count is a tensor on the model's device. Nothing here reads one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cofcallbacks.counting.texts import Uncounted


@dataclass(frozen=True)
class _Call:
    model: object
    arguments: Mapping[str, object]

    def option(self, name: str) -> object:
        """An argument wins over the configuration that was passed, and that over the model's own."""
        if name in self.arguments:
            return self.arguments[name]
        configs = (self.arguments.get("generation_config"), getattr(self.model, "generation_config", None))
        return next((value for config in configs if (value := getattr(config, name, None)) is not None), None)

    def ids(self, name: str) -> list[object]:
        value = self.option(name)
        if isinstance(value, Tensor):
            return list(value.flatten())
        return list(value) if isinstance(value, Sequence) else [] if value is None else [value]

    def tensor(self, *names: str) -> Tensor | None:
        return next((value for name in names if isinstance(value := self.arguments.get(name), Tensor)), None)


def _prompt_length(call: _Call, sequences: Tensor) -> int | Tensor:
    """Without a prompt, a row begins with a start token. A prompt of embeddings is not repeated in the result."""
    if getattr(getattr(call.model, "config", None), "is_encoder_decoder", False):
        reads_text = getattr(call.model, "main_input_name", "input_ids") == "input_ids"
        prompt = call.tensor("decoder_input_ids") if reads_text else call.tensor("decoder_input_ids", "input_ids")
        if prompt is None:
            return 1
        # The start token is put before a prompt that lacks it.
        return prompt.size(1) + (sequences[0, 0] != prompt[0, 0]).long()
    if (prompt := call.tensor("inputs", "input_ids")) is not None:
        return prompt.size(1)
    return 0 if call.tensor("inputs_embeds") is not None else 1


def generated_tokens(model: object, arguments: Mapping[str, object], result: object) -> Tensor | Uncounted:
    """`arguments`: those of `generate`, by name."""
    call, sequences = _Call(model, arguments), getattr(result, "sequences", result)
    is_usual = isinstance(sequences, Tensor) and sequences.dim() == 2 and not sequences.is_floating_point()
    if not isinstance(sequences, Tensor) or not is_usual or call.option("token_healing"):
        return Uncounted("generate() did not return its prompts and their new tokens as rows")
    if call.option("custom_generate"):
        return Uncounted("custom_generate may return anything")
    is_new = torch.arange(sequences.size(1), device=sequences.device) >= _prompt_length(call, sequences)
    ends, is_end = call.ids("eos_token_id"), torch.zeros_like(sequences, dtype=torch.bool)
    for end in ends:  # One by one: a tensor of them would have to be copied to the device.
        is_end |= sequences == end
    is_end &= is_new
    is_real = is_new & (is_end.cumsum(-1) == is_end)
    # A row that something else has stopped is padded without an end-of-text token.
    if ends and len(sequences) > 1 and (call.option("stopping_criteria") or call.option("stop_strings")):
        pad = call.option("pad_token_id")
        if not isinstance(pad, int) or any(isinstance(end, Tensor) or end == pad for end in ends):
            return Uncounted("rows that a stopping criterion ends are padded with the end-of-text token")
        is_real &= (sequences != pad).flip(-1).cumsum(-1).flip(-1) > 0
    return is_real.count_nonzero()
