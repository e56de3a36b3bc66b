"""Whether each step runs its models as the first did. An MFU rests on that."""

from collections.abc import Mapping

from torch import Tensor

from cofcallbacks.recording.entry import Entry
from cofcallbacks.recording.job import Job

# Shifting the ids by one for the labels drops that much of 50 tokens.
_TOLERANCE = 0.02


class Passes:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._calls = self._elements = 0
        self._keeps_few_logits = False
        # The calls for each micro-batch, and the elements of their inputs for each sample or token.
        self._first: tuple[float, float] | None = None
        self.why_not_one_pass: str | None = "no step has ended"

    def add(self, inputs: list[Tensor], kwargs: Mapping[str, object]) -> None:
        ids = kwargs.get("input_ids", inputs[0] if inputs else None)
        self._calls += 1
        self._elements += ids.numel() if isinstance(ids, Tensor) else 0
        kept = kwargs.get("logits_to_keep")
        self._keeps_few_logits |= isinstance(kept, Tensor) or bool(kept)

    def forget(self) -> None:
        self._calls = self._elements = 0

    def end_step(self, step: Entry, samples: int | None) -> None:
        """`samples`: as its loader showed them."""
        calls, elements = self._calls, self._elements
        self.forget()
        if step.earlier:
            self._job.why_steps_differ = "a step runs the models again after its first update"
            return
        # Where a loader's counts lie on the device, they are not here yet. Its padded tokens always are.
        padded = sum(counts[2] or 0 for counts in step.counts_on_device or ()) + (step.padded_tokens or 0)
        units = padded or (0 if step.counts_on_device else samples or 1)
        now = calls / step.micro_batches, elements / units if units else 0.0
        if self._first is None:
            self._first = now
            is_whole = now[0] == 1 and (not padded or abs(now[1] - 1) <= _TOLERANCE) and not self._keeps_few_logits
            self.why_not_one_pass = None if is_whole else "the loop does not run one model once on each whole batch"
        elif now[0] != self._first[0] or abs(now[1] - self._first[1]) > _TOLERANCE * self._first[1]:
            self._job.why_steps_differ = "later steps run the models more or less than the first, or on other sizes"
