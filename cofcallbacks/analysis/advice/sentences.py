"""The sentences of findings and advice, as they read for a plain PyTorch loop. A framework's table replaces some.

A name in braces is one of the rule's figures, or else one of the framework's terms or settings. A figure whose name
ends in `_s` or `_bytes` is shown with its unit. A setting is shown with its recorded value;
`:name` and `:now` give one of the two.
"""

from enum import Enum, unique


class Sentence(Enum):
    """The files beside this one have those of the findings, by subject."""


@unique
class Note(Sentence):
    """Why something is not there. These belong to no finding."""

    NO_STEP = "A step is the update of a torch optimizer, and there was none to time."
    NO_LAST_STEP = "nothing says how many steps there are to be; a loop can, with cofrecord(total_steps=...)"
    NO_COPY = "no copy to the device was seen; a copy inside the loader counts as data"
    NO_SAMPLES = "no batch of a DataLoader could be counted; call count(samples=...) on what cofrecord() gives"
    NO_TOKENS = "no batch had input_ids with an attention_mask; call count(tokens=...) on what cofrecord() gives"
    NO_PROCESS_GROUP = "The script must join them in one process group"
