"""The tokens in a batch's texts, and the sequences in a packed one.

A count that depends on a tensor's values is itself a tensor, on the same device. Nothing here reads one.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

_IDS = "input_ids"
_NO_LABEL = -100


class Uncounted(str):
    """In place of a count: why there is none."""


Count = int | Tensor | Uncounted


class Conventions(NamedTuple):
    """What the tokenizer, the collator and the model say about how to read a batch."""

    # What pads. Where it also ends a text, it does not show which ids are real.
    pad_id: int | None = None
    pad_is_text_too: bool = False
    never_pads: bool = False
    # `labels` are a second text, which a decoder reads.
    has_decoder: bool = False
    # Each id up to the last label is trained on.
    labels_show_length: bool = False
    sequence_first: bool = False

    def with_tokenizer(self, tokenizer: Any) -> "Conventions":
        tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # A processor holds one.
        pad_id = getattr(tokenizer, "pad_token_id", None)
        if not isinstance(pad_id, int):
            return self
        return self._replace(pad_id=pad_id, pad_is_text_too=pad_id == getattr(tokenizer, "eos_token_id", None))

    def with_config(self, config: Any) -> "Conventions":
        if getattr(config, "is_encoder_decoder", False) is not True:
            return self
        return self._replace(has_decoder=True).with_tokenizer(config)

    def with_model(self, model: torch.nn.Module) -> "Conventions":
        known = self
        for layer in model.modules():
            attributes = vars(layer)
            known = known.with_config(attributes.get("config"))
            if attributes.get("batch_first") is False:
                known = known._replace(sequence_first=True)
        return known

    def with_collator(self, collator: Any) -> "Conventions":
        known = self.with_tokenizer(getattr(collator, "tokenizer", None))
        pad_id = getattr(collator, "pad_token_id", None)
        if isinstance(pad_id, int) and pad_id != known.pad_id:
            known = known._replace(pad_id=pad_id, pad_is_text_too=True)
        if collator is pad_sequence:
            known = known._replace(sequence_first=True)
        flattens = type(collator).__name__ == "DataCollatorWithFlattening" or getattr(collator, "padding_free", False)
        return known._replace(never_pads=bool(flattens and not getattr(collator, "pad_to_multiple_of", None)))

    def overruled_by(self, other: "Conventions") -> "Conventions":
        """By whatever `other` knows."""
        padding = self if other.pad_id is None else other
        flags = Conventions(None, *(own or more for own, more in zip(self[1:], other[1:], strict=True)))
        return flags._replace(pad_id=padding.pad_id, pad_is_text_too=padding.pad_is_text_too)

    @property
    def only_pads(self) -> int | None:
        return None if self.pad_is_text_too else self.pad_id


def _real(mask: Tensor) -> Tensor:
    """Non-zero at the tokens. A mask of floats with no positive entry is added to the scores: zero is a token."""
    return mask.sign() == mask.amax().sign() if mask.is_floating_point() else mask


class Text:
    """A tensor of ids, with the tensors that are named like it: `query_attention_mask` for `query_input_ids`."""

    __slots__ = ("_batch", "_key", "ids", "mask", "passes", "shape")

    def __init__(self, batch: Mapping[str, Any], key: str) -> None:
        self._batch, self._key = batch, key
        self.ids: Tensor = batch[key]
        self.shape = self.ids.shape
        self.mask = self._like_ids("attention_mask")
        self.passes = 1

    def beside(self, name: str) -> Tensor | None:
        value = self._batch.get(self._key.replace(_IDS, name))
        return value if value is not None and isinstance(value, Tensor) else None

    def _like_ids(self, name: str) -> Tensor | None:
        value = self.beside(name)
        return value if value is not None and value.shape == self.shape else None

    def is_packed(self) -> bool:
        """Whether the batch marks where sequences begin within a row."""
        if len(self.shape) != 2:
            return False
        return self._like_ids("position_ids") is not None or self._lengths_are_given()

    def _lengths_are_given(self) -> bool:
        return self.beside("cu_seq_lens_q") is not None or self._like_ids("seq_idx") is not None

    def transposed(self) -> "Text":
        """With a row for each column."""
        turned = {name: self._like_ids(name) for name in (_IDS, "attention_mask", "position_ids", "seq_idx", "labels")}
        batch = {name: value.T for name, value in turned.items() if value is not None}
        return Text(batch | {"cu_seq_lens_q": self.beside("cu_seq_lens_q")}, _IDS)

    def packed_counts(self, known: Conventions, is_flattened: bool) -> tuple[Count, Count]:
        """The sequences and the tokens of a packed text. `is_flattened`: a batch's samples were joined in one row."""
        ids, positions = self.ids, self._like_ids("position_ids")
        if positions is None:
            return self._counts_by_lengths(known)
        if self.mask is not None:
            # Only the tokens' positions tell anything. A row may begin in the middle of a sequence.
            real = _real(self.mask) != 0
            lowest = torch.where(real, positions, positions.amax()).amin(-1, keepdim=True)
            return (real & ((positions == lowest) | (real.cumsum(-1) == 1))).count_nonzero(), real.count_nonzero()
        if known.never_pads:
            return (positions == positions[:, :1]).count_nonzero(), ids.numel()
        # Positions may start at any number. Padding repeats one, or counts up like a last sequence of pad tokens.
        goes_on = positions.diff(prepend=positions[:, :1]) > 0
        numbers = (~goes_on).cumsum(-1)
        if known.pad_id is not None:
            is_text = ids != known.pad_id
            goes_on &= is_text | is_text.roll(1, -1)  # The pad token may begin or end a text as well.
        last = (numbers * goes_on).amax(-1, keepdim=True).clamp(min=1)
        if not is_flattened:
            return last.sum(), self.tokens(known)  # Positions that run on through a row's padding do not show it.
        real = numbers <= last
        return last.sum(), (real if known.only_pads is None else real & (ids != known.only_pads)).count_nonzero()

    def _counts_by_lengths(self, known: Conventions) -> tuple[Count, Count]:
        if (lengths := self._lengths()) is not None:
            shows_padding = self.mask is not None or known.only_pads is not None or known.never_pads
            return lengths.count_nonzero(), self.tokens(known) if shows_padding else lengths.sum()
        numbers = self._batch[self._key.replace(_IDS, "seq_idx")]
        # They may start again in each row or run on. Padding has a lower one.
        starts = (numbers.diff() > 0).count_nonzero() + (numbers[:, 0] >= 0).count_nonzero()
        return starts, self.tokens(known)

    def _lengths(self) -> Tensor | None:
        """From ends for the whole batch or for each row. One that does not rise only fills the tensor up."""
        ends = self.beside("cu_seq_lens_q")
        return None if ends is None else ends.diff().clamp(min=0)

    def packed_pairs(self) -> Tensor | None:
        """The sum of the squares of the sequences' lengths."""
        if (lengths := self._lengths()) is not None:
            return lengths.long().square().sum()
        if (positions := self._like_ids("position_ids")) is not None:
            return 2 * (positions - positions[:, :1]).sum() + positions.numel()
        return None

    def tokens(self, known: Conventions) -> Count:
        if self.mask is not None:
            return _real(self.mask).count_nonzero()
        if known.never_pads:
            return self.ids.numel()
        if known.only_pads is not None:
            return (self.ids != known.only_pads).count_nonzero()
        if known.labels_show_length and (labels := self._like_ids("labels")) is not None:
            places = torch.arange(1, labels.size(-1) + 1, device=labels.device)
            return ((labels != _NO_LABEL) * places).amax(-1).sum()
        return Uncounted(f"{self._key} had no attention_mask of its shape, and no pad token tells its padding apart")

    def targets(self, known: Conventions) -> Tensor | None:
        """The text that the decoder reads, where the model has an encoder too."""
        inputs = self.beside("decoder_input_ids")
        labels = self.beside("labels") if known.has_decoder or inputs is not None else None
        if labels is None or labels.dim() != self.ids.dim() or labels.is_floating_point():
            return inputs
        return labels

    def target_tokens(self, targets: Tensor, known: Conventions) -> Count:
        if (mask := self.beside("decoder_attention_mask")) is not None and mask.shape == targets.shape:
            return _real(mask).count_nonzero()
        if targets is not self.beside("labels"):  # T5's decoder starts with the pad token, so that shows nothing.
            return Uncounted("decoder_input_ids had neither labels nor a decoder_attention_mask")
        real = targets != _NO_LABEL
        return (real if known.only_pads is None else real & (targets != known.only_pads)).count_nonzero()


def texts_in(batch: Mapping[Any, Any]) -> list[Text]:
    texts = {
        key: Text(batch, key)
        for key, ids in batch.items()
        if isinstance(key, str) and _IDS in key and isinstance(ids, Tensor) and ids.dim() > 1 and ids.numel()
        # A decoder's are counted with their encoder's. KTO only compares with the others.
        if "decoder_" not in key and not key.startswith("KL_")
    }
    if len(texts) > 1 and "prompt_input_ids" in texts:
        # TRL's answers hold their prompt already if they have labels. If not, the trainer puts it before each.
        if whole := [text for text in texts.values() if text.beside("labels") is not None]:
            return whole
        texts["prompt_input_ids"].passes = len(texts) - 1
    return list(texts.values())
